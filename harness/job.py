"""Runs one point and makes its records. torch is imported only once a model is needed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.base import Sample, Scalar
from harness.errors import require
from harness.method import Seam
from harness.point import Point
from harness.records import SampleRecord
from harness.shelf import ModelShelf

if TYPE_CHECKING:
    from harness.engine import Batch, Engine, ModelSource, Prompter, Request, Row, Runtime

__all__ = ["Job", "ModelShelf"]

_WARM_UP_PROMPT_TOKENS = 512
_WARM_UP_NEW_TOKENS = 4
_SEAMS_THAT_ALTER_KV = {Seam.CONTEXT, Seam.TRANSPORT, Seam.KEEP}


class Job:
    def __init__(self, point: Point, shelf: ModelShelf, artifacts: Path) -> None:
        self.point = point
        self.artifacts = artifacts  # shared between points, for what is costly to make again
        self.figures: dict[str, Scalar] = {}  # per-point columns
        self._shelf = shelf

    @cached_property
    def source(self) -> "ModelSource":
        """The config and tokenizer, without the weights."""
        return self._shelf.source(self.point)

    @cached_property
    def engine(self) -> "Engine":
        engine, load_s = self._shelf.engine(self.point)
        self.figures["load_ms"] = load_s * 1e3
        self.figures["attention_kernel"] = "native" if engine.attention_kernel else "torch"
        return engine

    @cached_property
    def samples(self) -> list[Sample]:
        workload = self.point.workload
        loaded = self.point.dataset.load(workload.limit, workload.seed, _LazyTokenizer(self))
        require(loaded.samples, f"dataset={self.point.dataset.name} has no samples")
        self.figures.update(loaded.figures)
        return loaded.samples

    @cached_property
    def prompter(self) -> "Prompter":
        from harness.engine import Prompter

        return Prompter(self.source, self.point.workload)

    @property
    def requests(self) -> "Iterator[Request]":
        """Tokenised as they are needed, so that memory does not grow with the data set."""
        return map(self.prompter.request, self.samples)

    @property
    def total(self) -> int:
        return len(self.samples) * self.point.workload.repeats

    def restart_index(self, done: int) -> int:
        """How many stored records lead to the same rest as an uninterrupted run: whole batches, or whole repeats."""
        repeats, within = divmod(min(done, self.total), len(self.samples))
        if any(method.carries_state for method in self.point.methods):
            within = 0
        return repeats * len(self.samples) + within - within % self.point.workload.batch_size

    def records(self, start: int = 0) -> Iterator[list[SampleRecord]]:
        """The records from the `start`-th on, a batch at a time."""
        for method in self.point.methods:
            if (replayed := method.replay(self)) is not None:
                yield from ([record] for index, record in enumerate(replayed) if index >= start)
                return
        if start >= self.total:
            return
        first_repeat, skipped = divmod(start, len(self.samples))
        with self._started() as runtimes:
            for repeat in range(first_repeat, self.point.workload.repeats):
                for runtime in runtimes:
                    runtime.reset()
                for turn, requests in enumerate(self._batches(skipped), start=repeat):
                    yield self._measure(requests, runtimes, repeat, baseline_first=turn % 2 == 0)
                skipped = 0

    def run_with(self, runtimes: "Sequence[Runtime]") -> list[SampleRecord]:
        """The workload once, with these runtimes in place of the point's methods. They are reset after warm-up."""
        self._warm_up(self.engine, runtimes)
        for runtime in runtimes:
            runtime.reset()
        batches = (self._generate(self.engine, requests, runtimes) for requests in self._batches())
        return [self._record(batch, row, 0) for batch in batches for row in batch.rows]

    @contextmanager
    def _started(self) -> "Iterator[list[Runtime]]":
        engine = self.engine
        with ExitStack() as stack:
            began = time.perf_counter()
            runtimes: list[Runtime] = []
            # The owner of the weights comes first: the others may need the model in order to start.
            for method in sorted(self.point.methods, key=lambda method: Seam.WEIGHTS not in method.seams):
                with engine.attached(tuple(runtimes)):
                    runtimes.append(method.start(self))
                stack.callback(runtimes[-1].close)
            self._warm_up(engine, runtimes)
            if self._twin is not None:
                self._warm_up(self._twin, ())
            self.figures["setup_ms"] = (time.perf_counter() - began) * 1e3
            engine.device.release()
            yield runtimes

    @cached_property
    def _twin(self) -> "Engine | None":
        """The baseline's engine, where it is timed beside the method."""
        if not (self.point.workload.interleave and self.point.methods):
            return None
        baseline = replace(self.point, methods=())
        if ModelShelf.key(baseline) == ModelShelf.key(self.point):
            return self.engine
        return ModelShelf(self._shelf.spread).engine(baseline)[0]

    def _batches(self, skipped: int = 0) -> "Iterator[list[Request]]":
        size = self.point.workload.batch_size
        for start in range(skipped, len(self.samples), size):
            yield [self.prompter.request(sample) for sample in self.samples[start : start + size]]

    def _warm_up(self, engine: "Engine", runtimes: "Sequence[Runtime]") -> None:
        """Runs the first batch, so that first-call costs fall outside the times."""
        requests = [
            replace(request, max_new_tokens=min(request.max_new_tokens, _WARM_UP_NEW_TOKENS))
            for request in next(self._batches())
        ]
        tokens = sum(len(request.prompt) for request in requests)
        # The first pass of a size is slow, which would count against the baseline, since that runs first.
        if tokens <= engine.warmed_tokens:
            requests = [_shortened(request) for request in requests]
        engine.warmed_tokens = max(engine.warmed_tokens, tokens)
        self._generate(engine, requests, runtimes)

    def _generate(self, engine: "Engine", requests: "list[Request]", runtimes: "Sequence[Runtime]") -> "Batch":
        from harness.engine import Sampling, generate

        workload = self.point.workload
        sampling = Sampling(workload.temperature, workload.top_p)
        return generate(engine, requests, runtimes, sampling, workload.prefill_chunk)

    def _measure(
        self, requests: "list[Request]", runtimes: "list[Runtime]", repeat: int, baseline_first: bool
    ) -> list[SampleRecord]:
        paired = self._time_twin(requests) if baseline_first else None
        batch = self._generate(self.engine, requests, runtimes)
        self._add_kl(batch, runtimes)
        records = [self._record(batch, row, repeat) for row in batch.rows]
        del batch
        for record, timings in zip(records, paired or self._time_twin(requests), strict=False):
            record.paired = timings
            if self._twin is not self.engine:
                record.peak_memory_bytes = None  # a second model was in memory
        return records

    def _time_twin(self, requests: "list[Request]") -> list[dict[str, Any]]:
        if self._twin is None:
            return []
        batch = self._generate(self._twin, requests, ())
        return [_timings(batch, row) for row in batch.rows]

    def _add_kl(self, batch: "Batch", runtimes: "list[Runtime]") -> None:
        from harness.engine.divergence import mean_kl

        workload = self.point.workload
        if not (workload.kl and any(m.seams & _SEAMS_THAT_ALTER_KV and not m.lossless for m in self.point.methods)):
            return
        with self.engine.attached(runtimes):
            for row in batch.rows:
                if (kl := mean_kl(batch, row, workload.prefill_chunk)) is not None:
                    row.figures["kl"] = kl

    def _record(self, batch: "Batch", row: "Row", repeat: int) -> SampleRecord:
        sample, text = row.request.sample, row.text
        assert sample is not None
        scored = self.point.dataset.score(sample, text)
        return SampleRecord(
            sample.id,
            repeat,
            category=sample.category,
            prompt_tokens=len(row.request.prompt),
            truncated=row.request.truncated,
            output_text=text,
            output_ids=row.output,
            finish_reason=row.finish_reason,
            score=scored.score,
            reference=scored.reference,
            prepare_ms=batch.prepare_s * 1e3 / len(batch.rows) if self.point.methods else None,
            kv_bytes=row.kv_bytes,
            peak_memory_bytes=batch.peak_memory_bytes,
            active=row.active,
            figures=scored.figures | row.figures,
            ratios=row.ratios,
            **_timings(batch, row),
        )


def _timings(batch: "Batch", row: "Row") -> dict[str, Any]:
    later_tokens = len(row.output) - 1
    return {
        "new_tokens": len(row.output),
        "ttft_ms": row.first_token_s * 1e3,
        "tpot_ms": (row.last_token_s - row.first_token_s) * 1e3 / later_tokens if later_tokens else None,
        "batch_ms": max(other.last_token_s for other in batch.rows) * 1e3 / len(batch.rows),
    }


def _shortened(request: "Request") -> "Request":
    exact = request.sample is not None and request.sample.token_ids is not None
    dropped = 0 if exact else max(len(request.prompt) - _WARM_UP_PROMPT_TOKENS, 0)
    return replace(request, prompt=request.prompt[dropped:], context_length=max(request.context_length - dropped, 0))


class _LazyTokenizer:
    """Most data sets need no tokenizer, and a replay should not import transformers for their sake."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __getattr__(self, name: str) -> Any:
        return getattr(self._job.source.tokenizer, name)

    def render_chat(self, turns: Sequence[tuple[str, str]], add_generation_prompt: bool = True) -> str:
        return self._job.prompter.render_chat(turns, add_generation_prompt)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._job.source.tokenizer(*arguments, **options)
