"""Copies entries into and out of one seat's pages in one layer."""

from collections.abc import Sequence

import numpy as np
import torch

from harness.engine.kv.block import Entries
from harness.engine.kv.pages import PAGE, PagePool, pages_for
from harness.engine.kv.tables import PageTables, Places


def read(tables: PageTables, layer: int, seat: int, start: int = 0, stop: int | None = None) -> Entries:
    """A copy of the entries from `start` to `stop`, which count along the longest head. Packed ones are expanded."""
    lengths = _lengths(tables, layer, seat)
    longest = int(lengths.max())
    stop = longest if stop is None else stop
    if not tables.sealed[layer, seat].any() and lengths.min() == longest:
        slots = tables.slots(layer, seat, np.full(len(lengths), start), stop - start)
        return Entries(*_entries_at(tables.exact[layer].buffers, slots))
    # The place of each entry in its own head: below 0 for padding.
    places = np.arange(start, stop) - (longest - lengths)[:, None]
    counts = pages_for(lengths)
    slots = np.maximum(((counts.cumsum() - counts) * PAGE)[:, None] + places, 0)
    keys, values, positions = _entries_at(_expanded_pages(tables, layer, seat), slots)
    padding = _beside(keys, places < 0)
    keys, values = (part.masked_fill_(padding[..., None], 0) for part in (keys, values))
    return Entries(keys, values, positions.masked_fill_(padding, -1))


def write_last(tables: PageTables, layer: int, seat: int, entries: Entries) -> None:
    """Fills the last slots of each head, which the tables already count. Heads are repeated to match the seat's."""
    lengths, (heads, count) = _lengths(tables, layer, seat), entries.positions.shape
    parts = [entries.keys, entries.values, entries.positions]
    if heads != len(lengths):
        parts = [part.repeat_interleave(len(lengths) // heads, dim=0) for part in parts]
    slots = tables.slots(layer, seat, lengths - count, count)
    _write_at(tables.exact[layer], slots.ravel(), [part.flatten(0, 1) for part in parts])


def replace(tables: PageTables, layer: int, seat: int, entries: Entries, kept: torch.Tensor) -> None:
    """Leaves the seat only the entries that `kept`, [heads, entries], marks. With more heads, each gets a copy."""
    heads, counts = len(kept), kept.sum(dim=1).cpu().numpy()
    kept_head, entry = kept.nonzero().unbind(1)  # on the device: a GPU stands idle during what the host does here
    sources = kept_head // (heads // len(entries.keys)) * kept.shape[1] + entry
    tables.empty(layer, seat, heads)
    lengths = np.zeros((1, 1, tables.lengths.shape[2]), np.int32)
    lengths[0, 0, :heads] = counts
    tables.resize(slice(layer, layer + 1), [seat], lengths)
    head = np.repeat(np.arange(heads), counts)
    place = np.arange(len(head)) - np.repeat(counts.cumsum() - counts, counts)
    slots = tables.pages[layer, seat, head, place // PAGE].astype(np.int64) * PAGE + place % PAGE
    parts = (entries.keys, entries.values, entries.positions)
    _write_at(tables.exact[layer], slots, [part.flatten(0, 1).index_select(0, sources) for part in parts])


def move_forward(tables: PageTables, seat: int, count: int, chosen: Sequence[int]) -> None:
    """Among each head's last `count` entries, in every layer, moves the chosen ones to the front."""
    for layer, pool in enumerate(tables.exact):
        slots = tables.slots(layer, seat, _lengths(tables, layer, seat) - count, count)
        _write_at(pool, slots[:, : len(chosen)].ravel(), _entries_at(pool.buffers, slots[:, chosen].ravel()))


def seal(tables: PageTables, layer: int, seat: int, sealed: np.ndarray) -> None:
    """Packs each head's pages, up to as many as `sealed` says."""
    assert tables.packing
    one = slice(layer, layer + 1)
    places = tables.places(one, [seat], tables.sealed[one, [seat]], sealed[None, None])
    packed = tables.packing.pack(_pages_at(tables.exact[layer], tables.pages[places]))
    tables.drop(places)
    tables.take(tables.packed, places)
    tables.sealed[layer, seat] = np.maximum(tables.sealed[layer, seat], sealed)
    _write_pages(tables.packed[layer], tables.pages[places], packed)


def own_last_pages(tables: PageTables, layer: int, seat: int) -> None:
    """Where a head's last page has room and is packed or shared, gives the head an exact copy that it may append to."""
    for head, length in enumerate(_lengths(tables, layer, seat).tolist()):
        last = length // PAGE
        if length % PAGE == 0:
            continue
        if last < tables.sealed[layer, seat, head] or tables.exact[layer].is_shared(
            tables.pages[layer, seat, head, last]
        ):
            places = np.array([layer]), np.array([seat]), np.array([head]), np.array([last])
            page = _expand(tables, layer, places)
            tables.drop(places)
            tables.sealed[layer, seat, head] = min(tables.sealed[layer, seat, head], last)
            tables.take(tables.exact, places)
            _write_pages(tables.exact[layer], tables.pages[places], page)


def _beside(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    """The array on the tensor's device. A plain copy would first wait for all the work that a GPU has queued."""
    return torch.from_numpy(array).to(tensor.device, non_blocking=True)


def _lengths(tables: PageTables, layer: int, seat: int) -> np.ndarray:
    return tables.lengths[layer, seat, : tables.heads[layer, seat]]


def _expanded_pages(tables: PageTables, layer: int, seat: int) -> list[torch.Tensor]:
    """All the seat's pages, head after head."""
    one = slice(layer, layer + 1)
    stop = pages_for(tables.lengths[one, [seat]])
    return _expand(tables, layer, tables.places(one, [seat], np.zeros_like(stop), stop))


def _expand(tables: PageTables, layer: int, places: Places) -> list[torch.Tensor]:
    """Exact copies of these pages."""
    pages, is_packed = tables.pages[places], places[3] < tables.sealed[places[:3]]
    exact = _pages_at(tables.exact[layer], pages[~is_packed])
    if not is_packed.any():
        return exact
    assert tables.packing
    unpacked = tables.packing.unpack(_pages_at(tables.packed[layer], pages[is_packed]), tables.dtype)
    order = _beside(exact[0], is_packed.argsort(kind="stable").argsort())
    return [torch.cat(parts)[order] for parts in zip(exact, unpacked, strict=True)]


def _pages_at(pool: PagePool, pages: np.ndarray) -> list[torch.Tensor]:
    index = _beside(pool.buffers[0], pages)
    return [buffer.index_select(0, index) for buffer in pool.buffers]


@torch.inference_mode()
def _write_pages(pool: PagePool, pages: np.ndarray, parts: Sequence[torch.Tensor]) -> None:
    index = _beside(pool.buffers[0], pages.astype(np.int64))
    for buffer, part in zip(pool.buffers, parts, strict=True):
        buffer.index_copy_(0, index, part)


def _entries_at(buffers: Sequence[torch.Tensor], slots: np.ndarray) -> list[torch.Tensor]:
    index = _beside(buffers[0], slots.ravel())
    return [buffer.flatten(0, 1).index_select(0, index).unflatten(0, slots.shape) for buffer in buffers]


@torch.inference_mode()
def _write_at(pool: PagePool, slots: np.ndarray, parts: Sequence[torch.Tensor]) -> None:
    index = _beside(pool.buffers[0], slots)
    for buffer, part in zip(pool.buffers, parts, strict=True):
        buffer.flatten(0, 1).index_copy_(0, index, part.to(buffer))
