"""A layer's attention over the KV store, for a pass of packed rows."""

import torch

from harness.engine.attention_kernel import attend_natively
from harness.engine.attention_math import Scoring, add_bias, attend_causally, attend_masked, causal_mask
from harness.engine.kv import LayerKV, position_entries
from harness.engine.passes import Pass
from harness.engine.seams import LayerView

_QUERY_BLOCK = 256  # bounds a mask's size
_MOST_TOKENS_TOGETHER = 32  # longer feeds attend row by row
_ROW_CALL_COST = 256  # on a CPU, one more call costs about as much as reading this many more entries


def attend(
    current: Pass, index: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    """Stores the new keys and values and attends. [1, heads, packed tokens, size] in and out."""
    layer = current.store.layers[index]
    entries = [keys, values]
    if current.store.keeps_positions:
        entries.append(position_entries(current.positions.to(keys.device), keys.shape[1]))
    if len(current.feeds) == 1:
        return _attend_row(current, index, 0, queries, entries, scoring)
    if current.selection is None and _better_together(current, layer):
        return _attend_together(current, layer, queries, entries, scoring)
    rows = [
        _attend_row(current, index, feed, queries[:, :, span], [entry[:, :, span] for entry in entries], scoring)
        for feed, span in enumerate(current.spans)
    ]
    return torch.cat([mixed.transpose(1, 2) for mixed in rows], dim=1).transpose(1, 2)


def _attend_row(
    current: Pass, index: int, feed: int, queries: torch.Tensor, entries: list[torch.Tensor], scoring: Scoring
) -> torch.Tensor:
    layer, row = current.store.layers[index], current.feeds[feed].row
    if current.selection is None:
        layer.append(row, entries)
        return _attend_held(current, feed, queries, layer.read(row), scoring)
    if layer.lengths[row]:
        replicas = layer.buffers[0].shape[1] // entries[0].shape[1]
        entries = [torch.cat([old[:, ::replicas], new], 2) for old, new in zip(layer.read(row), entries, strict=True)]
    entries = [entry.contiguous() for entry in entries]
    mixed = _attend_held(current, feed, queries, entries, scoring)
    layer.replace(row, _kept(current, index, feed, queries, entries, scoring), current.selection.room[row])
    return mixed


def _attend_held(
    current: Pass, feed: int, queries: torch.Tensor, held: list[torch.Tensor], scoring: Scoring
) -> torch.Tensor:
    """One row, whose new tokens are the last of `held`."""
    keys, values = held[:2]
    count, slots = queries.shape[2], keys.shape[2]
    biased = scoring.needs_bias(current.last_position)
    if count == 1 and not biased:
        return attend_masked(queries, keys, values, None, scoring)
    if not biased and scoring.is_plain:
        if (mixed := attend_natively(queries, keys, values, scoring.scale)) is not None:
            return mixed
        if count == slots:
            return attend_causally(queries, keys, values, scoring.scale)
    blocks = []
    for start in range(0, count, _QUERY_BLOCK):
        block = queries[:, :, start : start + _QUERY_BLOCK]
        seen = slots - count + start + block.shape[2]
        mask = _lower_right_mask(current, block, keys)[..., slots - seen :].contiguous()
        if biased:
            positions = current.positions[None, current.spans[feed]][:, start : start + _QUERY_BLOCK].to(keys.device)
            mask = add_bias(mask, scoring.bias(positions, held[2][:, :, :seen], queries.shape[1]), keys)
        blocks.append(attend_masked(block, keys[:, :, :seen], values[:, :, :seen], mask, scoring))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=2)


def _lower_right_mask(current: Pass, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    count, slots, group = queries.shape[2], keys.shape[2], queries.shape[1] // keys.shape[1]
    return current.shared(
        ("row mask", count, slots, group, keys.device),
        lambda: causal_mask(torch.tensor([slots - count], device=keys.device), count, slots, group, keys.dtype),
    )


def _kept(
    current: Pass, index: int, feed: int, queries: torch.Tensor, held: list[torch.Tensor], scoring: Scoring
) -> list[torch.Tensor]:
    assert current.selection
    keeper, row = current.selection.keeper, current.selection.rows[current.feeds[feed].row]
    bias = None
    if keeper.observed and scoring.needs_bias(current.last_position):
        observers = current.positions[None, current.spans[feed]][:, -keeper.observed :].to(queries.device)
        bias = scoring.bias(observers, held[2], queries.shape[1])[0]
    kept = keeper.keep(LayerView(row, index, queries[0], held[0][0], scoring.scale, bias))
    if kept is None:
        return held
    source_heads = torch.arange(len(kept), device=queries.device) // (len(kept) // held[0].shape[1])
    return [part[:, source_heads[:, None], kept] for part in held]


def _better_together(current: Pass, layer: LayerKV) -> bool:
    """One padded call reads every row up to the longest, which on a CPU can cost more than a call for each."""
    if max(len(feed.tokens) for feed in current.feeds) > _MOST_TOKENS_TOGETHER:
        return False
    lengths = [layer.lengths[feed.row] for feed in current.feeds]
    padding = max(lengths) * len(layer.lengths) - sum(lengths)
    return layer.device.type == "cuda" or padding <= _ROW_CALL_COST * len(lengths)


def _attend_together(
    current: Pass, layer: LayerKV, queries: torch.Tensor, entries: list[torch.Tensor], scoring: Scoring
) -> torch.Tensor:
    """All of the store's rows in one call. The queries are padded; the keys stay where they are."""
    device, heads, feeds = layer.device, queries.shape[1], current.feeds
    count = max(len(feed.tokens) for feed in feeds)
    lengths = tuple(layer.lengths)
    rows, offsets = current.shared(
        ("places", device),
        lambda: torch.tensor([(f.row, i) for f in feeds for i in range(len(f.tokens))], device=device).unbind(1),
    )
    held = current.shared(("held", lengths, device), lambda: torch.tensor(lengths, device=device))
    new_slots = current.shared(("slots", lengths, device), lambda: held[rows] + offsets)
    slots = max(lengths[feed.row] + len(feed.tokens) for feed in feeds)
    for entry, buffer in zip(layer.make_room(entries, slots), layer.buffers, strict=True):
        buffer[rows, :, new_slots] = entry[0].transpose(0, 1)
    for feed in feeds:
        layer.lengths[feed.row] += len(feed.tokens)

    keys, values, *positions = (buffer[:, :, :slots] for buffer in layer.buffers)
    padded = queries.new_zeros(len(lengths), heads, count, queries.shape[3])
    padded[rows, :, offsets] = queries[0].transpose(0, 1)
    group = heads // keys.shape[1]
    mask = None
    if count > 1 or any(lengths[feed.row] + 1 < slots for feed in feeds):
        mask = current.shared(
            ("mask", lengths, group, device), lambda: causal_mask(held, count, slots, group, keys.dtype)
        )
    if scoring.needs_bias(current.last_position):
        query_positions = held.new_zeros(len(lengths), count).index_put_((rows, offsets), current.positions.to(device))
        mask = add_bias(mask, scoring.bias(query_positions, positions[0], heads), keys)
    return attend_masked(padded, keys, values, mask, scoring)[rows, :, offsets].transpose(0, 1)[None]
