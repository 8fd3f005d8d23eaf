"""Sparse attention: keeps a summary of each full page, and chooses from them the pages that a token reads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from harness.core.errors import require
from harness.core.paging import PAGE
from harness.engine.kv.block import KVShape
from harness.engine.kv.layout import PassLayout
from harness.engine.plugin_errors import broken_rule, describe

if TYPE_CHECKING:
    from harness.engine.kv.layout import Feed
    from harness.engine.kv.store import KVStore
    from harness.engine.seams import PageSelector

_MAX_GRAPH_ROWS = 512


class PageSelection:
    """Serves one selector for all its batches. Its buffers keep their addresses, so CUDA graphs can read them.

    The newest page is always read, so it needs no summary, and a summary never changes once it is made.
    """

    def __init__(self, selector: "PageSelector", shapes: Sequence[KVShape], dtype: torch.dtype) -> None:
        self._selector = selector
        self._dtype = dtype
        self.layers = {
            index for index, shape in enumerate(shapes) if index >= selector.dense_layers and not shape.window
        }
        self._summaries: dict[int, torch.Tensor] = {}  # by layer: [requests, KV heads, pages, summary size]
        for layer in self.layers:
            shape = shapes[layer]
            summary = self._summarise(torch.zeros(shape.heads, 1, PAGE, shape.head_dim, device=shape.device))
            self._summaries[layer] = summary.new_zeros(0, shape.heads, 0, summary.shape[2])
        self.capacity = (0, 0)  # requests and pages; the buffers move when it changes
        self._feeds = torch.zeros(3, _MAX_GRAPH_ROWS, dtype=torch.long, device=shapes[0].device)
        self._req_indices: slice | None = None
        self._num_feeds = 0
        self._masked: torch.Tensor | None = None
        self.begin_batch([], 0, 0)

    def begin_batch(self, first_sparse: Sequence[int], num_requests: int, max_length: int) -> None:
        """`first_sparse` has, for each row, the number of leading tokens that attend to everything."""
        self.first_sparse = first_sparse
        self._summarised: dict[int, int] = defaultdict(int)  # full pages, by row
        self.reads: dict[int, list[int]] = defaultdict(lambda: [0, 0])  # by row: entries read, and entries held
        self._reserve(num_requests, max_length // PAGE + 1)

    def nbytes(self, length: int) -> int:
        """The summaries of a row of this length."""
        return length // PAGE * sum(each.shape[1] * each.shape[3] * each.itemsize for each in self._summaries.values())

    def begin_pass(self, store: "KVStore", feeds: Sequence["Feed"], layout: PassLayout) -> PassLayout | None:
        """Returns the layout with its sparse feeds marked, or None if it has none. The store counts the new tokens."""
        marked = []
        for feed, feed_layout in zip(feeds, layout.feeds, strict=True):
            length = len(store.positions[feed.row])
            is_sparse = length > self.first_sparse[feed.row]
            require(not is_sparse or feed_layout.tokens == 1, "a method that selects pages cannot verify drafts")
            if is_sparse:
                self._summarise_row(store, feed.row, feed_layout.req_index, (length - 1) // PAGE)
                self._count_reads(store, feed.row, feed_layout.req_index, length)
            marked.append(feed_layout._replace(selects=is_sparse))
        if not any(feed_layout.selects for feed_layout in marked):
            return None
        sparse_layout = replace(layout, feeds=marked)
        self.load(sparse_layout, [(len(store.positions[feed.row]) - 1) // PAGE for feed in feeds])
        return sparse_layout

    def load(self, layout: PassLayout, older_pages: Sequence[int]) -> None:
        """Uploads the pass's metadata for `choose`."""
        req_indices = [feed_layout.req_index for feed_layout in layout.feeds]
        self._reserve(max(req_indices) + 1, 0)
        if len(req_indices) > self._feeds.shape[1]:
            self._feeds = self._feeds.new_zeros(3, len(req_indices))
        first_tokens = [feed_layout.first_token for feed_layout in layout.feeds]
        feeds = torch.tensor([req_indices, older_pages, first_tokens])
        self._feeds[:, : len(req_indices)].copy_(feeds, non_blocking=True)
        is_contiguous = req_indices == list(range(req_indices[0], req_indices[-1] + 1))
        self._req_indices = slice(req_indices[0], req_indices[-1] + 1) if is_contiguous else None
        self._num_feeds = len(req_indices)
        self._masked = None

    def load_for_capture(self, num_tokens: int) -> None:
        """As `load`, for a graph that must serve any rows."""
        self._feeds.zero_()
        self._req_indices = None
        self._num_feeds = num_tokens
        self._masked = None

    def end_pass(self, store: "KVStore", feeds: Sequence["Feed"], layout: PassLayout) -> None:
        """Summarises the pages that the pass filled, so that a prompt's summaries count in its prefill."""
        for feed, feed_layout in zip(feeds, layout.feeds, strict=True):
            self._summarise_row(store, feed.row, feed_layout.req_index, len(store.positions[feed.row]) // PAGE)

    def choose(self, layer: int, queries: torch.Tensor) -> torch.Tensor | None:
        """[feeds, KV heads, pages - 1]: the older pages that each head reads. Takes [heads, tokens, head_dim]."""
        if layer not in self.layers or self.capacity[1] < self._selector.pages:
            return None
        req_indices, older_pages, first_tokens = self._feeds[:, : self._num_feeds].to(queries.device)
        stored = self._summaries[layer]
        summaries = stored.index_select(0, req_indices) if self._req_indices is None else stored[self._req_indices]
        queries = queries.transpose(0, 1)
        if len(queries) != self._num_feeds:
            queries = queries.index_select(0, first_tokens)
        scores = self._selector.score(layer, queries.unflatten(1, (stored.shape[1], -1)), summaries)
        if not isinstance(scores, torch.Tensor) or scores.shape != summaries.shape[:3]:
            wanted = list(summaries.shape[:3])
            raise broken_rule(self._selector, f"score must return a tensor of shape {wanted}, not {describe(scores)}")
        if self._masked is None or layer == min(self.layers):
            self._masked = torch.arange(stored.shape[2], device=queries.device) >= older_pages[:, None, None]
        scores = scores.nan_to_num().masked_fill_(self._masked.to(scores.device), -torch.inf)
        return scores.topk(self._selector.pages - 1, dim=2, sorted=False).indices.contiguous()

    def _count_reads(self, store: "KVStore", row: int, req_index: int, length: int) -> None:
        held = int(store.tables.lengths[:, req_index].sum())
        unread_pages = max((length - 1) // PAGE + 1 - self._selector.pages, 0)
        heads = sum(each.shape[1] for each in self._summaries.values())
        self.reads[row][0] += held - unread_pages * PAGE * heads
        self.reads[row][1] += held

    def _summarise_row(self, store: "KVStore", row: int, req_index: int, pages: int) -> None:
        first = self._summarised[row]
        if pages <= first:
            return
        self._reserve(req_index + 1, pages + 1)
        for layer, stored in self._summaries.items():
            stored[req_index, :, first:pages] = self._summarise(store.page_keys(row, layer, first, pages))
        self._summarised[row] = pages

    def _summarise(self, keys: torch.Tensor) -> torch.Tensor:
        summaries = self._selector.summarise(keys.to(self._dtype))
        if not isinstance(summaries, torch.Tensor) or summaries.shape[:-1] != keys.shape[:2]:
            rule = f"summarise must return [KV heads, pages, any size], not {describe(summaries)}"
            raise broken_rule(self._selector, rule)
        return summaries

    def _reserve(self, num_requests: int, pages: int) -> None:
        capacity = max(num_requests, self.capacity[0]), max(pages, self.capacity[1])
        if capacity == self.capacity:
            return
        for layer, old in self._summaries.items():
            new = old.new_zeros(capacity[0], old.shape[1], capacity[1], old.shape[3])
            new[: len(old), :, : old.shape[2]] = old
            self._summaries[layer] = new
        self.capacity = capacity
