"""The one generation loop, which serves the baseline and every method. A step is schedule, forward, commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from harness.engine.admission import Admission
from harness.engine.batch import Batch, Row
from harness.engine.checks import check_pending, checked_cut, checked_drafts
from harness.engine.drafts import Draft
from harness.engine.eviction import Evictor
from harness.engine.forcing import forced_choices, score_predictions
from harness.engine.kv.layout import Feed
from harness.engine.kv.pages import PAGE
from harness.engine.passes import Pass, Stage
from harness.engine.sampling import NOT_FINITE
from harness.engine.seams import ContextSource, Keeper, Proposer, Runtime, Verdict

_NO_DRAFT = Draft()


@dataclass
class Step:
    """The feeds of one pass: first the decoding rows', then pieces of prompts."""

    feeds: list[Feed] = field(default_factory=list)
    drafts: list[Draft] = field(default_factory=list)  # one for each decoding row
    cut: set[int] = field(default_factory=set)  # rows whose piece ends at the keeper's cut
    began_s: float = 0.0
    drafted_s: float = 0.0


@dataclass
class Ready:
    """A row whose next tokens can be chosen."""

    row: Row
    logits: torch.Tensor  # after its last token, then after each of its drafts
    draft: Draft = _NO_DRAFT


class Scheduler:
    """Without a load the rows are a fixed batch: all are prefilled, then all decode, and each keeps its KV to the end.

    Under load, pieces of prompts share passes with the decoding rows, and a row that ends gives its pages back.
    """

    def __init__(self, batch: Batch, runtimes: Sequence[Runtime], chunk: int, keeps_states: bool = False) -> None:
        self._batch, self._store, self._runtimes = batch, batch.store, runtimes
        self._chunk, self._load, self._keeps_states = chunk, batch.load, keeps_states
        self._context = next((each for each in runtimes if isinstance(each, ContextSource)), None)
        self._proposer, keeper = batch.engine.owner(Proposer), batch.engine.owner(Keeper)
        self._evictor = Evictor(keeper, batch) if keeper else None
        self._every = keeper.every if keeper else None
        self._evicts_after_cut = keeper is not None and type(keeper).after_cut is not Keeper.after_cut
        self._packs = batch.store.tables.packing is not None
        has_windows = any(shape.window for shape in batch.engine.kv_shapes)
        self._slides = has_windows and not (self._every or any(each.needs_whole_rows for each in runtimes))
        self._admission = Admission(batch, shrinks_prompts=bool(keeper or self._packs or self._slides))
        self._running: list[Row] = []
        self._to_cut: dict[int, int] = {}  # by row: its pending tokens before the keeper's cut
        self._prefilled: list[Ready] = []

    @property
    def is_done(self) -> bool:
        return not (self._running or self._admission.waiting)

    def step(self) -> None:
        step = self._schedule()
        if step.feeds:
            self._commit(step, self._forward(step))

    # Schedule

    def _schedule(self) -> Step:
        admitted = self._admission.admit(self._running)
        self._running += admitted
        for row in admitted:  # first for all of them, so that the store allocates once
            self._store.expect(row.index, 0 if self._evictor or self._packs else row.text_length)
        for row in admitted:
            self._start(row)
        step = Step(began_s=self._batch.elapsed())
        if decoding := [row for row in self._running if row.output]:
            step.drafts = self._drafts(decoding)
            step.feeds = [_decoding_feed(row, draft) for row, draft in zip(decoding, step.drafts, strict=True)]
        step.drafted_s = self._batch.elapsed()
        self._add_prompt_pieces(step)
        return step

    def _start(self, row: Row) -> None:
        batch = self._batch
        refusal = self._admission.refusal(row)
        if self._context is not None:
            self._context.load_context(batch, row)
            check_pending(self._context, batch, row)
        if self._evictor is not None and row.evicted_ahead is None:
            after_cut = len(row.request.prompt) - checked_cut(self._evictor.keeper, row)
            self._to_cut[row.index] = max(len(row.pending) - after_cut, 1)
        if refusal:
            row.fail(refusal)
            self._retire(row)

    def _drafts(self, rows: list[Row]) -> list[Draft]:
        if self._proposer is None:
            return [_NO_DRAFT] * len(rows)
        drafts = checked_drafts(self._proposer, self._batch, rows)
        return [draft.within(self._most_tokens(row) - 1) for draft, row in zip(drafts, rows, strict=True)]

    def _most_tokens(self, row: Row) -> int:
        """A round stops where the cache is next evicted or packed, so that drafting cannot change what tokens see."""
        most = row.request.max_new_tokens - len(row.output)
        if self._evictor is not None and self._every:
            most = min(most, self._evictor.tokens_until_due(row))
        return max(min(most, self._store.tokens_until_sealing(row.index)), 1) if self._packs else most

    def _add_prompt_pieces(self, step: Step) -> None:
        space = self._chunk
        for row in self._running:
            if not len(row.pending):
                continue
            # Up to the cut a row goes in one pass, so that each layer's full KV is freed before the next is computed.
            count = self._to_cut.get(row.index) or min(len(row.pending), self._chunk)
            if count > space and space < self._chunk:
                return
            if self._to_cut.pop(row.index, None):
                step.cut.add(row.index)
            if self._evictor is not None or self._packs:
                self._store.expect(row.index, len(row.pending) + self._exact_growth(row))
            positions = row.pending_positions
            step.feeds.append(Feed(row.index, row.pending[:count], None if positions is None else positions[:count]))
            row.pending, row.pending_positions = row.pending[count:], None if positions is None else positions[count:]
            space -= count

    def _exact_growth(self, row: Row) -> int:
        """The unpacked entries that decoding is expected to add to each head."""
        return min(row.request.max_new_tokens, 2 * PAGE if self._packs else self._every or row.request.max_new_tokens)

    # Forward

    def _forward(self, step: Step) -> Pass:
        pieces = step.feeds[len(step.drafts) :]
        ending = {feed.row for feed in pieces if self._packs and not len(self._batch.rows[feed.row].pending)}
        after_layer = partial(self._shrink_layer, step.cut, ending) if step.cut or ending else None
        keeps_queries = bool(self._every) and len(step.feeds) > len(step.cut)
        stage: Stage = "prefill" if pieces else "decode"
        return self._batch.engine.forward(self._store, step.feeds, stage, "last", after_layer, keeps_queries)

    def _shrink_layer(self, cut: set[int], ending: set[int], current: Pass, layer: int, queries: torch.Tensor) -> None:
        for feed, span in zip(current.feeds, current.spans, strict=True):
            if self._evictor is not None and feed.row in cut:
                self._evictor.select(self._batch.rows[feed.row], layer, queries[:, span], current.positions[span])
            if feed.row in ending and not (feed.row in cut and self._evicts_after_cut):
                self._store.seal(feed.row, slice(layer, layer + 1))
        self._store.trim(slice(layer, layer + 1))

    # Commit

    def _commit(self, step: Step, current: Pass) -> None:
        rows, decoding = [self._batch.rows[feed.row] for feed in step.feeds], len(step.drafts)
        logits = [current.logits[lines] for lines in current.logit_spans]
        for index in range(decoding, len(rows)):
            self._commit_piece(rows[index], current, current.spans[index], rows[index].index in step.cut)
            if not len(rows[index].pending):
                self._prefilled.append(Ready(rows[index], logits[index]))
        ready = [Ready(*each) for each in zip(rows, logits, step.drafts, strict=False)]
        # The rows of a fixed batch get their first tokens together.
        if self._load is not None or not any(len(row.pending) for row in self._running):
            ready, self._prefilled = ready + self._prefilled, []
        if not ready:
            return
        verdicts = self._choose(ready, current.logits if len(ready) == decoding == len(rows) else None)
        for verdict, span in zip(verdicts[:decoding], current.spans, strict=False):
            self._commit_round(verdict, current, span)
        if self._proposer is not None and decoding:
            verify_s = self._batch.elapsed() - step.drafted_s
            self._proposer.observe(self._batch, verdicts[:decoding], step.drafted_s - step.began_s, verify_s)
        for verdict in verdicts[decoding:]:
            if not verdict.row.finish_reason and (refusal := self._admission.refusal(verdict.row)):
                verdict.row.fail(refusal)
        for verdict in verdicts:
            if verdict.row.finish_reason:
                self._retire(verdict.row)

    def _commit_piece(self, row: Row, current: Pass, span: slice, is_cut: bool) -> None:
        if self._evictor is not None and is_cut:
            self._evictor.keeper.after_cut(self._batch, row)
        elif self._evictor is not None and self._every:
            self._evictor.remember(row, current.queries, current.positions, range(span.start, span.stop))
        if self._slides:
            self._store.slide(row.index)
        if not len(row.pending):
            self._store.seal(row.index)
            row.kv_bytes = self._store.nbytes(row.index)
        if is_cut or (self._slides and not len(row.pending)):
            self._store.trim()

    def _choose(self, ready: list[Ready], joined: torch.Tensor | None) -> list[Verdict]:
        logits = torch.cat([each.logits for each in ready]) if joined is None else joined
        _hold_back_end_tokens(ready, logits)
        chosen = self._batch.sampling.choose(
            logits, [each.draft for each in ready], [each.row.random for each in ready]
        )
        verdicts = [self._accept(each, choices) for each, choices in zip(ready, chosen, strict=True)]
        now = self._batch.elapsed()
        for verdict in verdicts:
            row = verdict.row
            row.token_times_s += [now] * len(verdict.committed)
            row.first_token_s, row.last_token_s = row.token_times_s[0] if row.output else now, now
        return verdicts

    def _accept(self, ready: Ready, choices: list[int]) -> Verdict:
        row, draft = ready.row, ready.draft
        if is_forced := bool(row.request.continuation) and NOT_FINITE not in choices:
            choices = forced_choices(row, draft)
        path = draft.path(choices)
        tokens = [choices[node + 1] for node in (-1, *path)]
        committed = row.commit([token for token in tokens if token != NOT_FINITE])
        if is_forced:
            score_predictions(row, ready.logits, path, committed)
        elif row.request.continuation or (NOT_FINITE in tokens and not row.finish_reason):
            row.fail(f"the model's logits are not finite in {self._batch.engine.dtype}")
        return Verdict(row, len(draft.tokens), len(path), committed, draft, path)

    def _commit_round(self, verdict: Verdict, current: Pass, span: slice) -> None:
        """Afterwards the store holds all of the row's text but the newest token."""
        row = verdict.row
        kept = [node + 1 for node in (-1, *verdict.path)][: len(verdict.committed)]
        self._store.keep_path(row.index, verdict.drafted + 1, kept)
        packed = [span.start + token for token in kept]
        if self._keeps_states and packed:
            row.final_states.append(torch.stack([current.hidden[token] for token in packed]))
        if row.finish_reason:
            return
        if self._evictor is not None and self._every:
            self._evictor.remember(row, current.queries, current.positions, packed)
            self._evictor.after_decoding(row, len(kept))
        if self._slides:
            self._store.slide(row.index)
        self._store.seal(row.index)

    def _retire(self, row: Row) -> None:
        self._running.remove(row)
        for runtime in self._runtimes:
            runtime.retire(self._batch, row)
        row.kv_peak_bytes = self._store.peak_bytes(row.index)
        if self._evictor is not None:
            self._evictor.forget(row)
        if self._load is None:
            self._store.expect(row.index, 0)
        else:
            self._store.release(row.index)


def _decoding_feed(row: Row, draft: Draft) -> Feed:
    parents = None if draft.parents is None else [-1, *(parent + 1 for parent in draft.parents)]
    return Feed(row.index, [row.output[-1], *draft.tokens], parents=parents, decodes=True)


def _hold_back_end_tokens(ready: list[Ready], logits: torch.Tensor) -> None:
    """`logits` has the lines of all these rows."""
    places, first = [], 0
    for each in ready:
        request = each.row.request
        if (too_early := request.min_new_tokens - len(each.row.output)) > 0:
            lines = [0, *(node + 1 for node, depth in enumerate(each.draft.depths) if depth + 1 < too_early)]
            places += [(first + line, token) for line in lines for token in request.end_ids]
        first += len(each.draft.tokens) + 1
    if places:
        index = torch.tensor(places).to(logits.device, non_blocking=True)
        logits.index_put_(index.unbind(1), logits.new_full((), -torch.inf))
