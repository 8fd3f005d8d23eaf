"""BanditSpec's default against the paper's policies, and against the fixed arms that did best on other prompts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.speculation import Heat, load_target, race, requests_of, tokens_a_round, tokens_per_s
from methods.banditspec import BanditSpec

FIXED = ("suffix:3x3", "suffix:3", "lookup:3", "recycling:3x3")
METHODS = {
    "plain": None,
    "default": BanditSpec(),
    **{policy: BanditSpec(policy, list(FIXED)) for policy in ("ucb", "exp3")},
    **{arm: BanditSpec("fixed", [arm]) for arm in FIXED},
}


def run(data: Path) -> Iterator[Comparison]:
    engine = load_target()
    yield from compare(list(race(engine, requests_of(engine, data, 10), METHODS)))


def compare(heats: Sequence[Heat]) -> Iterator[Comparison]:
    speeds = {name: tokens_per_s(heats, name) for name in METHODS}
    for name in list(METHODS)[1:]:
        yield Comparison(f"{name}, mean accepted tokens", "", tokens_a_round(heats, name))
        yield Comparison(f"{name}, decoding", "tokens/s", speeds[name], "plain", speeds["plain"], True)
    best = max(FIXED, key=speeds.__getitem__)
    yield Comparison(
        "default, decoding", "tokens/s", speeds["default"], f"the best fixed arm, {best}", speeds[best], True, 1.0
    )
