"""Our own engine as a back end, with the methods' runtimes attached."""

from collections.abc import Sequence
from dataclasses import replace

from harness.backends.base import Backend
from harness.core.request import Completion, Load, Request
from harness.core.workload import Workload
from harness.engine import Batch, Engine, ExpertSource, Row, Runtime, Sampling, generate
from harness.engine.divergence import divergence

_WARM_UP_PROMPT_TOKENS = 512
_WARM_UP_NEW_TOKENS = 4


class EngineBackend(Backend):
    """With `compares`, each output is also compared with what the model predicts without the methods."""

    def __init__(
        self, engine: Engine, workload: Workload, runtimes: Sequence[Runtime] = (), compares: bool = False
    ) -> None:
        self.engine = engine
        self._workload, self._runtimes, self._compares = workload, runtimes, compares

    def warm_up(self, requests: Sequence[Request]) -> None:
        requests = [replace(each, max_new_tokens=min(each.max_new_tokens, _WARM_UP_NEW_TOKENS)) for each in requests]
        tokens = sum(len(request.prompt) for request in requests)
        # The first pass of a size is slow, which would count against the baseline, since that runs first.
        if tokens <= self.engine.warmed_tokens:
            requests = [_shortened(request) for request in requests]
        self.engine.warmed_tokens = max(self.engine.warmed_tokens, tokens)
        self._run(requests)

    def reset(self) -> None:
        for runtime in self._runtimes:
            runtime.reset()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        return self._completions(self._run(requests))

    def serve(self, requests: Sequence[Request], load: Load) -> list[Completion]:
        return self._completions(self._run(requests, load))

    def _run(self, requests: Sequence[Request], load: Load | None = None) -> Batch:
        sampling, chunk = Sampling(self._workload.temperature, self._workload.top_p), self._workload.prefill_chunk
        return generate(self.engine, requests, self._runtimes, sampling, chunk, load, keeps_states=self._compares)

    def _completions(self, batch: Batch) -> list[Completion]:
        if self._compares:
            # The reference has no method attached, unless the model cannot run without the one that loaded it.
            needed = [each for each in self._runtimes if self.engine.loader and isinstance(each, ExpertSource)]
            with self.engine.attached(needed):
                for row in batch.rows:
                    if not row.error and (found := divergence(self.engine, row, self._workload.prefill_chunk)):
                        row.figures["kl"] = found.mean_kl
                        row.ratios["token_agreement_rate"] = (found.agreeing, found.tokens)
        return [_completion(batch, row) for row in batch.rows]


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
