"""SnapKV against the engine's own baseline: 4,096 tokens, a budget of 512."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.comparison import Comparison, alternate
from benchmarks.long_prompt import PROMPT_TOKENS, LongPrompt
from harness.engine import Batch, Request, Runtime, generate
from harness.engine.scheduler import Scheduler
from methods.prompt_cache import PromptCache
from methods.snapkv import SnapKV

_STEPS = 64
_OWN_TOKENS = 64


def run(data: Path) -> Iterator[Comparison]:
    setup = LongPrompt(data)
    keeper = SnapKV(max_capacity_prompt=512).start(setup.job)
    arms: dict[str, list[Runtime]] = {"ours": [keeper], "full": []}
    batches: dict[str, Batch] = {}

    def prefill(name: str, requests: list[Request], *both: Runtime) -> dict[str, float]:
        batches[name] = generate(setup.job.engine, requests, [*both, *arms[name]])
        return {"ms": batches[name].rows[0].first_token_s * 1e3}

    setup.run([Request(setup.tokens[:600], 4)], keeper)
    times = alternate({name: partial(prefill, name, [Request(setup.tokens[:PROMPT_TOKENS], 2)]) for name in arms})
    yield Comparison("prefill", "ms", times["ours"]["ms"], "the baseline", times["full"]["ms"], target=1 / 1.05)
    yield _decoding("decode, batch 1", batches, target=1.25)

    # Only decoding is timed here, so both arms skip eight prefills: each row gets its own copy of a cached opening.
    shared = PROMPT_TOKENS - _OWN_TOKENS
    endings = (setup.tokens[shared + row * _OWN_TOKENS :][:_OWN_TOKENS] for row in range(8))
    requests = [Request(setup.tokens[:shared] + ending, 2, shared) for ending in endings]
    cache = PromptCache().start(setup.job)
    for name in arms:
        prefill(name, requests, cache)
    yield _decoding("decode, batch 8", batches, target=2)


@torch.inference_mode()
def _decoding(what: str, batches: dict[str, Batch], target: float) -> Comparison:
    """Decodes on from where the batches stopped. A host's speed wanders within seconds, so they take turns by step."""

    def one_step(batch: Batch, scheduler: Scheduler) -> dict[str, float]:
        batch.start_clock()
        scheduler.step()
        return {"ms": batch.elapsed() * 1e3}

    for row in (row for batch in batches.values() for row in batch.rows):
        row.request, row.finish_reason = replace(row.request, max_new_tokens=len(row.output) + _STEPS), None
    steps = {name: partial(one_step, batch, Scheduler(batch, (), chunk=1)) for name, batch in batches.items()}
    times = alternate(steps, _STEPS)
    return Comparison(what, "ms a step", times["ours"]["ms"], "the baseline", times["full"]["ms"], target=target)
