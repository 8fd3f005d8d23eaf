"""BanditSpec's default policy against plain decoding: SmolLM2-360M on Spec-Bench, by subtask."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.speculation import SUBTASKS, load_target, race, requests_of, tokens_per_s
from methods.banditspec import BanditSpec

_PROMPTS = 3  # of each subtask
_NEW_TOKENS = 128


def run(data: Path) -> Iterator[Comparison]:
    engine = load_target()
    laps = race(engine, requests_of(engine, data, _PROMPTS, _NEW_TOKENS), {"plain": None, "ours": BanditSpec()})
    whole = []
    for subtask in (*SUBTASKS, None):
        ours, plain = ([lap for lap in laps[arm] if subtask in (None, lap.subtask)] for arm in ("ours", "plain"))
        name = subtask or "all subtasks"
        tokens, rounds = sum(lap.tokens - 1 for lap in ours), sum(lap.rounds for lap in ours)
        yield Comparison(f"{name}, mean accepted tokens", "", tokens / rounds)
        # Each target goes on the stricter figure: prefill would dilute a loss, and dilutes a gain.
        speeds = tokens_per_s(ours), tokens_per_s(plain)
        yield Comparison(f"{name}, decoding", "tokens/s", speeds[0], "plain", speeds[1], True, 0.95)
        speeds = tokens_per_s(ours, with_prefill=True), tokens_per_s(plain, with_prefill=True)
        whole.append(Comparison(f"{name}, whole requests", "tokens/s", speeds[0], "plain", speeds[1], True))
        yield whole[-1]
    best = max(comparison.gain or 0 for comparison in whole)
    yield Comparison("best subtask, whole requests", "times plain", best, higher_is_better=True, target=1.4)
