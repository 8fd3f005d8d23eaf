"""Runs one point and makes its records. torch is imported only once a model is needed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.backends.base import Backend
from harness.core.dataset import Sample, Scalar
from harness.core.errors import require
from harness.core.method import Seam
from harness.core.point import Point
from harness.core.records import SampleRecord
from harness.core.request import Completion, Request
from harness.runner.answers import score_answer
from harness.runner.backends import open_backend
from harness.runner.load import UnderLoad
from harness.runner.model_cache import ModelCache
from harness.runner.timings import Timings, timings

if TYPE_CHECKING:
    from harness.engine import Engine, ModelSource, Prompter, Runtime

__all__ = ["Job", "ModelCache"]

_SEAMS_THAT_ALTER_KV = {Seam.CONTEXT, Seam.TRANSPORT, Seam.KEEP}


class Job:
    def __init__(self, point: Point, models: ModelCache, artifacts: Path) -> None:
        self.point = point
        self.artifacts = artifacts  # shared between points, for what is costly to make again
        self.figures: dict[str, Scalar] = {}  # per-point columns
        self._models = models

    @cached_property
    def source(self) -> "ModelSource":
        """The config and tokenizer, without the weights."""
        return self._models.source(self.point)

    @cached_property
    def engine(self) -> "Engine":
        engine, load_s = self._models.engine(self.point)
        self.figures["load_ms"] = load_s * 1e3
        self.figures["attention_kernel"] = "native" if engine.attention_kernel else "torch"
        return engine

    @cached_property
    def samples(self) -> list[Sample]:
        workload = self.point.workload
        dataset, tokenizer = self.point.dataset, _LazyTokenizer(self)
        if workload.offset and workload.limit:
            loaded = dataset.load_after(workload.offset, workload.limit, workload.seed, tokenizer)
            require(loaded.samples, f"dataset={dataset.name} has no samples after offset={workload.offset}")
        else:
            loaded = dataset.load(workload.limit, workload.seed, tokenizer)
            require(loaded.samples, f"dataset={dataset.name} has no samples")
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

    @property
    def _batch_size(self) -> int:
        """Under load a repeat cannot be divided, since its requests delay one another."""
        return len(self.samples) if self.point.workload.under_load else self.point.workload.batch_size

    def restart_index(self, done: int) -> int:
        """How many stored records lead to the same rest as an uninterrupted run: whole batches, or whole repeats."""
        repeats, within = divmod(min(done, self.total), len(self.samples))
        if self.point.backend.carries_state or any(method.carries_state for method in self.point.methods):
            within = 0
        return repeats * len(self.samples) + within - within % self._batch_size

    def records(self, start: int = 0) -> Iterator[list[SampleRecord]]:
        """The records from the `start`-th on, a batch at a time."""
        for method in self.point.methods:
            if (replayed := method.replay(self)) is not None:
                yield from ([record] for index, record in enumerate(replayed) if index >= start)
                return
        if start >= self.total:
            return
        first_repeat, skipped = divmod(start, len(self.samples))
        with self._started() if self.point.backend.is_engine else self._opened() as backend:
            for repeat in range(first_repeat, self.point.workload.repeats):
                backend.reset()
                for turn, requests in enumerate(self._batches(skipped), start=repeat):
                    yield self._measure(backend, requests, repeat, baseline_first=turn % 2 == 0)
                skipped = 0

    def run_with(self, runtimes: "Sequence[Runtime]") -> list[SampleRecord]:
        """The workload once, with these runtimes in place of the point's methods. They are reset after warm-up."""
        from harness.backends.engine import EngineBackend

        backend = self._loaded(EngineBackend(self.engine, self.point.workload, runtimes))
        backend.warm_up(next(self._batches()))
        backend.reset()
        return [record for requests in self._batches() for record in self._records(backend.generate(requests), 0)]

    @contextmanager
    def _started(self) -> Iterator[Backend]:
        from harness.backends.engine import EngineBackend

        engine, point = self.engine, self.point
        with ExitStack() as stack:
            began = time.perf_counter()
            runtimes: list[Runtime] = []
            # The owner of the weights comes first: the others may need the model in order to start.
            for method in sorted(point.methods, key=lambda method: Seam.WEIGHTS not in method.seams):
                with engine.attached(tuple(runtimes)):
                    runtimes.append(method.start(self))
                stack.callback(runtimes[-1].close)
            alters_kv = any(method.seams & _SEAMS_THAT_ALTER_KV and not method.lossless for method in point.methods)
            compares = point.workload.kl and alters_kv
            backend = self._loaded(EngineBackend(engine, point.workload, runtimes, compares))
            backend.warm_up(next(self._batches()))
            if self._twin is not None:
                self._twin.warm_up(next(self._batches()))
            self.figures["setup_ms"] = (time.perf_counter() - began) * 1e3
            engine.device.release()
            yield backend

    @contextmanager
    def _opened(self) -> Iterator[Backend]:
        """Another back end than our engine."""
        point = self.point
        with open_backend(point.backend, point.workload, self.source, self.requests, self._models.spread) as opened:
            began = time.perf_counter()
            backend = self._loaded(opened)
            backend.warm_up(next(self._batches()))
            self.figures["setup_ms"] = (time.perf_counter() - began) * 1e3
            yield backend

    def _loaded(self, backend: Backend) -> Backend:
        return UnderLoad(backend, self.point.workload) if self.point.workload.under_load else backend

    @cached_property
    def _twin(self) -> Backend | None:
        """The baseline, where it is timed beside the method."""
        from harness.backends.engine import EngineBackend

        if not (self.point.workload.interleave and self.point.methods):
            return None
        baseline = replace(self.point, methods=(), workload=self.point.workload.for_baseline())
        engine = self.engine if self._twin_shares_model else ModelCache(self._models.spread).engine(baseline)[0]
        return self._loaded(EngineBackend(engine, baseline.workload))

    @property
    def _twin_shares_model(self) -> bool:
        return ModelCache.key(replace(self.point, methods=())) == ModelCache.key(self.point)

    def _batches(self, skipped: int = 0) -> Iterator[list[Request]]:
        size = self._batch_size
        for start in range(skipped, len(self.samples), size):
            yield [self.prompter.request(sample) for sample in self.samples[start : start + size]]

    def _measure(
        self, backend: Backend, requests: list[Request], repeat: int, baseline_first: bool
    ) -> list[SampleRecord]:
        paired = self._time_twin(requests) if baseline_first else None
        records = self._records(backend.generate(requests), repeat)
        for record, times in zip(records, paired or self._time_twin(requests), strict=False):
            record.paired = times or None
            if not self._twin_shares_model:
                record.peak_memory_bytes = None  # a second model was in memory
        return records

    def _time_twin(self, requests: list[Request]) -> list[dict[str, Any]]:
        if self._twin is None:
            return []
        return timings(self._twin.generate(requests), self.point.workload.under_load)

    def _records(self, batch: list[Completion], repeat: int) -> list[SampleRecord]:
        times = timings(batch, self.point.workload.under_load)
        return [self._record(completion, own, repeat) for completion, own in zip(batch, times, strict=True)]

    def _record(self, completion: Completion, times: Timings, repeat: int) -> SampleRecord:
        request = completion.request
        assert request.sample is not None
        if completion.error:
            return SampleRecord(request.sample.id, repeat, "failed", completion.error, request.sample.category)
        scored = score_answer(self.point.dataset, self.prompter.reply(completion), completion)
        prepared = self.point.methods and completion.prepare_s is not None
        return SampleRecord(
            request.sample.id,
            repeat,
            category=request.sample.category,
            prompt_tokens=len(request.prompt),
            truncated=request.truncated,
            output_text=completion.text,
            output_ids=completion.output_ids,
            finish_reason=completion.finish_reason,
            score=scored.score,
            reference=scored.reference,
            prepare_ms=(completion.prepare_s or 0.0) * 1e3 if prepared else None,
            kv_bytes=completion.kv_bytes,
            kv_peak_bytes=completion.kv_peak_bytes,
            peak_memory_bytes=completion.peak_memory_bytes,
            active=completion.active,
            figures=scored.figures | completion.figures,
            ratios=completion.ratios,
            **times,
        )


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
