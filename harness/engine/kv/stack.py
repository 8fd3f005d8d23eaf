"""The heads of several layers and requests as one batch, for reading them and evicting from them in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from harness.core.paging import PAGE
from harness.engine.kv.copier import upload
from harness.engine.kv.pages import pages_for
from harness.engine.kv.tables import PageTables


@dataclass(frozen=True)
class Compaction:
    """The plan of an in-place eviction. Both tensors are [heads, entries]."""

    rank: torch.Tensor  # of an entry among those that its head keeps
    moves: torch.Tensor  # whether it is kept, and changes its slot


class HeadStack:
    """Heads come in order of layer, request and head. Shorter ones are padded in front, as in `Entries`.

    The layers must have equal shapes, and each request as many heads in all of them. Only block tables are uploaded:
    slots are computed on the device.
    """

    def __init__(self, tables: PageTables, layers: Sequence[int], req_indices: Sequence[int]) -> None:
        self._tables = tables
        self._layers = list(layers)
        self._req_indices = list(req_indices)
        self._owners = np.ix_(self._layers, self._req_indices)
        self._pools = [tables.main_pools[layer] for layer in layers]
        self.shape = tables.shapes[layers[0]]
        self.device = self.shape.device
        num_heads = tables.heads[layers[0], req_indices[0]]
        self.lengths = tables.lengths[self._owners][..., :num_heads]  # [layers, requests, heads]
        self.width = int(self.lengths.max())
        self.is_padded = bool(self.lengths.min() < self.width)

    @property
    def is_quantised(self) -> bool:
        return bool(self._tables.num_quantised[self._owners].any())

    @property
    def is_writable(self) -> bool:
        """Whether entries can move within their own pages."""
        return not (self.is_quantised or any(pool.has_shared_pages for pool in self._pools))

    @cached_property
    def places(self) -> torch.Tensor:
        """[heads, entries]: each entry's index in its own head, which is negative for padding."""
        places = torch.arange(self.width, device=self.device)
        if not self.is_padded:
            return places.expand(self.lengths.size, -1)
        return places - upload(self.width - self.lengths.reshape(-1, 1), self.device)

    def read(self, buffer: int, padding: int = 0) -> torch.Tensor:
        """[heads, entries, ...]: a copy from one of the pools' buffers."""
        counts = [self.lengths[0].size * self.width] * len(self._layers)
        entries = self._tables.copier.gather(self._entries(buffer), self._slots.flatten(), counts)
        entries = entries.unflatten(0, self._slots.shape)
        if self.is_padded:
            entries.masked_fill_((self.places < 0).view(*self._slots.shape, *[1] * (entries.dim() - 2)), padding)
        return entries

    def plan(self, kept: torch.Tensor) -> Compaction:
        rank = kept.cumsum(dim=1) - 1
        return Compaction(rank, kept & (rank != self.places))

    def compact(self, plan: Compaction, num_kept: np.ndarray, num_moves: np.ndarray) -> None:
        """Moves the kept entries to the front of their heads, and frees the pages behind. Counts are by head."""
        tables = self._tables
        if num_moves.any():
            self._move(plan, num_moves.reshape(len(self._layers), -1).sum(axis=1).tolist())
        span = slice(self._layers[0], self._layers[-1] + 1)
        lengths = tables.lengths[span, self._req_indices]
        lengths[np.array(self._layers) - span.start, :, : self.lengths.shape[2]] = num_kept.reshape(self.lengths.shape)
        tables.resize(span, self._req_indices, lengths)

    def _move(self, plan: Compaction, counts: Sequence[int]) -> None:
        moving = torch.nonzero_static(plan.moves.flatten(), size=sum(counts))[:, 0]
        sources = self._slots.flatten().index_select(0, moving)
        targets = self._own_slots.gather(1, plan.rank.clamp(min=0)).flatten().index_select(0, moving)
        copier = self._tables.copier
        for buffer in range(len(self._pools[0].buffers)):
            entries = self._entries(buffer)
            copier.scatter(entries, targets, counts, copier.gather(entries, sources, counts))

    def _entries(self, buffer: int) -> list[torch.Tensor]:
        return [pool.buffers[buffer].flatten(0, 1) for pool in self._pools]

    @cached_property
    def _own_slots(self) -> torch.Tensor:
        """[heads, entries]: the slot of each head's n-th entry."""
        num_pages = pages_for(self.lengths)
        most = int(num_pages.max())
        pages = self._tables.pages[:, :, : self.lengths.shape[2], :most][self._owners]
        pages = pages * (np.arange(most) < num_pages[..., None])  # a table's tail may name pages that are gone
        return slots_of(pages.reshape(self.lengths.size, most), self.device)[:, : self.width]

    @cached_property
    def _slots(self) -> torch.Tensor:
        return self._own_slots.gather(1, self.places.clamp(min=0)) if self.is_padded else self._own_slots.contiguous()


class StackEntries:
    """`Entries` that are copied from the pages only when asked for. They are valid until the store changes."""

    def __init__(self, stack: HeadStack) -> None:
        self._stack = stack

    @cached_property
    def keys(self) -> torch.Tensor:
        return self._decoded(0)

    @cached_property
    def values(self) -> torch.Tensor:
        return self._decoded(1)

    @cached_property
    def positions(self) -> torch.Tensor:
        return self._stack.read(-1, padding=-1)

    @cached_property
    def held(self) -> torch.Tensor:
        return self._stack.places >= 0

    def _decoded(self, buffer: int) -> torch.Tensor:
        stored = self._stack.read(buffer)
        codecs = self._stack.shape.codecs
        return codecs[buffer].decode(stored) if codecs else stored


def slots_of(pages: np.ndarray, device: torch.device) -> torch.Tensor:
    """[heads, pages * PAGE]: the slots of the block tables [heads, pages]."""
    return torch.arange(PAGE, device=device).add(upload(pages, device)[..., None], alpha=PAGE).flatten(1)
