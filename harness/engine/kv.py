"""The KV store. An entry's slot says when it was stored; its position says where it stands in the text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KVBlock:
    """Entries outside a store. Keys are as cached, after rotary encoding."""

    keys: torch.Tensor  # [layers, KV heads, tokens, key size]
    values: torch.Tensor  # [layers, KV heads, tokens, value size]
    positions: torch.Tensor  # [tokens], int64, on the host

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, tokens: slice) -> "KVBlock":
        return KVBlock(self.keys[:, :, tokens], self.values[:, :, tokens], self.positions[tokens])

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


class LayerKV:
    """One layer's buffers, each [rows, heads, slots, size]: keys, values and, where attention needs them, positions."""

    def __init__(self, device: torch.device, planned: Sequence[int]) -> None:
        self.device = device
        self.buffers: list[torch.Tensor] = []
        self.lengths = [0] * len(planned)
        self.planned = list(planned)  # each row's expected final length, so that buffers are allocated once

    def read(self, row: int) -> list[torch.Tensor]:
        return [buffer[row : row + 1, :, : self.lengths[row]] for buffer in self.buffers]

    def append(self, row: int, entries: Sequence[torch.Tensor]) -> None:
        """`entries` has a [1, heads, tokens, size] tensor for each buffer."""
        start = self.lengths[row]
        stop = start + entries[0].shape[2]
        for entry, buffer in zip(self.make_room(entries, stop), self.buffers, strict=True):
            buffer[row : row + 1, :, start:stop] = entry
        self.lengths[row] = stop

    def replace(self, row: int, entries: Sequence[torch.Tensor], room: int) -> None:
        """Leaves the row these entries alone, and frees the slots that no row needs any more."""
        self.lengths[row] = 0
        self.planned[row] = entries[0].shape[2] + room
        slots = max(*self.planned, *self.lengths)
        if self.buffers and slots < self.buffers[0].shape[2]:
            self._allocate(entries, slots)
        self.append(row, entries)

    def make_room(self, entries: Sequence[torch.Tensor], slots: int) -> Sequence[torch.Tensor]:
        """Makes the buffers fit, and returns the entries with as many heads as the buffers have."""
        heads = entries[0].shape[1]
        if not self.buffers:
            self._allocate(entries, max(slots, *self.planned))
        _, held_heads, held_slots, _ = self.buffers[0].shape
        if slots > held_slots:
            self._allocate(entries, max(slots, *self.planned, held_slots * 5 // 4))
        # A selection per query head replicates a grouped-query model's heads, for good.
        if heads > held_heads:
            self.buffers = [buffer.repeat_interleave(heads // held_heads, dim=1) for buffer in self.buffers]
        elif heads < held_heads:
            return [entry.repeat_interleave(held_heads // heads, dim=1) for entry in entries]
        return entries

    def _allocate(self, entries: Sequence[torch.Tensor], slots: int) -> None:
        rows, used, old = len(self.lengths), max(self.lengths), self.buffers
        # Rows that attend together read one another's unused slots under a mask, where a stray NaN would spread.
        allocate = torch.zeros if rows > 1 else torch.empty
        self.buffers = [
            allocate(rows, like.shape[1], slots, like.shape[3], dtype=like.dtype, device=self.device)
            for like in old or entries
        ]
        for buffer, earlier in zip(self.buffers, old, strict=False):
            buffer[:, :, :used] = earlier[:, :, :used]


class KVStore:
    """The KV of a batch's rows. It grows past the planned lengths if it must."""

    def __init__(
        self, devices: Sequence[torch.device], planned: Sequence[int], dtype: torch.dtype, keeps_positions: bool
    ) -> None:
        self.layers = [LayerKV(device, planned) for device in devices]
        self.dtype = dtype
        self.keeps_positions = keeps_positions  # per entry, for sliding windows and ALiBi
        self.positions: list[list[int]] = [[] for _ in planned]  # of each row's tokens, dropped ones too, as stored

    def length(self, row: int, layer: int = 0) -> int:
        """Entries that each head holds."""
        return self.layers[layer].lengths[row]

    def next_position(self, row: int) -> int:
        return self.positions[row][-1] + 1 if self.positions[row] else 0

    def nbytes(self, row: int, without_last: int = 0) -> int:
        """The bytes of the row's keys and values, as the buffers hold them."""
        held = (part for layer in self.layers for part in layer.read(row)[:2])
        return sum(part[:, :, : part.shape[2] - without_last].nbytes for part in held)

    def adopt(self, row: int, block: KVBlock) -> None:
        """Appends a copy of entries computed elsewhere."""
        if not len(block):
            return
        for layer, keys, values in zip(self.layers, block.keys, block.values, strict=True):
            entries = [part[None].to(layer.device, self.dtype) for part in (keys, values)]
            if self.keeps_positions:
                entries.append(position_entries(block.positions.to(layer.device), len(keys)))
            layer.append(row, entries)
        self.positions[row] += block.positions.tolist()

    def export(self, row: int, start: int = 0, stop: int | None = None) -> KVBlock:
        """A copy of the entries in these slots."""
        if any(layer.lengths[row] != len(self.positions[row]) for layer in self.layers):
            raise ValueError("a row from which entries were dropped cannot be exported")
        home = self.layers[0].device
        keys, values = (
            torch.cat([layer.read(row)[part][:, :, start:stop].to(home) for layer in self.layers]) for part in (0, 1)
        )
        return KVBlock(keys, values, torch.tensor(self.positions[row][start:stop], dtype=torch.long))

    def rollback(self, row: int, count: int) -> None:
        """Forgets the row's last `count` entries."""
        if count > 0:
            del self.positions[row][-count:]
            for layer in self.layers:
                layer.lengths[row] -= count


def position_entries(positions: torch.Tensor, heads: int) -> torch.Tensor:
    """[tokens] positions in the shape of a buffer's entries."""
    return positions.view(1, 1, -1, 1).expand(1, heads, -1, 1)
