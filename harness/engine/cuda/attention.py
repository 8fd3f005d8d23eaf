"""Attention on a GPU. What a feed is decides its kernel, never which method sent it.

Short feeds (decoding, drafts, short prompts) go to the Triton kernel together, with their keys split. A long feed goes
to flash if flash can serve it, and otherwise to the Triton kernel in larger tiles.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from harness.engine.attention import AttendLayer, Attention, AttentionRule
from harness.engine.cuda import attention_kernels as kernels
from harness.engine.cuda import flash, moves
from harness.engine.cuda.launch import launch, padded
from harness.engine.cuda.pass_table import MOST_SPLITS, PassTable, Tiling
from harness.engine.cuda.self_check import check_attention
from harness.engine.kv.block import KVShape
from harness.engine.kv.layout import PassLayout
from harness.engine.kv.packing import Packing, value_group
from harness.engine.kv.tables import PageTables
from harness.engine.passes import AttentionLayer

_NO_WINDOW = 1 << 30
_PROGRAMS_PER_PROCESSOR = 4
_STORED_TILE = 16  # tokens
_SHORT_QUERY_BLOCK = 32  # enough for a row's drafts to share one reading of its keys
# These keep a program within the 99 KB of shared memory that the smaller Ampere and Ada GPUs have.
_LONG_QUERY_BYTES = 32 << 10
_STEP_BYTES = 16 << 10


class PagedAttention(Attention):
    move_forward = staticmethod(moves.move_forward)

    def __init__(
        self,
        shapes: Sequence[KVShape],
        dtype: torch.dtype,
        layers: Sequence[AttentionLayer],
        processors: int,
        has_flash: bool,
    ) -> None:
        self.name = "triton+flash" if has_flash else "triton"
        self._shapes, self._dtype, self._layers, self._has_flash = shapes, dtype, layers, has_flash
        self._checked_bits: set[int] = set()
        group = max(layer.query_heads // shapes[layer.store_layer].heads for layer in layers)
        long_block = min(_LONG_QUERY_BYTES // max(map(self._line_bytes, shapes)), 128)
        self.tiling = Tiling(
            short_tile=max(min(_SHORT_QUERY_BLOCK, long_block) // group, 1),
            long_tile=max(long_block // group, 1),
            filling_pieces=max(processors * _PROGRAMS_PER_PROCESSOR // min(shape.heads for shape in shapes), 1),
        )
        self._per_head = {
            layer.rule: [_per_head(part, shapes[layer.store_layer]) for part in (layer.rule.slopes, layer.rule.sinks)]
            for layer in layers
        }

    def prepare(self, packing: Packing | None) -> None:
        if packing is not None and packing.bits not in self._checked_bits:
            check_attention(self, self._shapes, self._dtype, self._layers, Packing(packing.bits, exact=0))
            self._checked_bits.add(packing.bits)

    def bind(self, tables: PageTables, layout: PassLayout) -> AttendLayer:
        table = PassTable(tables, layout, self.tiling)
        arrays = {device: table.on_host(device).to(device, non_blocking=True) for device in table.page_tables}
        return partial(self._attend, table, arrays)

    def bind_array(self, array: torch.Tensor, bits: int) -> AttendLayer:
        """Attention for whichever pass of short feeds `array` describes when the kernels run, padded to any size."""

        def attend(layer: int, rule: AttentionRule, *parts: torch.Tensor | None) -> torch.Tensor:
            queries, *new = self._by_token(layer, *parts)
            output = self._store(array, layer, queries, new)
            tokens = len(queries)
            self._attend_short(array, bits, layer, rule, queries, output, tokens + self.tiling.filling_pieces, tokens)
            return output[None]

        return attend

    def _attend(
        self,
        table: PassTable,
        arrays: Mapping[torch.device, torch.Tensor],
        layer: int,
        rule: AttentionRule,
        *parts: torch.Tensor | None,
    ) -> torch.Tensor:
        queries, *new = self._by_token(layer, *parts)
        if len(queries) != len(table.layout.positions):
            raise RuntimeError(f"attention was given {len(queries)} tokens in a pass of {len(table.layout.positions)}")
        array, bits = arrays[queries.device], table.tables.packing.bits if table.tables.packing else 0
        output = self._store(array, layer, queries, new)
        if table.short_span:
            self._attend_short(array, bits, layer, rule, queries, output, table.part_sizes[0], table.short_span)
        for part, feed in enumerate(table.long_feeds, start=1):
            if self._has_flash and flash.serves(table, layer, rule, feed):
                mixed = flash.attend(table, layer, rule.scale, feed, queries, new)
                if feed.tokens == len(queries):
                    return mixed[None]
                output[feed.first_token : feed.first_token + feed.tokens] = mixed
            else:
                unsplit = output.new_empty(1, dtype=torch.float32)
                self._attend_part(
                    array, bits, layer, rule, (queries, output, unsplit, unsplit), part, table.part_sizes[part]
                )
        return output[None]

    def _by_token(self, layer: int, *parts: torch.Tensor | None) -> list[torch.Tensor]:
        """[packed tokens, heads, size]. Models mostly compute them in that order, so that this copies nothing."""
        given = [part[0].transpose(0, 1).to(self._dtype).contiguous() for part in parts if part is not None]
        shape, (tokens, query_heads, _) = self._shapes[layer], given[0].shape
        wanted = (query_heads, shape.key_size), (shape.heads, shape.key_size), (shape.heads, shape.value_size)
        for part, sizes in zip(given, wanted, strict=False):
            if part.shape != (tokens, *sizes):
                raise RuntimeError(f"attention was given the shape {tuple(part.shape)} in place of {(tokens, *sizes)}")
        return given

    def _store(self, array: torch.Tensor, layer: int, queries: torch.Tensor, new: list[torch.Tensor]) -> torch.Tensor:
        """Stores the new keys and values, and returns room for the layer's output."""
        shape = self._shapes[layer]
        if new:
            grid = -(-len(queries) // _STORED_TILE), shape.heads
            launch(
                kernels.store_entries,
                grid,
                array,
                *new,
                layer,
                KV_HEADS=shape.heads,
                TILE=_STORED_TILE,
                **_sizes(shape),
            )
        return queries.new_empty(*queries.shape[:2], shape.value_size)

    def _attend_short(
        self,
        array: torch.Tensor,
        bits: int,
        layer: int,
        rule: AttentionRule,
        queries: torch.Tensor,
        output: torch.Tensor,
        pieces: int,
        tokens: int,
    ) -> None:
        _, heads, size = output.shape
        partials = output.new_empty(self.tiling.most_partials, heads, size, dtype=torch.float32)
        log_totals = partials.new_empty(partials.shape[:2])
        self._attend_part(array, bits, layer, rule, (queries, output, partials, log_totals), 0, pieces)
        sizes = dict(QUERY_HEADS=heads, VALUE_SIZE=size, VALUE_BLOCK=padded(size), MOST_SPLITS=MOST_SPLITS)
        launch(kernels.join_splits, (tokens, heads), array, output, partials, log_totals, **sizes)

    def _attend_part(
        self,
        array: torch.Tensor,
        bits: int,
        layer: int,
        rule: AttentionRule,
        tensors: Sequence[torch.Tensor],
        part: int,
        pieces: int,
    ) -> None:
        shape, heads = self._shapes[layer], tensors[0].shape[1]
        tile = self.tiling.long_tile if part else self.tiling.short_tile
        query_block = padded(tile * heads // shape.heads)
        launch(
            kernels.attend_pages,
            (pieces * shape.heads,),
            array,
            *tensors,
            *self._per_head[rule],
            layer,
            part,
            rule.window or _NO_WINDOW,
            float(rule.scale),
            SOFTCAP=float(rule.softcap or 0),
            QUERY_HEADS=heads,
            BITS=bits,
            VALUE_GROUP=value_group(shape.value_size),
            TILE=tile,
            QUERY_BLOCK=query_block,
            STEP=min(max(_STEP_BYTES // self._line_bytes(shape), 16), 64),
            **_sizes(shape),
            num_warps=8 if query_block > 64 else 4,
            num_stages=3,
        )

    def _line_bytes(self, shape: KVShape) -> int:
        return padded(max(shape.key_size, shape.value_size)) * self._dtype.itemsize


def _sizes(shape: KVShape) -> dict[str, Any]:
    keys, values = shape.key_size, shape.value_size
    return dict(KEY_SIZE=keys, KEY_BLOCK=padded(keys), VALUE_SIZE=values, VALUE_BLOCK=padded(values))


def _per_head(numbers: torch.Tensor | None, shape: KVShape) -> torch.Tensor | None:
    return None if numbers is None else numbers.to(shape.device, torch.float32).flatten().clone()
