"""The block tables, on the host: which pages each request holds in each layer and head."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from harness.core.paging import PAGE
from harness.engine.kv.block import KVShape
from harness.engine.kv.copier import Copier
from harness.engine.kv.page_format import PageFormat
from harness.engine.kv.pages import PagePool, main_layout, pages_for

Value = TypeVar("Value")
ALL_LAYERS = slice(None)
# Indices into `PageTables.pages`: (layer, req_index, head, index in the block table) for each of several pages.
Places = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class PageTables:
    """Block tables, [layers, requests, heads, pages]. A request has a `req_index` in them while it holds entries.

    A head with `length` entries uses the first `ceil(length / PAGE)` pages of its table. The first `num_quantised` of
    those are in the layer's quantised pool. The rest are in its main pool, which is then KIVI's residual cache. Only
    full pages are quantised or shared.
    """

    def __init__(
        self,
        shapes: Sequence[KVShape],
        dtype: torch.dtype,
        page_format: PageFormat | None = None,
        copier: Copier | None = None,
    ) -> None:
        self.shapes = shapes
        self.dtype = dtype
        self.page_format = page_format
        self.copier = copier or Copier()
        self.main_pools = [PagePool(main_layout(shape, dtype), shape.device) for shape in shapes]
        self.quantised_pools = [PagePool(page_format.layout(shape), shape.device) for shape in shapes if page_format]
        num_layers = len(shapes)
        heads = max(shape.heads for shape in shapes)
        self.pages: np.ndarray = np.zeros((num_layers, 0, heads, 0), np.int32)
        self.lengths: np.ndarray = np.zeros((num_layers, 0, heads), np.int32)
        self.num_quantised: np.ndarray = np.zeros((num_layers, 0, heads), np.int32)
        self.heads: np.ndarray = np.zeros((num_layers, 0), np.int32)  # in use: 0 for a free req_index
        # The entries that each head is expected to gain.
        self.expected_growth: np.ndarray = np.zeros((num_layers, 0), np.int64)
        self.peak_bytes = np.zeros(0, np.int64)
        self._changed_from: np.ndarray = np.zeros((num_layers, 0), np.int64)
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Caches a value that depends on the pools and tables, such as a kernel's addresses, until they change."""
        if key not in self._derived:
            self._derived[key] = build()
        return self._derived[key]

    def take_changes(self) -> np.ndarray:
        """[layers, requests]: the first table index that changed since the last call, for updating a GPU copy."""
        changed_from = self._changed_from
        self._changed_from = np.full_like(changed_from, self.pages.shape[3])
        return changed_from

    def add_request(self) -> int:
        if self.heads[0].all():
            self._widen(requests=max(2 * self.heads.shape[1], 1))
        req_index = int(self.heads[0].argmin())
        self.heads[:, req_index] = [shape.heads for shape in self.shapes]
        self.peak_bytes[req_index] = 0
        self._derived.clear()
        return req_index

    def remove_request(self, req_index: int) -> None:
        self.resize(ALL_LAYERS, [req_index], np.zeros_like(self.lengths[:, [req_index]]))
        self.heads[:, req_index] = 0
        self.expected_growth[:, req_index] = 0

    def empty(self, layer: int, req_index: int, heads: int) -> None:
        """Frees the request's pages in one layer, and gives it this many heads there."""
        self._widen(heads=heads)
        self.resize(slice(layer, layer + 1), [req_index], np.zeros((1, 1, self.lengths.shape[2]), np.int32))
        self.heads[layer, req_index] = heads
        self._derived.clear()

    def extend(self, layers: slice, req_indices: Sequence[int], counts: np.ndarray) -> None:
        """Lengthens every head of each request by its count, or shortens it by a negative one."""
        self.expected_growth[layers, req_indices] -= counts
        in_use = np.arange(self.lengths.shape[2]) < self.heads[layers, req_indices, None]
        self.resize(layers, req_indices, self.lengths[layers, req_indices] + in_use * counts[:, None])

    def resize(self, layers: slice, req_indices: Sequence[int], lengths: np.ndarray) -> None:
        """Sets the lengths, [layers, requests, heads], and takes or frees pages to match."""
        held = pages_for(self.lengths[layers, req_indices])
        needed = pages_for(lengths)
        self.lengths[layers, req_indices] = lengths
        if np.array_equal(held, needed):
            return
        self._widen(pages=int(needed.max()))
        self.drop(self.places(layers, req_indices, needed, held))
        self.num_quantised[layers, req_indices] = np.minimum(self.num_quantised[layers, req_indices], needed)
        self.take(self.main_pools, self.places(layers, req_indices, held, needed))
        self.peak_bytes[req_indices] = np.maximum(self.peak_bytes[req_indices], self.page_bytes(req_indices))

    def places(self, layers: slice, req_indices: Sequence[int], first: np.ndarray, stop: np.ndarray) -> Places:
        """Each head's pages from `first` up to `stop`, which are [layers, requests, heads]. In order of layer."""
        layer, req_index, head = owners = np.nonzero(stop > first)
        counts = (stop - first)[owners]
        place = np.arange(counts.sum()) + np.repeat(first[owners] + counts - counts.cumsum(), counts)
        layer = layer + (layers.start or 0)
        req_index = np.asarray(req_indices)[req_index]
        return np.repeat(layer, counts), np.repeat(req_index, counts), np.repeat(head, counts), place

    def take(self, pools: Sequence[PagePool], places: Places, spare: int = 0) -> None:
        """Allocates a page for each of these places. A quantised pool that must grow gains `spare` extra pages."""
        taken = np.empty(len(places[0]), np.int32)
        for layer, part in _by_layer(places[0]):
            pool = pools[layer]
            count = part.stop - part.start
            if not pool.has_room(count):
                pool.grow(count + (self._expected_pages(layer) if pools is self.main_pools else spare))
            taken[part] = pool.take(count)
        self.pages[places] = taken
        np.minimum.at(self._changed_from, places[:2], places[3])
        self._derived.clear()

    def drop(self, places: Places) -> None:
        for pool, pages in self._by_pool(places):
            pool.drop(pages)
        self._derived.clear()

    def share(self, req_index: int, source: int, count: int) -> None:
        """Makes an empty request share the first `count` pages of each of the source's heads."""
        in_use = self.lengths[:, source] > 0
        self.pages[:, req_index, :, :count] = self.pages[:, source, :, :count]
        self._changed_from[:, req_index] = 0
        self.num_quantised[:, req_index] = np.minimum(self.num_quantised[:, source], count)
        self.lengths[:, req_index] = in_use * count * PAGE
        self.expected_growth[:, req_index] -= count * PAGE
        stop = (in_use * count)[:, None]
        for pool, pages in self._by_pool(self.places(ALL_LAYERS, [req_index], np.zeros_like(stop), stop)):
            pool.share(pages)
        self.peak_bytes[req_index] = max(self.peak_bytes[req_index], self.page_bytes([req_index])[0])
        self._derived.clear()

    def drop_leading(self, req_index: int, counts: np.ndarray) -> None:
        """Frees each head's first pages, as many as `counts` says for its layer and head."""
        self.drop(self.places(ALL_LAYERS, [req_index], np.zeros_like(counts[:, None]), counts[:, None]))
        later = np.minimum(np.arange(self.pages.shape[3]) + counts[..., None], self.pages.shape[3] - 1)
        self.pages[:, req_index] = np.take_along_axis(self.pages[:, req_index], later, axis=2)
        self._changed_from[:, req_index] = 0
        self.num_quantised[:, req_index] = np.maximum(self.num_quantised[:, req_index] - counts, 0)
        self.lengths[:, req_index] -= counts * PAGE

    def trim(self, layer: int) -> None:
        """Releases the pages of this layer's main pool that no request holds or expects to need."""
        if (moved := self.main_pools[layer].trim(self._expected_pages(layer))) is not None:
            one = slice(layer, layer + 1)
            req_indices = range(self.heads.shape[1])
            places = self.places(one, req_indices, self.num_quantised[one], pages_for(self.lengths[one]))
            self.pages[places] = moved[self.pages[places]]
            self._changed_from[layer] = 0
            self._derived.clear()

    def page_bytes(self, req_indices: Sequence[int]) -> np.ndarray:
        """For each request, the bytes of all the pages in its tables."""
        num_quantised = self.num_quantised[:, req_indices].sum(axis=2)
        num_main = pages_for(self.lengths[:, req_indices]).sum(axis=2) - num_quantised
        total = [pool.page_bytes for pool in self.main_pools] @ num_main
        if not self.quantised_pools:
            return total
        return total + [pool.page_bytes for pool in self.quantised_pools] @ num_quantised

    def _expected_pages(self, layer: int) -> int:
        lengths = self.lengths[layer]
        in_use = np.arange(lengths.shape[1]) < self.heads[layer, :, None]
        growth = in_use * np.maximum(self.expected_growth[layer, :, None], 0)
        return int((pages_for(lengths + growth) - pages_for(lengths)).sum())

    def _by_pool(self, places: Places) -> Iterator[tuple[PagePool, np.ndarray]]:
        is_quantised = places[3] < self.num_quantised[places[:3]]
        for pools, chosen in ((self.quantised_pools, is_quantised), (self.main_pools, ~is_quantised)):
            pages = self.pages[places][chosen]
            yield from ((pools[layer], pages[part]) for layer, part in _by_layer(places[0][chosen]))

    def _widen(self, requests: int = 0, heads: int = 0, pages: int = 0) -> None:
        """Makes the tables at least this large."""
        more = np.maximum(np.array([0, requests, heads, pages]) - self.pages.shape, 0)
        if not more.any():
            return
        more[3] += pages // 4 if more[3] else 0
        self.pages, self.lengths, self.num_quantised, self.heads, self.expected_growth = (
            np.pad(table, [(0, added) for added in more[: table.ndim]])
            for table in (self.pages, self.lengths, self.num_quantised, self.heads, self.expected_growth)
        )
        self.peak_bytes = np.pad(self.peak_bytes, (0, more[1]))
        self._changed_from = np.zeros_like(self.expected_growth)
        self._derived.clear()


def _by_layer(layers: np.ndarray) -> Iterator[tuple[int, slice]]:
    """The runs of equal values in an ascending array."""
    edges = [*np.flatnonzero(np.diff(layers, prepend=-1)).tolist(), len(layers)]
    return ((int(layers[start]), slice(start, stop)) for start, stop in pairwise(edges))
