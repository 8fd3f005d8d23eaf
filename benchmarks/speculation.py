"""What the BanditSpec benchmarks share: their prompts, and running arms side by side."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.data.sets.spec_bench import SpecBench
from harness.engine import Batch, ContextSource, Device, Engine, KVBlock, ModelSource, Prompter, Request, Row, generate
from harness.models import ModelConfig
from harness.point import Workload
from methods.banditspec import BanditSpec
from methods.banditspec.assembly import assemble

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


def in_turn(names: Iterable[str], turn: int) -> list[str]:
    """An order that turns round for each request, so that drift hits all alike."""
    return list(names)[:: -1 if turn % 2 else 1]


def race(
    engine: Engine, requests: Sequence[tuple[str, Request]], methods: Mapping[str, BanditSpec | None]
) -> dict[str, list[Lap]]:
    """Every method decodes every request live. A prompt is prefilled once, and that time is charged to all."""
    runtimes = {name: [assemble(method, engine)] if method else [] for name, method in methods.items()}
    for each in runtimes.values():
        generate(engine, [replace(requests[0][1], max_new_tokens=4)], each)
        for runtime in each:
            runtime.reset()
    laps: dict[str, list[Lap]] = {name: [] for name in methods}
    for turn, (subtask, request) in enumerate(requests):
        prefilled = generate(engine, [replace(request, max_new_tokens=1)])
        context, outputs = _Prefilled(prefilled.store.export(0)[:-1]), set()
        for name in in_turn(methods, turn + turn // len(SUBTASKS)):
            (row,) = generate(engine, [request], [context, *runtimes[name]]).rows
            outputs.add(tuple(row.output))
            rounds = int(row.figures.get("rounds", len(row.output) - 1))
            times = prefilled.rows[0].first_token_s, row.last_token_s - row.first_token_s
            laps[name].append(Lap(subtask, len(row.output), rounds, *times))
        if len(outputs) > 1:
            raise AssertionError(f"the arms gave different tokens on a prompt of {subtask}")
    return laps


def tokens_per_s(laps: Sequence[Lap], with_prefill: bool = False) -> float:
    tokens = sum(lap.tokens - 1 + with_prefill for lap in laps)
    return tokens / sum(lap.decode_s + lap.prefill_s * with_prefill for lap in laps)


class _Prefilled(ContextSource):
    def __init__(self, block: KVBlock) -> None:
        self._block = block

    def load_context(self, batch: Batch, row: Row) -> None:
        batch.store.adopt(row.index, self._block)
        row.skip(len(self._block))
