"""The one generation loop, which serves the baseline and every method."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from harness.core.request import Request
from harness.core.workload import Workload
from harness.engine.batch import Batch, Row
from harness.engine.core import Engine
from harness.engine.passes import Feed
from harness.engine.prefill import ShippedContext, prefill
from harness.engine.sampling import Sampling, accept_greedily, accept_sampled
from harness.engine.seams import ContextSource, Draft, Keeper, Proposer, Runtime, Transport, Verdict

_NO_DRAFT = Draft()
_GREEDY = Sampling()


@torch.inference_mode()
def generate(
    engine: Engine,
    requests: Sequence[Request],
    runtimes: Sequence[Runtime] = (),
    sampling: Sampling = _GREEDY,
    prefill_chunk: int = Workload.prefill_chunk,
) -> Batch:
    """Generates the requests together, and returns their finished rows."""
    with engine.attached(runtimes):
        keeper, proposer = engine.owner(Keeper), engine.owner(Proposer)
        transport, context = engine.owner(Transport), engine.owner(ContextSource)
        if transport is not None and context is None:
            context = ShippedContext(transport)
            runtimes = [*runtimes, context]
        rows = [_new_row(index, request, keeper, engine) for index, request in enumerate(requests)]
        room = [request.max_new_tokens for request in requests]
        planned = [0 if keeper else len(request.prompt) + request.max_new_tokens for request in requests]
        batch = Batch(engine, engine.new_store(planned), rows, sampling, transport)

        began = engine.device.now()
        for runtime in runtimes:
            runtime.prepare(batch)
        batch.prepare_s = engine.device.now() - began

        engine.device.trim_heap()  # so that no earlier work counts in the peak, or spares this batch its page faults
        with engine.device.peak_memory() as peak:
            batch.start_clock()
            if context is not None:
                for row in rows:
                    context.load_context(batch, row)
            _commit(batch, rows, [_NO_DRAFT] * len(rows), prefill(batch, keeper, room, prefill_chunk))
            for row in rows:
                row.first_token_s = row.last_token_s
            while unfinished := [row for row in rows if row.finish_reason is None]:
                step(batch, unfinished, proposer)
        batch.peak_memory_bytes = peak.bytes
        for row in rows:
            row.kv_bytes = batch.store.nbytes(row.index, without_last=len(row.output) - 1)
        for runtime in runtimes:
            runtime.finish(batch)
    return batch


def _new_row(index: int, request: Request, keeper: Keeper | None, engine: Engine) -> Row:
    row = Row(index, request, request.context_length, engine.source.tokenizer)
    if keeper is not None:
        row.reusable = max(min(row.reusable, keeper.cut(row) - max(keeper.observed, 1)), 0)
    return row


def step(batch: Batch, rows: list[Row], proposer: Proposer | None) -> None:
    """One pass over each row's last token and its drafts. Afterwards the store holds all but the newest token."""
    began = batch.elapsed()
    drafts = [_NO_DRAFT] * len(rows)
    if proposer is not None:
        drafts = [_within_limit(draft, row) for draft, row in zip(proposer.propose(batch, rows), rows, strict=True)]
    drafted = batch.elapsed()
    feeds = [Feed(row.index, [row.output[-1], *draft.tokens]) for row, draft in zip(rows, drafts, strict=True)]
    verdicts = _commit(batch, rows, drafts, batch.engine.forward(batch.store, feeds, "decode", "all").logits)
    for verdict in verdicts:
        batch.store.rollback(verdict.row.index, verdict.drafted + 1 - len(verdict.committed))
    if proposer is not None:
        proposer.observe(batch, verdicts, drafted - began, batch.elapsed() - drafted)


def _within_limit(draft: Draft, row: Row) -> Draft:
    return Draft(draft.tokens[: row.request.max_new_tokens - len(row.output) - 1], draft.probabilities)


def _commit(batch: Batch, rows: list[Row], drafts: list[Draft], logits: torch.Tensor) -> list[Verdict]:
    """`logits` holds, row after row, a line for each draft and one more."""
    stops = list(accumulate(len(draft.tokens) + 1 for draft in drafts))
    spans = [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
    for row, span in zip(rows, spans, strict=True):
        if (too_early := row.request.min_new_tokens - len(row.output)) > 0:
            logits[span][:too_early, sorted(row.request.end_ids)] = -torch.inf
    best_logits, best = logits.max(dim=-1)
    if not best_logits.isfinite().all():
        raise FloatingPointError(f"the model's logits are not finite in {batch.engine.dtype}")
    if batch.sampling.greedy:
        choices = best.tolist()
        chosen = [accept_greedily(draft, choices[span]) for draft, span in zip(drafts, spans, strict=True)]
    else:
        target = batch.sampling.probabilities(logits)
        chosen = [accept_sampled(d, target[span], row.random) for row, d, span in zip(rows, drafts, spans, strict=True)]
    verdicts = [
        Verdict(row, len(draft.tokens), len(tokens) - 1, row.commit(tokens))
        for row, draft, tokens in zip(rows, drafts, chosen, strict=True)
    ]
    now = batch.elapsed()
    for row in rows:
        row.last_token_s = now
    return verdicts
