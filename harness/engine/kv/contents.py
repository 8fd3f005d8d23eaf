"""Copies entries into and out of pages. The host uploads block tables, and the device computes slots from them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from harness.core.paging import PAGE
from harness.engine.kv.block import Entries
from harness.engine.kv.copier import upload
from harness.engine.kv.pages import PagePool, pages_for
from harness.engine.kv.stack import slots_of
from harness.engine.kv.tables import PageTables, Places


def read(tables: PageTables, layer: int, req_index: int, start: int = 0, stop: int | None = None) -> Entries:
    """A dequantised copy of the entries from `start` to `stop`, which count along the longest head."""
    lengths = _lengths(tables, layer, req_index)
    longest = int(lengths.max())
    stop = longest if stop is None else stop
    if not tables.num_quantised[layer, req_index].any() and lengths.min() == longest:
        slots = _slots(tables, layer, req_index, np.full(len(lengths), start), stop - start)
        return Entries(*_entries_at(tables.main_pools[layer].buffers, slots))
    device = tables.shapes[layer].device
    counts = pages_for(lengths)
    first_slots, paddings = upload(np.stack([(counts.cumsum() - counts) * PAGE, longest - lengths])[..., None], device)
    places = torch.arange(start, stop, device=device) - paddings  # in the entry's own head
    keys, values, positions = _entries_at(
        _expanded_pages(tables, layer, req_index), (first_slots + places).clamp_(min=0)
    )
    padding = places < 0
    keys, values = (part.masked_fill_(padding[..., None], 0) for part in (keys, values))
    return Entries(keys, values, positions.masked_fill_(padding, -1))


def write_last(tables: PageTables, layer: int, req_index: int, entries: Entries) -> None:
    """Writes each head's last slots, which are already allocated. Heads are repeated to match the request's."""
    lengths = _lengths(tables, layer, req_index)
    heads, count = entries.positions.shape
    parts = [entries.keys, entries.values, entries.positions]
    if heads != len(lengths):
        parts = [part.repeat_interleave(len(lengths) // heads, dim=0) for part in parts]
    slots = _slots(tables, layer, req_index, lengths - count, count)
    _write_at(tables, layer, slots.flatten(), [part.flatten(0, 1) for part in parts])


def replace(tables: PageTables, layer: int, req_index: int, entries: Entries, kept: torch.Tensor) -> None:
    """Replaces the request's entries by those that `kept`, [heads, entries], marks. Extra heads get copies."""
    heads, width = kept.shape
    counts = kept.sum(dim=1).cpu().numpy()
    head, entry = torch.nonzero_static(kept, size=int(counts.sum())).unbind(1)
    sources = head // (heads // len(entries.keys)) * width + entry
    tables.empty(layer, req_index, heads)
    lengths = np.zeros((1, 1, tables.lengths.shape[2]), np.int32)
    lengths[0, 0, :heads] = counts
    tables.resize(slice(layer, layer + 1), [req_index], lengths)
    slots = _slots(tables, layer, req_index, np.zeros(heads, np.int64), int(counts.max()))
    targets = slots[head, kept.cumsum(dim=1)[head, entry] - 1]
    parts = (entries.keys, entries.values, entries.positions)
    _write_at(tables, layer, targets, [part.flatten(0, 1).index_select(0, sources) for part in parts])


def compact_path(tables: PageTables, req_index: int, count: int, chosen: Sequence[int]) -> None:
    """Among each head's last `count` entries, in every layer, moves the chosen ones to the front."""
    for layer, pool in enumerate(tables.main_pools):
        slots = _slots(tables, layer, req_index, _lengths(tables, layer, req_index) - count, count)
        sources = slots.index_select(1, upload(chosen, slots.device))
        _write_at(tables, layer, slots[:, : len(chosen)].flatten(), _entries_at(pool.buffers, sources.flatten()))


def quantise_pages(
    tables: PageTables, layers: slice, req_indices: Sequence[int], num_quantised: np.ndarray, spare: int
) -> None:
    """Quantises each head's pages up to `num_quantised`, [layers, requests, heads]. Layers must have equal shapes."""
    assert tables.page_format
    places = tables.places(layers, req_indices, tables.num_quantised[layers, req_indices], num_quantised)
    counts = np.bincount(places[0], minlength=layers.stop)[layers].tolist()
    device = tables.shapes[layers.start].device
    pages = upload(tables.pages[places], device).long()
    main = [tables.copier.gather(buffers, pages, counts) for buffers in _by_buffer(tables.main_pools[layers])]
    quantised = tables.page_format.quantise(main)
    tables.drop(places)
    tables.take(tables.quantised_pools, places, spare)
    tables.num_quantised[layers, req_indices] = np.maximum(tables.num_quantised[layers, req_indices], num_quantised)
    pages = upload(tables.pages[places], device).long()
    with torch.inference_mode():
        for buffers, part in zip(_by_buffer(tables.quantised_pools[layers]), quantised, strict=True):
            tables.copier.scatter(buffers, pages, counts, part)


