"""Our own engine as a back end, with the methods' runtimes attached."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from harness.backends.base import Backend
from harness.core.dataset import Scalar
from harness.core.paging import PAGE
from harness.core.request import Completion, Load, Request
from harness.core.workload import Workload
from harness.engine import Batch, Engine, Keeper, Quantiser, Row, Runtime, Sampling, generate
from harness.engine.divergence import divergence
from harness.engine.eviction import BudgetKeeper
from harness.engine.forward.runner import forward_path
from harness.engine.kv.page_format import PageFormat
from harness.engine.scheduler import KeptStates

_WARM_UP_PROMPT_TOKENS = 512
_WARM_UP_NEW_TOKENS = 4
_warmed_tokens: WeakKeyDictionary[Engine, int] = (
    WeakKeyDictionary()
)  # the most prompt tokens that a warm-up has run at full length

# A context manager that gives an engine with no lossy method applied.
Reference = Callable[[], AbstractContextManager[Engine]]


class EngineBackend(Backend):
    """With a `reference`, each output is also scored against it (`kl`). Writes the forward path to `figures`."""

    def __init__(
        self,
        engine: Engine,
        workload: Workload,
        runtimes: Sequence[Runtime] = (),
        reference: Reference | None = None,
        figures: dict[str, Scalar] | None = None,
    ) -> None:
        self.engine = engine
        self._workload = workload
        self._runtimes = runtimes
        self._reference = reference
        self._figures = {} if figures is None else figures
        self._paths: Counter[str] = Counter()

    def warm_up(self, requests: Sequence[Request]) -> None:
        """Launches every kernel that the timed runs will use, since a GPU loads each one lazily."""
        requests = [self._with_short_output(request) for request in requests]
        tokens = sum(len(request.prompt) for request in requests)
        # On a CPU only the first pass of a size is slow, whichever method runs it.
        if self.engine.device.kind == "cpu" and tokens <= _warmed_tokens.get(self.engine, 0):
            requests = [_shortened(request) for request in requests]
        else:
            _warmed_tokens[self.engine] = tokens
        keeper = next((runtime for runtime in self._runtimes if isinstance(runtime, BudgetKeeper)), None)
        with keeper.warming_up() if keeper else nullcontext():
            self._run(requests)

    def _with_short_output(self, request: Request) -> Request:
        """Shortens the output. On a GPU it stays long enough for one eviction or quantisation while decoding."""
        period = 0
        for runtime in self._runtimes if self.engine.device.kind == "cuda" else ():
            if isinstance(runtime, Keeper) and not isinstance(runtime, BudgetKeeper):
                period = max(period, runtime.every or 0)
            if isinstance(runtime, Quantiser) and isinstance(page_format := runtime.storage(), PageFormat):
                period = max(period, PAGE + max(page_format.residual - len(request.prompt), 0))
        tokens = min(request.max_new_tokens, period + _WARM_UP_NEW_TOKENS)
        return replace(request, max_new_tokens=tokens, min_new_tokens=tokens, stop=())

    def reset(self) -> None:
        for runtime in self._runtimes:
            runtime.reset()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        return self._measure(requests, None)

    def serve(self, requests: Sequence[Request], load: Load) -> list[Completion]:
        return self._measure(requests, load)

    def _measure(self, requests: Sequence[Request], load: Load | None) -> list[Completion]:
        kept_states: KeptStates = None
        if self._reference is not None:
            kept_states = "logits" if self.engine.edits.find() else "hidden"
        batch = self._run(requests, load, kept_states)
        self._record_path(batch)
        if self._reference is not None:
            del batch.store  # the reference needs memory for KV of its own
            with (
                suppress(torch.OutOfMemoryError, MemoryError),
                self._reference() as reference,
            ):  # the timings stay valid
                self._compare(batch, reference, kept_states)
        return [_completion(batch, row) for row in batch.rows]

    def _run(self, requests: Sequence[Request], load: Load | None = None, kept_states: KeptStates = None) -> Batch:
        workload = self._workload
        sampling = Sampling.of(workload)
        return generate(self.engine, requests, self._runtimes, sampling, workload.prefill_chunk, load, kept_states)

    def _record_path(self, batch: Batch) -> None:
        self._paths += batch.forward_paths
        if self._paths:
            self._figures["forward_path"] = forward_path(self._paths)
        reason = self.engine.forward_reason or self.engine.edits.found
        if reason and any(path.startswith("transformers") for path in self._paths):
            self._figures["forward_reason"] = reason
        if fallbacks := self.engine.device.fallbacks:
            self._figures["fallbacks"] = "; ".join(dict.fromkeys(f"{each.kernel}: {each.cause}" for each in fallbacks))

    def _compare(self, batch: Batch, reference: Engine, kept_states: KeptStates) -> None:
        for row in batch.rows:
            if not row.error and (found := divergence(reference, row, self._workload.prefill_chunk, kept_states)):
                row.figures["kl"] = found.mean_kl
                row.ratios["token_agreement_rate"] = (found.agreeing, found.tokens)


def _completion(batch: Batch, row: Row) -> Completion:
    if row.error:
        return Completion.failed(row.request, row.error, max(row.last_token_s, row.started_s))
    if row.predicted:
        row.ratios["log_perplexity"] = (row.surprisal, len(row.predicted))
    return Completion(
        row.request,
        row.predicted or row.output,
        row.text,
        row.finish_reason,
        row.first_token_s,
        row.last_token_s,
        prepare_s=batch.prepare_s / len(batch.rows),
        kv_bytes=row.kv_bytes,
        state_bytes=row.state_bytes,
        kv_peak_bytes=row.kv_peak_bytes,
        peak_memory_bytes=batch.peak_memory_bytes,
        active=row.active,
        figures=row.figures,
        ratios=row.ratios,
        arrival_s=row.request.arrival_s,
        started_s=row.started_s,
        token_times_s=row.token_times_s,
    )


def _shortened(request: Request) -> Request:
    exact = request.sample is not None and request.sample.token_ids is not None
    dropped = 0 if exact else max(len(request.prompt) - _WARM_UP_PROMPT_TOKENS, 0)
    return replace(request, prompt=request.prompt[dropped:], context_length=max(request.context_length - dropped, 0))
