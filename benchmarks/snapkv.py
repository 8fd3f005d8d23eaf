"""SnapKV against the engine's own baseline: 4,096 tokens, a budget of 512."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.comparison import Comparison, alternate
from benchmarks.long_prompt import PROMPT_TOKENS, LongPrompt, stage_times
from harness.engine import Request, Runtime
from methods.prompt_cache import PromptCache
from methods.snapkv import SnapKV

_NEW_TOKENS = 24
_OWN_TOKENS = 64


def run(data: Path) -> Iterator[Comparison]:
    setup = LongPrompt(data)
    keeper = SnapKV(max_capacity_prompt=512).start(setup.job)

    def compare(requests: list[Request], *both: Runtime) -> tuple[dict[str, float], dict[str, float]]:
        times = alternate(
            {
                "ours": lambda: stage_times(setup.run(requests, *both, keeper)[0]),
                "full": lambda: stage_times(setup.run(requests, *both)[0]),
            }
        )
        return times["ours"], times["full"]

    setup.run([Request(setup.tokens[:600], 4)], keeper)
    ours, full = compare([Request(setup.tokens[:PROMPT_TOKENS], _NEW_TOKENS)])
    yield Comparison("prefill", "ms", ours["prefill"], "the baseline", full["prefill"], target=1 / 1.05)
    yield Comparison("decode, batch 1", "ms a step", ours["decode"], "the baseline", full["decode"], target=1.25)

    # Only decoding is timed here, so both arms skip eight prefills: each row gets its own copy of a cached opening.
    shared = PROMPT_TOKENS - _OWN_TOKENS
    endings = (setup.tokens[shared + row * _OWN_TOKENS :][:_OWN_TOKENS] for row in range(8))
    requests = [Request(setup.tokens[:shared] + ending, _NEW_TOKENS, shared) for ending in endings]
    ours, full = compare(requests, PromptCache().start(setup.job))
    yield Comparison("decode, batch 8", "ms a step", ours["decode"], "the baseline", full["decode"], target=2)