def copy_on_write(tables: PageTables, layer: int, req_index: int) -> None:
    """Where a head's partly filled last page is quantised or shared, gives it a private, unquantised copy."""
    for head, length in enumerate(_lengths(tables, layer, req_index).tolist()):
        last = length // PAGE
        if length % PAGE == 0:
            continue
        is_quantised = last < tables.num_quantised[layer, req_index, head]
        if is_quantised or tables.main_pools[layer].is_shared(tables.pages[layer, req_index, head, last]):
            places = np.array([layer]), np.array([req_index]), np.array([head]), np.array([last])
            page = _expand(tables, layer, places)
            tables.drop(places)
            tables.num_quantised[layer, req_index, head] = min(tables.num_quantised[layer, req_index, head], last)
            tables.take(tables.main_pools, places)
            _write_pages(tables.main_pools[layer], tables.pages[places], page)


def _by_buffer(pools: Sequence[PagePool]) -> Iterator[Sequence[torch.Tensor]]:
    return zip(*(pool.buffers for pool in pools), strict=True)


def _slots(tables: PageTables, layer: int, req_index: int, first: np.ndarray, count: int) -> torch.Tensor:
    """The slot mapping, [heads, count] on the device: each head's entries from `first` on, in the main pool."""
    device = tables.shapes[layer].device
    if not count:
        return torch.empty(len(first), 0, dtype=torch.long, device=device)
    table = tables.pages[layer, req_index, : len(first)]
    offsets = first % PAGE
    wanted = first[:, None] // PAGE + np.arange(pages_for(offsets + count).max())
    slots = slots_of(np.take_along_axis(table, np.minimum(wanted, table.shape[1] - 1), axis=1), device)
    if offsets.min() == offsets.max():
        return slots[:, offsets[0] : offsets[0] + count]
    return slots.gather(1, upload(offsets[:, None], device) + torch.arange(count, device=device))


def _lengths(tables: PageTables, layer: int, req_index: int) -> np.ndarray:
    return tables.lengths[layer, req_index, : tables.heads[layer, req_index]]


def _expanded_pages(tables: PageTables, layer: int, req_index: int) -> list[torch.Tensor]:
    """All the request's pages, head after head."""
    one = slice(layer, layer + 1)
    stop = pages_for(tables.lengths[one, [req_index]])
    return _expand(tables, layer, tables.places(one, [req_index], np.zeros_like(stop), stop))


def _expand(tables: PageTables, layer: int, places: Places) -> list[torch.Tensor]:
    """Dequantised copies of these pages."""
    pages = tables.pages[places]
    is_quantised = places[3] < tables.num_quantised[places[:3]]
    main = _pages_at(tables.main_pools[layer], pages[~is_quantised])
    if not is_quantised.any():
        return main
    assert tables.page_format
    dequantised = tables.page_format.dequantise(
        _pages_at(tables.quantised_pools[layer], pages[is_quantised]), tables.dtype
    )
    order = upload(is_quantised.argsort(kind="stable").argsort(), main[0].device)
    return [torch.cat(parts)[order] for parts in zip(main, dequantised, strict=True)]


def _pages_at(pool: PagePool, pages: np.ndarray) -> list[torch.Tensor]:
    index = upload(pages, pool.buffers[0].device)
    return [buffer.index_select(0, index) for buffer in pool.buffers]


@torch.inference_mode()
def _write_pages(pool: PagePool, pages: np.ndarray, parts: Sequence[torch.Tensor]) -> None:
    index = upload(pages.astype(np.int64), pool.buffers[0].device)
    for buffer, part in zip(pool.buffers, parts, strict=True):
        buffer.index_copy_(0, index, part)


def _entries_at(buffers: Sequence[torch.Tensor], slots: torch.Tensor) -> list[torch.Tensor]:
    index = slots.flatten()
    return [buffer.flatten(0, 1).index_select(0, index).unflatten(0, slots.shape) for buffer in buffers]


@torch.inference_mode()
def _write_at(tables: PageTables, layer: int, slots: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
    for buffer, part in zip(tables.main_pools[layer].buffers, parts, strict=True):
        tables.copier.scatter([buffer.flatten(0, 1)], slots, [len(slots)], part.to(buffer))
