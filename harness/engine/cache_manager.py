"""Decides what the KV store holds for each row: eviction, quantisation and sliding windows.

The scheduler tells it what each pass adds. It never chooses which rows run.
"""

from collections.abc import Sequence
from functools import partial

import torch

from harness.core.paging import PAGE
from harness.engine.batch import Batch, Row
from harness.engine.checks import checked_cut
from harness.engine.eviction import BudgetKeeper, Evictor, decode_growth, reads_queries
from harness.engine.passes import AfterLayer, Pass
from harness.engine.seams import Keeper, Runtime
from harness.engine.views import Queries


class CacheManager:
    def __init__(self, batch: Batch, runtimes: Sequence[Runtime]) -> None:
        self._batch = batch
        self._store = batch.store
        keeper = batch.engine.owner(Keeper)
        self._evictor = Evictor(keeper, batch) if keeper else None
        # The same evictor if it also runs during decoding, or else None.
        self._periodic = self._evictor if keeper and keeper.every else None
        self._reads_queries = reads_queries(keeper)
        self._evicts_after_cut = keeper is not None and type(keeper).after_cut is not Keeper.after_cut
        self._quantises = batch.store.tables.page_format is not None
        has_windows = any(shape.window for shape in batch.engine.kv_shapes)
        self._slides = has_windows and not (self._periodic or any(each.needs_whole_rows for each in runtimes))
        self._tokens_to_cut: dict[int, int] = {}  # by row: its pending tokens before the keeper's cut
        self._at_cut: set[int] = set()  # the rows whose chunk in the pass under way ends at the cut
        # For each unfinished row of the current pass: the indices of the pass's tokens that it kept.
        self._added: dict[Row, Sequence[int]] = {}

    @property
    def shrinks_prompts(self) -> bool:
        return bool(self._evictor or self._quantises or self._slides)

    # Before a pass

    def reserve(self, row: Row) -> None:
        """Called for all newly admitted rows before any starts, so that the store allocates once."""
        self._store.expect(row.index, 0 if self._evictor or self._quantises else row.text_length)

    def start(self, row: Row) -> None:
        """Called once the row's reused context is in the store."""
        if self._evictor is None:
            return
        self._evictor.start(row)
        if row.evicted_ahead is None:
            after_cut = len(row.request.prompt) - checked_cut(self._evictor.keeper, row)
            self._tokens_to_cut[row.index] = max(len(row.pending) - after_cut, 1)

    def chunk_size(self, row: Row, prefill_chunk: int) -> int:
        """A prompt that will shrink goes in one pass, so that only one layer at a time holds its full KV."""
        if (selection := self._store.selection) is not None:
            sparse_tokens = len(row.request.prompt) - selection.first_sparse[row.index]
            return max(min(len(row.pending) - sparse_tokens, prefill_chunk), 1)
        if count := self._tokens_to_cut.get(row.index):
            return count
        return len(row.pending) if self._quantises else min(len(row.pending), prefill_chunk)

    def before_chunk(self, row: Row) -> None:
        if self._tokens_to_cut.pop(row.index, None):
            self._at_cut.add(row.index)
        if self._evictor is not None or self._quantises:
            self._store.expect(row.index, len(row.pending) + self._unquantised_growth(row))

    def max_step_tokens(self, row: Row) -> int:
        """Caps a step at the next eviction or quantisation, so that drafts see the same KV as plain decoding."""
        most = row.request.max_new_tokens - len(row.output)
        if self._periodic is not None:
            most = min(most, self._periodic.tokens_until_due(row))
        if self._quantises:
            most = max(min(most, self._store.tokens_until_quantising(row.index)), 1)
        return most

    def needs_queries(self, num_feeds: int) -> bool:
        return self._reads_queries and num_feeds > len(self._at_cut)

    def after_layer(self, prefilling: Sequence[Row]) -> AfterLayer | None:
        """The callback that evicts or quantises after each layer of the next pass, or None."""
        ending = {row.index for row in prefilling if self._quantises and not len(row.pending)}
        return partial(self._shrink_layer, ending) if self._at_cut or ending else None

    def _unquantised_growth(self, row: Row) -> int:
        """The entries that decoding is expected to add to each head's unquantised pages."""
        if self._quantises:
            return min(row.request.max_new_tokens, 2 * PAGE)
        growth = decode_growth(self._batch, row) + 1
        if self._periodic is None or isinstance(self._periodic.keeper, BudgetKeeper):
            return growth
        return min(growth, self._periodic.keeper.every or growth)

    def _shrink_layer(self, ending: set[int], current: Pass, layer: int, queries: torch.Tensor) -> None:
        spans = {feed.row: span for feed, span in zip(current.feeds, current.spans, strict=True)}
        if self._evictor is not None and self._at_cut:
            cut = {self._batch.rows[row]: span for row, span in spans.items() if row in self._at_cut}
            own = {row: Queries(queries[:, span], current.positions[span]) for row, span in cut.items()}
            self._evictor.at_cut(layer, own)
            if layer in current.queries:  # keep only the other rows': a prompt's queries outweigh its KV
                needed = max(span.stop for row, span in spans.items() if row not in self._at_cut)
                current.queries[layer] = queries[:, :needed].clone()
        self._store.quantise_pages(
            *(ending - self._at_cut if self._evicts_after_cut else ending), layers=slice(layer, layer + 1)
        )
        self._store.trim(slice(layer, layer + 1))

    # After a pass

    def after_chunk(self, row: Row, current: Pass, span: slice) -> None:
        is_cut = row.index in self._at_cut
        self._at_cut.discard(row.index)
        if self._evictor is not None and is_cut:
            self._evictor.keeper.after_cut(self._batch, row)
        elif self._periodic is not None:
            self._periodic.after_pass(current.queries, {row: range(span.start, span.stop)})
        if self._slides:
            self._store.slide(row.index)
        is_prefilled = not len(row.pending)
        if is_prefilled:
            self._store.quantise_pages(row.index)
            row.kv_bytes = self._store.nbytes(row.index)
            row.state_bytes = self._store.state_bytes(row.index) or None
        if is_cut or (self._slides and is_prefilled):
            self._store.trim()

    def after_decoding(self, row: Row, span: slice, kept: Sequence[int]) -> None:
        """Of the row's tokens in the pass, only those at `kept` stay: its last token and its accepted drafts."""
        self._store.keep_path(row.index, span.stop - span.start, kept)
        if not row.finish_reason:
            self._added[row] = [span.start + index for index in kept]

    def after_step(self, current: Pass) -> None:
        """Called after `after_decoding` for every row. Evicts and quantises for all of them together."""
        added = self._added
        self._added = {}
        if self._periodic is not None:
            self._periodic.after_pass(current.queries, added)
        for row in added if self._slides else ():
            self._store.slide(row.index)
        self._store.quantise_pages(*(row.index for row in added))

    def retire(self, row: Row) -> None:
        """In a static batch a row keeps its KV until the batch ends. Under load its pages are freed now."""
        row.kv_peak_bytes = self._store.peak_bytes(row.index)
        if self._evictor is not None:
            self._evictor.forget(row)
        if self._batch.load is None:
            self._store.expect(row.index, 0)
        else:
            self._store.release(row.index)
