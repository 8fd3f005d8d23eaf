"""What the BanditSpec benchmarks share: their prompts, and running arms side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from harness.core.models import ModelConfig
from harness.core.workload import Workload
from harness.data.sets.spec_bench import SpecBench
from harness.engine import (
    Batch,
    Device,
    Engine,
    ModelSource,
    Prompter,
    Proposer,
    Request,
    Row,
    Sampling,
    generate,
)
from harness.engine.scheduler import Scheduler
from methods.banditspec import BanditSpec
from methods.banditspec.runtime.assembly import assemble

SUBTASKS = ("mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag")
# Of each subtask's 80 questions. The policy's constants were tuned on those whose place ends in 9.
_PLACES = (0, 30, 60)


@dataclass(frozen=True)
class Lap:
    subtask: str
    tokens: int
    rounds: int
    prefill_s: float
    decode_s: float


def load_target() -> Engine:
    return Engine(ModelSource(ModelConfig("HuggingFaceTB/SmolLM2-360M-Instruct")), Device())


def requests_of(engine: Engine, data: Path, each: int, new_tokens: int) -> list[tuple[str, Request]]:
    """`each` requests of every subtask, taking the subtasks in turn."""
    prompter = Prompter(engine.source, Workload(max_new_tokens=new_tokens))
    file = str(data / "spec_bench" / "question.jsonl")
    samples = {name: SpecBench(path=file, category=name).load(None, 0, None).samples for name in SUBTASKS}
    return [(name, prompter.request(samples[name][place])) for place in _PLACES[:each] for name in SUBTASKS]


def race(
    engine: Engine, requests: Sequence[tuple[str, Request]], methods: Mapping[str, BanditSpec | None]
) -> dict[str, list[Lap]]:
    """Every method decodes every request live. A prompt is prefilled once, and that time is charged to all."""
    runtimes = {name: assemble(method, engine) if method else None for name, method in methods.items()}
    _decode(engine, replace(requests[0][1], max_new_tokens=4), "warm-up", runtimes)
    for runtime in filter(None, runtimes.values()):
        runtime.reset()
    laps = [_decode(engine, request, subtask, runtimes) for subtask, request in requests]
    return {name: [each[name] for each in laps] for name in methods}


@torch.inference_mode()
def _decode(engine: Engine, request: Request, subtask: str, runtimes: Mapping[str, Proposer | None]) -> dict[str, Lap]:
    """A host's speed wanders within seconds, so the methods take turns round by round: whichever is behind goes."""
    prefilled = generate(engine, [replace(request, max_new_tokens=1)])
    (first,), block = prefilled.rows, prefilled.store.export(0)
    rows = {name: Row(0, request, 0, engine.source.tokenizer) for name in runtimes}
    batches, schedulers = {}, {}
    for name, row in rows.items():
        batches[name] = batch = Batch(
            engine, engine.new_store([len(block) + request.max_new_tokens]), [row], Sampling()
        )
        batch.store.adopt(0, block)
        row.skip(len(block))
        row.commit(first.output)
        attached = list(filter(None, [runtimes[name]]))
        for runtime in attached:
            runtime.prepare(batch)
        with engine.attached(attached):
            schedulers[name] = Scheduler(batch, attached, Workload.prefill_chunk)
    seconds: dict[str, list[float]] = {name: [] for name in runtimes}
    while unfinished := [name for name, row in rows.items() if row.finish_reason is None]:
        name = min(unfinished, key=lambda name: len(rows[name].output))
        batches[name].start_clock()
        with engine.attached(list(filter(None, [runtimes[name]]))):
            schedulers[name].step()
        seconds[name].append(batches[name].elapsed())
    if len({tuple(row.output) for row in rows.values()}) > 1:
        raise AssertionError(f"the methods gave different tokens on a prompt of {subtask}")
    return {
        name: Lap(subtask, len(rows[name].output), len(rounds), first.first_token_s, sum(rounds))
        for name, rounds in seconds.items()
    }


def tokens_per_s(laps: Sequence[Lap], with_prefill: bool = False) -> float:
    tokens = sum(lap.tokens - 1 + with_prefill for lap in laps)
    return tokens / sum(lap.decode_s + lap.prefill_s * with_prefill for lap in laps)
