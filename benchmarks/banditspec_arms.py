"""BanditSpec's default policy against the fixed arms that did best on other prompts."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.speculation import load_target, race, requests_of, tokens_per_s
from methods.banditspec import BanditSpec

_FIXED = ("suffix:3", "suffix:5", "suffix:7", "lookup:5")
_NEW_TOKENS = 96


def run(data: Path) -> Iterator[Comparison]:
    engine = load_target()
    arms = {"ours": BanditSpec()} | {arm: BanditSpec("fixed", [arm]) for arm in _FIXED}
    laps = race(engine, requests_of(engine, data, 1, _NEW_TOKENS), arms)
    speeds = {name: tokens_per_s(each) for name, each in laps.items()}
    ours, best = speeds.pop("ours"), max(_FIXED, key=speeds.__getitem__)
    for name, speed in speeds.items():
        peer, target = (f"{name}, the best fixed arm", 0.95) if name == best else (name, None)
        yield Comparison("default policy, decoding", "tokens/s", ours, peer, speed, True, target)
