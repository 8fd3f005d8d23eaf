"""The paged KV cache of a batch. An entry's slot is its storage order, and its position is its place in the text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from harness.core.errors import require
from harness.core.paging import PAGE
from harness.engine.kv import contents
from harness.engine.kv.block import Entries, KVBlock, KVShape, block_shape, split_layers, stack_layers
from harness.engine.kv.copier import Copier
from harness.engine.kv.layout import Feed, FeedLayout, PassLayout, depths, subtree_spans
from harness.engine.kv.page_format import PageFormat
from harness.engine.kv.pages import pages_for
from harness.engine.kv.recurrent import RecurrentState, StateStore
from harness.engine.kv.selection import PageSelection
from harness.engine.kv.tables import ALL_LAYERS, PageTables
from harness.engine.kv.token_formats import TokenFormat

KVFormat = PageFormat | TokenFormat | None


class KVStore:
    """Each row has its own length in each layer and head. Layers that share another's KV are not counted.

    `planned` is each row's expected length. Memory is allocated once for the rows that are open, and again if one
    outgrows its plan. `state_bytes` is the size of one row's recurrent state, if the model has any.
    """

    def __init__(
        self,
        shapes: Sequence[KVShape],
        planned: Sequence[int],
        dtype: torch.dtype,
        format: KVFormat = None,
        text_lengths: Sequence[int] | None = None,
        compact_path: Callable[[PageTables, int, int, Sequence[int]], None] = contents.compact_path,
        state_bytes: int = 0,
        copier: Copier | None = None,
    ) -> None:
        self._compact_path = compact_path  # a device may have a quicker one
        if isinstance(format, TokenFormat):
            shapes = [
                replace(shape, codecs=format.codecs(layer, shape.head_dim, shape.v_head_dim))
                for layer, shape in enumerate(shapes)
            ]
        self.format = format
        self.tables = PageTables(shapes, dtype, format if isinstance(format, PageFormat) else None, copier)
        self.states = StateStore(state_bytes) if state_bytes else None
        self.selection: PageSelection | None = None  # set for a batch whose attention reads chosen pages
        self.dtype = dtype
        self._planned = planned
        self.text_lengths = planned if text_lengths is None else text_lengths  # for RoPE scaling
        self.positions: list[list[int]] = [[] for _ in planned]  # of each row's tokens, dropped ones too, as stored
        self._req_indices: dict[int, int] = {}
        self._out_of_order: set[int] = set()
        self._windows = np.array([[shape.window or np.iinfo(np.int32).max] for shape in shapes])

    # What a row holds

    def length(self, row: int, layer: int = 0) -> int:
        """The entries of the row's longest head."""
        return int(self.tables.lengths[layer, self._req_indices[row]].max()) if row in self._req_indices else 0

    def mean_length(self, row: int) -> float:
        """The entries of one of the row's heads, on average over all heads and layers."""
        if (req_index := self._req_indices.get(row)) is None:
            return 0
        return float(self.tables.lengths[:, req_index].sum() / self.tables.heads[:, req_index].sum())

    def lengths(self, row: int, layer: int) -> list[int]:
        """The entries of each of the row's heads."""
        req_index = self.req_index(row)
        return self.tables.lengths[layer, req_index, : self.tables.heads[layer, req_index]].tolist()

    def next_position(self, row: int) -> int:
        return self.positions[row][-1] + 1 if self.positions[row] else 0

    def nbytes(self, row: int, without_last: int = 0) -> int:
        """The bytes of the row's keys and values, or of their codes and ranges where they are quantised."""
        tables = self.tables
        req_index = self.req_index(row)
        lengths = np.maximum(tables.lengths[:, req_index] - without_last, 0)
        quantised = np.minimum(tables.num_quantised[:, req_index] * PAGE, lengths).sum(axis=1)
        total = [pool.entry_bytes for pool in tables.main_pools] @ (lengths.sum(axis=1) - quantised)
        if tables.quantised_pools:
            total += [pool.entry_bytes for pool in tables.quantised_pools] @ quantised
        return round(total) + (self.selection.nbytes(len(self.positions[row])) if self.selection else 0)

    def state_bytes(self, row: int) -> int:
        """The bytes of the row's recurrent and convolution state."""
        return self.states.nbytes(row) if self.states else 0

    def state(self, row: int) -> RecurrentState | None:
        """The row's recurrent state after its last token. None unless the model is a hybrid."""
        return self.states.get(row, len(self.positions[row])) if self.states else None

    def quantised_entries(self, row: int) -> tuple[int, int]:
        """Over all layers and heads: how many of the row's entries are quantised, and how many it has."""
        req_index = self.req_index(row)
        return int(self.tables.num_quantised[:, req_index].sum()) * PAGE, int(self.tables.lengths[:, req_index].sum())

    def page_bytes(self, row: int) -> int:
        """The bytes of the row's pages, with their unused slots, their positions and their places in the tables."""
        return int(self.tables.page_bytes([self.req_index(row)])[0])

    def peak_bytes(self, row: int) -> int:
        """The most that `page_bytes` has been."""
        req_index = self.req_index(row)
        return int(self.tables.peak_bytes[req_index])

    @property
    def used_bytes(self) -> int:
        """The bytes of all the pages in use, and of the rows' recurrent states. A shared page counts once."""
        pages = sum(pool.used * pool.page_bytes for pool in self.tables.main_pools + self.tables.quantised_pools)
        return pages + (self.states.used_bytes if self.states else 0)

    def bytes_to_add(self, row: int, count: int, quantises: bool = False) -> int:
        """The most bytes that `count` more tokens take. With `quantises`, pages are quantised as they fall due."""
        tables = self.tables
        req_index = self._req_indices.get(row)
        heads = np.array([shape.heads for shape in tables.shapes]) if req_index is None else tables.heads[:, req_index]
        in_use = np.arange(tables.lengths.shape[2]) < heads[:, None]
        lengths = np.zeros(in_use.shape, np.int64)
        if req_index is not None:
            lengths += tables.lengths[:, req_index]
        pages = in_use * (pages_for(lengths + count) - pages_for(lengths))
        main_pages = pages
        if quantises and tables.page_format:
            main_pages = np.minimum(pages, tables.page_format.residual // PAGE + 2)
        total = [pool.page_bytes for pool in tables.main_pools] @ main_pages.sum(axis=1)
        if tables.quantised_pools:
            total += [pool.page_bytes for pool in tables.quantised_pools] @ (pages - main_pages).sum(axis=1)
        return int(total) + (self.states.row_bytes if self.states and not self.states.nbytes(row) else 0)

    def read(self, row: int, layer: int) -> Entries:
        """A copy of what the row holds in one layer."""
        return self.tables.shapes[layer].decode(contents.read(self.tables, layer, self.req_index(row)))

    def page_keys(self, row: int, layer: int, first: int, stop: int) -> torch.Tensor:
        """[heads, pages, PAGE, head_dim]: a copy of the keys in these full pages of each head."""
        shape = self.tables.shapes[layer]
        pages = torch.from_numpy(self.tables.pages[layer, self.req_index(row), : shape.heads, first:stop].ravel())
        keys = self.tables.main_pools[layer].buffers[0].index_select(0, pages.to(shape.device, non_blocking=True))
        return (shape.codecs[0].decode(keys) if shape.codecs else keys).unflatten(0, (shape.heads, -1))

    def export(self, row: int, start: int = 0, stop: int | None = None) -> KVBlock:
        """A copy of the entries in these slots, in every layer, with the recurrent state at `stop` if it was kept."""
        if not self.is_whole(row):
            raise ValueError("a row from which entries were dropped cannot be exported")
        shapes = self.tables.shapes
        req_index = self.req_index(row)
        start, stop, _ = slice(start, stop).indices(len(self.positions[row]))
        layers = [
            shape.decode(contents.read(self.tables, layer, req_index, start, max(start, stop)))
            for layer, shape in enumerate(shapes)
        ]
        state = self.states.get(row, stop) if self.states and self.states.has(row, stop) else None
        keys = [layer.keys for layer in layers]
        values = [layer.values for layer in layers]
        positions = torch.tensor(self.positions[row][start:stop], dtype=torch.long)
        return KVBlock(stack_layers(keys, shapes), stack_layers(values, shapes), positions, state)

    def is_whole(self, row: int) -> bool:
        """Whether every head still holds every token of the row."""
        count = len(self.positions[row])
        shapes = self.tables.shapes
        return all(self.lengths(row, layer) == [count] * shape.heads for layer, shape in enumerate(shapes))

    def can_share(self, row: int, count: int) -> bool:
        """Whether the row holds its first `count` tokens as they were computed, neither evicted nor quantised."""
        holds_them = 0 < count <= len(self.positions[row]) and self.is_whole(row)
        has_state = self.states is None or self.states.has(row, count)
        return holds_them and has_state and not self.tables.num_quantised[:, self.req_index(row)].any()

    # Changing it

    def adopt(self, row: int, block: KVBlock) -> None:
        """Appends a copy of entries that were computed elsewhere."""
        if not len(block):
            return
        shapes = self.tables.shapes
        req_index = self.req_index(row)
        num_layers, heads, *sizes = block_shape(shapes)
        for name, part, size in zip(("keys", "values"), (block.keys, block.values), sizes, strict=True):
            given = tuple(part.shape)
            wanted = (num_layers, heads, len(block), size)
            require(given == wanted, f"a KVBlock's {name} must have the shape {wanted}, not {given}")
        keys = split_layers(block.keys, shapes, [shape.head_dim for shape in shapes])
        values = split_layers(block.values, shapes, [shape.v_head_dim for shape in shapes])
        self._add_positions(row, block.positions.tolist())
        self.tables.extend(ALL_LAYERS, [req_index], np.array([len(block)]))
        devices = {shape.device for shape in shapes}
        positions = {device: block.positions.int().to(device, non_blocking=True) for device in devices}
        for layer, shape in enumerate(shapes):
            own_keys, own_values = (_on_device(part[layer], shape.device) for part in (keys, values))
            entries = Entries(own_keys, own_values, positions[shape.device].expand(shape.heads, -1))
            contents.write_last(self.tables, layer, req_index, shape.encode(entries))
        for device in devices - {block.keys.device} if block.keys.is_pinned() else ():
            torch.accelerator.current_stream(device).synchronize()  # so that the caller may reuse that memory
        if block.state is not None:
            self.set_state(row, block.state)

    def set_state(self, row: int, state: RecurrentState) -> None:
        """Gives a row of a hybrid model the state that follows its tokens."""
        require(self.states is not None, "this model has no recurrent state")
        length = len(self.positions[row])
        require(state.length == length, f"a recurrent state after {state.length} tokens cannot follow {length} tokens")
        assert self.states is not None
        device = self.tables.shapes[0].device
        is_here = all(tensor.device == device for layer in state.layers.values() for tensor in layer)
        self.states.set(row, state if is_here else state.to(device))

    def share(self, row: int, source: int, count: int) -> None:
        """Gives an empty row the first `count` entries of another. Full pages are shared, not copied."""
        require(not self.positions[row], "only an empty row can share another's entries")
        require(self.is_whole(source) and count <= len(self.positions[source]), "a row can share only what it holds")
        req_index = self.req_index(row)
        whole = count // PAGE * PAGE
        self.tables.share(req_index, self.req_index(source), whole // PAGE)
        self._add_positions(row, self.positions[source][:whole])
        if count > whole:
            self.adopt(row, self.export(source, whole, count))
        if self.states:
            self.states.set(row, self.states.get(source, count))

    def write(self, row: int, layer: int, entries: Entries, kept: torch.Tensor | None = None) -> None:
        """Replaces what the row holds in one layer by these entries, or by those of them that `kept` marks.

        `kept` is a boolean [heads, entries]. With a row for each query head, each of them gets its own copy.
        """
        shape = self.tables.shapes[layer]
        heads, count = entries.positions.shape
        wanted = (heads, count, shape.head_dim), (heads, count, shape.v_head_dim)
        require((entries.keys.shape, entries.values.shape) == wanted, f"keys and values must have the shapes {wanted}")
        require(heads > 0 and heads % shape.heads == 0, f"entries need {shape.heads} heads, or a multiple of that")
        held = entries.held
        if kept is not None:
            fits = kept.dtype == torch.bool and kept.shape[1:] == (count,) and len(kept) > 0 == len(kept) % heads
            require(fits, f"a mask of kept entries must be boolean, with the shape ({heads}, {count})")
            held = kept.to(held.device) & held.repeat_interleave(len(kept) // heads, dim=0)
        contents.replace(self.tables, layer, self.req_index(row), shape.encode(entries), held)

    def restore(self, row: int, layers: Sequence[Entries], length: int) -> None:
        """Replaces all that the row holds by these entries of a text of `length` tokens, oldest first in each layer."""
        self.positions[row] = list(range(length))
        self._out_of_order.discard(row)
        for layer, entries in enumerate(layers):
            self.write(row, layer, entries)

    def evict(self, row: int, layer: int, kept: torch.Tensor) -> None:
        """Frees all the entries of one layer that `kept` does not mark. It is laid out as `read` gives the entries."""
        self.write(row, layer, self.read(row, layer), kept)

    def rollback(self, row: int, count: int) -> None:
        """Forgets the row's last `count` entries. See `StateStore` for how far a hybrid model can go back."""
        length = len(self.positions[row]) - max(count, 0)
        if self.states and (count > 0 or self.states.has(row, length)):
            self.states.set(row, self.states.get(row, length))
        if count <= 0:
            return
        tables = self.tables
        req_index = self.req_index(row)
        self._require_last(req_index, count)
        del self.positions[row][-count:]
        tables.extend(ALL_LAYERS, [req_index], np.array([-count]))
        ends_in_quantised_page = (tables.num_quantised[:, req_index] * PAGE > tables.lengths[:, req_index]).any()
        if ends_in_quantised_page or any(pool.has_shared_pages for pool in tables.main_pools):
            for layer in range(len(tables.shapes)):
                contents.copy_on_write(tables, layer, req_index)

    def keep_path(self, row: int, count: int, path: Sequence[int]) -> None:
        """Of the last `count` entries, which the last passes added, keeps those at these ascending indices."""
        if any(place != node for place, node in enumerate(path)):
            req_index = self.req_index(row)
            nodes = self.positions[row][-count:]
            self._require_last(req_index, count)
            self._compact_path(self.tables, req_index, count, path)
            self.positions[row][-count : len(path) - count or None] = [nodes[node] for node in path]
        self.rollback(row, count - len(path))

    def release(self, row: int) -> None:
        """Frees all that the row holds."""
        if row in self._req_indices:
            self.tables.remove_request(self._req_indices.pop(row))
        if self.states:
            self.states.release(row)
        self.positions[row] = []
        self._out_of_order.discard(row)

    # For the engine

    def expect(self, row: int, count: int) -> None:
        """Gives the row a `req_index` and declares how many entries it will gain, so that the pools grow only once."""
        req_index = self.req_index(row)
        self.tables.expected_growth[:, req_index] = count

    def positions_of(self, feed: Feed) -> Sequence[int]:
        if feed.positions is not None:
            return feed.positions
        if feed.parents is None:
            start = self.next_position(feed.row)
            return range(start, start + len(feed.tokens))
        earlier = len(feed.parents) - len(feed.tokens)
        start = self.positions[feed.row][-earlier] if earlier else self.next_position(feed.row)
        return [start + depth for depth in depths(feed.parents)[earlier:]]

    def describe(self, feeds: Sequence[Feed]) -> PassLayout:
        """Appends the feeds' positions to their rows. Call `allocate_slots` before a layer stores their KV."""
        require(len({feed.row for feed in feeds}) == len(feeds), "a pass takes one feed for each row")
        feed_layouts: list[FeedLayout] = []
        positions: list[int] = []
        nodes: list[tuple[int, int]] = []
        for feed in feeds:
            placed = self.positions_of(feed)
            spans = subtree_spans(feed.parents or ())
            require(0 < len(placed) == len(feed.tokens), "a feed needs at least one token, and a position for each")
            if self.states:
                self._start_state(self.states, feed)
            if feed.positions is None:
                self.positions[feed.row] += placed
            else:
                self._add_positions(feed.row, placed)
            in_order = feed.row not in self._out_of_order
            tokens = len(positions), len(placed)
            feed_layouts.append(
                FeedLayout(self.req_index(feed.row), *tokens, len(nodes), len(spans), in_order, feed.by_position)
            )
            positions += placed
            nodes += spans
        return PassLayout(feed_layouts, np.array(positions, np.int32), np.array(nodes, np.int32).reshape(-1, 2))

    def allocate_slots(self, layout: PassLayout, layers: slice = ALL_LAYERS) -> None:
        self._extend(layout, layers, 1)

    def free_slots(self, layout: PassLayout, layers: slice) -> None:
        """Undoes `allocate_slots`, in layers that the pass skipped."""
        self._extend(layout, layers, -1)

    def _extend(self, layout: PassLayout, layers: slice, sign: int) -> None:
        counts = np.array([sign * feed.tokens for feed in layout.feeds])
        self.tables.extend(layers, [feed.req_index for feed in layout.feeds], counts)

    def slide(self, row: int) -> None:
        """Frees the pages that have left their layer's sliding window for good. The row can no longer roll back."""
        if row not in self._out_of_order:
            req_index = self.req_index(row)
            passed = np.maximum(self.tables.lengths[:, req_index] - (self._windows - 1), 0) // PAGE
            if passed.any():
                self.tables.drop_leading(req_index, passed)

    def trim(self, layers: slice = ALL_LAYERS) -> None:
        """Releases the pool memory that eviction or quantisation left unused."""
        for layer in range(len(self.tables.shapes))[layers]:
            self.tables.trim(layer)

    def quantise_pages(self, *rows: int, layers: slice = ALL_LAYERS) -> None:
        """In a quantised store, quantises the full pages that have left the residual window."""
        tables = self.tables
        if tables.page_format is None or not rows:
            return
        req_indices = [self.req_index(row) for row in rows]
        due = (tables.lengths[:, req_indices] - tables.page_format.residual) // PAGE
        max_pages = (due - tables.num_quantised[:, req_indices]).max(axis=(1, 2))
        if max_pages[layers].max() <= 0:
            return
        # In decoding, one page a head is quantised in all layers at once. A prompt goes by layer, to save memory.
        is_small = max_pages[layers].max() == 1
        chosen = range(len(due))[layers]
        for _, alike in groupby(
            chosen, lambda layer: replace(tables.shapes[layer], window=None) if is_small else layer
        ):
            run = list(alike)
            span = slice(run[0], run[-1] + 1)
            if max_pages[span].max() > 0:
                contents.quantise_pages(tables, span, req_indices, due[span], self._pages_to_come(span.start))

    def _pages_to_come(self, layer: int) -> int:
        """The pages that the started rows' outputs will fill. Reserving them spares decoding a copy of the pool."""
        tokens = {
            req_index: self.text_lengths[row] - len(self.positions[row])
            for row, req_index in self._req_indices.items()
            if self.positions[row]
        }
        return sum(
            int(self.tables.heads[layer, req_index]) * -(-max(count, 0) // PAGE) for req_index, count in tokens.items()
        )

    def tokens_until_quantising(self, row: int) -> int:
        """In a quantised store, the number of tokens until the row's next page is quantised."""
        assert self.tables.page_format
        req_index = self.req_index(row)
        lengths = self.tables.lengths[:, req_index]
        due_at = (self.tables.num_quantised[:, req_index] + 1) * PAGE + self.tables.page_format.residual
        return int((due_at - lengths).min())

    def _start_state(self, states: StateStore, feed: Feed) -> None:
        is_chain = feed.parents is None or list(feed.parents) == list(range(-1, len(feed.parents) - 1))
        require(is_chain, "a model with recurrent layers can verify a chain of drafts, but not a tree")
        state = states.get(feed.row, len(self.positions[feed.row]))
        if not feed.decodes:
            states.set(feed.row, state)

    def req_index(self, row: int) -> int:
        """The row's index in the block tables, which it gets when it is first asked for."""
        if row not in self._req_indices:
            planned = self._planned[row]
            self._req_indices[row] = req_index = self.tables.add_request()
            self.tables.expected_growth[:, req_index] = planned
        return self._req_indices[row]

    def _add_positions(self, row: int, positions: Sequence[int]) -> None:
        require(min(positions, default=0) >= 0, "a position cannot be negative")
        if (np.diff([*self.positions[row][-1:], *positions]) <= 0).any():
            self._out_of_order.add(row)
        self.positions[row] += positions

    def _require_last(self, req_index: int, count: int) -> None:
        in_use = np.arange(self.tables.lengths.shape[2]) < self.tables.heads[:, req_index, None]
        shortest = int(self.tables.lengths[:, req_index][in_use].min())
        require(
            count <= shortest, f"cannot roll back the last {count} entries of a row whose shortest head has {shortest}"
        )


def _on_device(heads: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Uploads [heads, tokens, size] without waiting. torch would first copy a strided tensor on the host."""
    if heads.device == device or heads.device.type != "cpu":
        return heads.to(device)
    if heads.is_contiguous():
        return heads.to(device, non_blocking=True)
    return torch.stack([head.to(device, non_blocking=True) for head in heads])
