"""The memory behind one layer's KV, handed out a page at a time."""

from collections import Counter
from collections.abc import Sequence
from math import prod

import numpy as np
import torch

from harness.core.paging import PAGE
from harness.engine.kv.block import KVShape

_MIN_GROWTH = 1.25  # growing copies the pool, so it must be rare
_MAX_SLACK = 1.125
_TABLE_BYTES = 4  # for each page, in its owner's table

# The shape and type of what one page holds in each of a pool's buffers.
PageLayout = Sequence[tuple[tuple[int, ...], torch.dtype]]


def main_layout(shape: KVShape, dtype: torch.dtype) -> PageLayout:
    """Keys, values and positions."""
    if shape.codecs:
        return [*(((PAGE, codec.nbytes), torch.uint8) for codec in shape.codecs), ((PAGE,), torch.int32)]
    return [((PAGE, shape.head_dim), dtype), ((PAGE, shape.v_head_dim), dtype), ((PAGE,), torch.int32)]


def pages_for(entries: np.ndarray) -> np.ndarray:
    return (entries + PAGE - 1) // PAGE


class PagePool:
    """A page is one index into the first dimension of every buffer. The last buffer holds the entries' positions."""

    def __init__(self, layout: PageLayout, device: torch.device) -> None:
        self.buffers = [torch.empty(0, *shape, dtype=dtype, device=device) for shape, dtype in layout]
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in layout]
        self.entry_bytes = sum(sizes[:-1]) / PAGE  # keys and values alone
        self.page_bytes = sum(sizes) + _TABLE_BYTES
        self.capacity = 0
        self.used = 0
        self._free = np.zeros(0, np.int32)  # from index `used` on: the free pages, in the order that they are taken
        self._extra_refs: Counter[int] = Counter()

    @property
    def has_shared_pages(self) -> bool:
        return bool(self._extra_refs)

    def has_room(self, pages: int) -> bool:
        return self.used + pages <= self.capacity

    def grow(self, pages: int) -> None:
        """Makes room for this many more pages than are in use."""
        capacity = max(self.used + pages, int(self.capacity * _MIN_GROWTH))
        for index, old in enumerate(self.buffers):
            self.buffers[index] = old.new_empty(capacity, *old.shape[1:])
            self.buffers[index][: self.capacity] = old
        self._free = np.append(self._free, np.arange(self.capacity, capacity, dtype=np.int32))
        self.capacity = capacity

    def take(self, count: int) -> np.ndarray:
        self.used += count
        return self._free[self.used - count : self.used].copy()

    def share(self, pages: np.ndarray) -> None:
        self._extra_refs.update(pages.tolist())

    def is_shared(self, page: int) -> bool:
        return page in self._extra_refs

    def drop(self, pages: np.ndarray) -> None:
        """Drops one reference to each page, and frees those that have none left."""
        if self._extra_refs:
            pages = pages[[self._drop_ref(page) for page in pages.tolist()]]
        self._free[self.used - len(pages) : self.used] = pages
        self.used -= len(pages)

    def trim(self, spare: int) -> np.ndarray | None:
        """Shrinks the pool to `spare` free pages, if that is worth a copy, and then returns the pages' new indices."""
        used = self.used
        if self.capacity <= (used + spare) * _MAX_SLACK:
            return None
        in_use = np.ones(self.capacity, bool)
        in_use[self._free[used:]] = False
        kept = torch.from_numpy(np.flatnonzero(in_use)).to(self.buffers[0].device, non_blocking=True)
        for index, old in enumerate(self.buffers):
            self.buffers[index] = old.new_empty(used + spare, *old.shape[1:])
            torch.index_select(old, 0, kept, out=self.buffers[index][:used])
        moved = np.cumsum(in_use) - 1
        self._extra_refs = Counter({int(moved[page]): count for page, count in self._extra_refs.items()})
        self.capacity = used + spare
        self._free = np.arange(self.capacity, dtype=np.int32)
        return moved

    def _drop_ref(self, page: int) -> bool:
        if page not in self._extra_refs:
            return True
        self._extra_refs[page] -= 1
        if not self._extra_refs[page]:
            del self._extra_refs[page]
        return False
