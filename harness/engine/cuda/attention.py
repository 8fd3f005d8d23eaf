"""Attention on a GPU. A feed's length and mask decide its kernel, whichever method sent it.

Short feeds (decoding, drafts, short prompts) go to the Triton kernel together, with their keys split. A long feed goes
to flash if flash can serve it, and otherwise to the Triton kernel in larger tiles.
"""

from collections.abc import Sequence
from typing import Any

import torch

from harness.engine.attention import AttendLayer, Attention, AttentionRule
from harness.engine.cuda import attention_kernels as kernels
from harness.engine.cuda import flash, moves
from harness.engine.cuda.launch import launch, padded
from harness.engine.cuda.pass_table import MAX_SPLITS, PassTable, Tiling
from harness.engine.kv.block import KVShape
from harness.engine.kv.layout import PassLayout
from harness.engine.kv.page_format import PageFormat, value_group
from harness.engine.kv.store import KVFormat
from harness.engine.kv.tables import PageTables
from harness.engine.kv.token_formats import Codec
from harness.engine.passes import AttentionLayer
from harness.engine.self_check import check_attention

_NO_WINDOW = 1 << 30
_PROGRAMS_PER_PROCESSOR = 4
_STORED_TILE = 16  # tokens
_SHORT_QUERY_BLOCK = 32  # enough for a row's drafts to share one read of its keys
# These keep a program within the 99 KB of shared memory that the smaller Ampere and Ada GPUs have.
_LONG_QUERY_BYTES = 32 << 10
_STEP_BYTES = 16 << 10
_LATENT_HEADS = 16  # query heads in one program; more would not fit their accumulators in registers


class PagedAttention(Attention):
    compact_path = staticmethod(moves.compact_path)
    copier = moves.TritonCopier()

    def __init__(
        self,
        shapes: Sequence[KVShape],
        dtype: torch.dtype,
        layers: Sequence[AttentionLayer],
        processors: int,
        has_flash: bool,
    ) -> None:
        self.name = "triton+flash" if has_flash else "triton"
        self._shapes = shapes
        self._dtype = dtype
        self._layers = layers
        self._has_flash = has_flash
        self._checked: set[KVFormat] = {None}
        group = max(_slice_heads(layer.query_heads, shapes[layer.store_layer]) for layer in layers)
        long_block = min(_LONG_QUERY_BYTES // max(_entry_bytes(shape, dtype) for shape in shapes), 128)
        self.tiling = Tiling(
            short_tile=max(min(_SHORT_QUERY_BLOCK, long_block) // group, 1),
            long_tile=max(long_block // group, 1),
            items_to_fill_gpu=max(processors * _PROGRAMS_PER_PROCESSOR // min(shape.heads for shape in shapes), 1),
        )
        self.per_head = {
            layer.rule: [_per_head(part, shapes[layer.store_layer]) for part in (layer.rule.slopes, layer.rule.sinks)]
            for layer in layers
        }

    def prepare(self, format: KVFormat) -> None:
        if isinstance(format, PageFormat):
            format = PageFormat(format.bits, residual=0)
        if format not in self._checked:
            check_attention(self, self._shapes, self._dtype, self._layers, format)
            self._checked.add(format)

    def bind(self, tables: PageTables, layout: PassLayout) -> AttendLayer:
        table = PassTable(tables, layout, self.tiling)
        arrays = {device: table.on_host(device).to(device, non_blocking=True) for device in table.page_tables}

        def attend(layer: int, rule: AttentionRule, queries: torch.Tensor, *others: Any) -> torch.Tensor:
            if queries.shape[2] != len(layout.positions):
                raise RuntimeError(f"attention got {queries.shape[2]} tokens in a pass of {len(layout.positions)}")
            call = _LayerCall(self, arrays[queries.device], tables, layer, rule, queries, *others)
            if table.short_span:
                call.attend_short(table.part_sizes[0], table.short_span)
            for part, feed in enumerate(table.long_feeds, start=1):
                if not (self._has_flash and flash.serves(table, layer, rule, feed)):
                    call.attend_long(part, table.part_sizes[part])
                    continue
                attended = flash.attend(table, layer, rule.scale, feed, call.queries, call.new)
                if feed.tokens == len(call.queries):
                    call.output = attended
                else:
                    call.output[feed.first_token : feed.first_token + feed.tokens] = attended
            return call.result()

        return attend

    def bind_array(self, array: torch.Tensor, tables: PageTables) -> AttendLayer:
        """Attention for whichever pass of short feeds `array` describes when the kernels run, padded to any size.

        Only the format of `tables` is read.
        """

        def attend(layer: int, rule: AttentionRule, queries: torch.Tensor, *others: Any) -> torch.Tensor:
            call = _LayerCall(self, array, tables, layer, rule, queries, *others)
            call.attend_short(queries.shape[2] + self.tiling.items_to_fill_gpu, queries.shape[2])
            return call.result()

        return attend


class _LayerCall:
    """One layer's kernel launches. The constructor stores the new KV. Tensors are [tokens, heads, head_dim]."""

    def __init__(
        self,
        attention: PagedAttention,
        array: torch.Tensor,
        tables: PageTables,
        layer: int,
        rule: AttentionRule,
        queries: torch.Tensor,
        keys: torch.Tensor | None,
        values: torch.Tensor | None,
        pages: torch.Tensor | None = None,
    ) -> None:
        self._attention = attention
        self._array = array
        self._layer = layer
        self._rule = rule
        self._pages = pages
        self._shape = shape = tables.shapes[layer]
        self._dtype = tables.dtype
        self._bits = tables.page_format.bits if tables.page_format else 0
        self._tokens = queries.shape[2]
        key_codec, value_codec = shape.codecs or (None, None)
        self._format = key_codec.number if key_codec else 0
        self._scales = [float(codec.scale) if codec else 1.0 for codec in (key_codec, value_codec)]
        self.queries = self._by_token(queries, queries.shape[1], shape.head_dim, key_codec).to(self._dtype)
        self.new: list[torch.Tensor] = []
        if keys is not None and values is not None:
            self.new = [
                self._by_token(keys, shape.heads, shape.head_dim, key_codec),
                self._by_token(values, shape.heads, shape.v_head_dim, value_codec),
            ]
            self._store()
        self.output = self.queries.new_empty(*self.queries.shape[:2], shape.output_size)

    def attend_short(self, num_items: int, tokens: int) -> None:
        _, heads, size = self.output.shape
        partials = self.output.new_empty(self._attention.tiling.max_partials, heads, size, dtype=torch.float32)
        log_totals = partials.new_empty(partials.shape[:2])
        self._attend(partials, log_totals, 0, num_items)
        sizes = dict(QUERY_HEADS=heads, V_HEAD_DIM=size, VALUE_BLOCK=padded(size), MAX_SPLITS=MAX_SPLITS)
        launch(kernels.join_splits, (tokens, heads), self._array, self.output, partials, log_totals, **sizes)

    def attend_long(self, part: int, num_items: int) -> None:
        unsplit = self.output.new_empty(1, dtype=torch.float32)
        self._attend(unsplit, unsplit, part, num_items)

    def result(self) -> torch.Tensor:
        codecs = self._shape.codecs
        return (codecs[1].rotate(self.output).to(self._dtype) if codecs and codecs[1].rotation else self.output)[None]

    def _by_token(self, part: torch.Tensor, heads: int, size: int, codec: Codec | None) -> torch.Tensor:
        """To contiguous [tokens, heads, head_dim]. Models mostly have that order already, so it seldom copies."""
        if part.shape != (1, heads, self._tokens, size):
            raise RuntimeError(f"attention got the shape {tuple(part.shape)}, not {(1, heads, self._tokens, size)}")
        by_token = part[0].transpose(0, 1).to(self._dtype).contiguous()
        return codec.rotate(by_token) if codec and codec.rotation else by_token

    def _store(self) -> None:
        shape = self._shape
        launch(
            kernels.store_entries,
            (-(-self._tokens // _STORED_TILE), shape.heads),
            self._array,
            self.new[0],
            self.new[0 if shape.latent_size else 1],
            self._layer,
            *self._scales,
            FORMAT=self._format,
            LATENT=bool(shape.latent_size),
            KV_HEADS=shape.heads,
            TILE=_STORED_TILE,
            **_sizes(shape),
        )

    def _attend(self, partials: torch.Tensor, log_totals: torch.Tensor, part: int, num_items: int) -> None:
        shape = self._shape
        rule = self._rule
        heads = self.queries.shape[1]
        tile = self._attention.tiling.long_tile if part else self._attention.tiling.short_tile
        slice_heads = _slice_heads(heads, shape)
        slices = -(-heads // (shape.heads * slice_heads))
        query_block = padded(tile * slice_heads)
        launch(
            kernels.attend_pages,
            (num_items * shape.heads * slices,),
            self._array,
            self.queries,
            self.output,
            partials,
            log_totals,
            *self._attention.per_head[rule],
            self._pages,
            0 if self._pages is None else self._pages.shape[2],
            self._layer,
            part,
            rule.window or _NO_WINDOW,
            float(rule.scale),
            *self._scales,
            FORMAT=self._format,
            ROPE_BLOCK=padded(shape.head_dim - shape.latent_size) if shape.latent_size else 0,
            SLICES=slices,
            SOFTCAP=float(rule.softcap or 0),
            QUERY_HEADS=heads,
            BITS=self._bits,
            VALUE_GROUP=value_group(shape.output_size),
            TILE=tile,
            QUERY_BLOCK=query_block,
            STEP=min(max(_STEP_BYTES // _entry_bytes(shape, self._dtype), 16), 64),
            **_sizes(shape),
            num_warps=8 if query_block > 64 or shape.latent_size else 4,
            num_stages=2 if shape.latent_size else 3,
        )


def _slice_heads(query_heads: int, shape: KVShape) -> int:
    """The query heads that one program serves."""
    group = query_heads // shape.heads
    return min(group, _LATENT_HEADS) if shape.latent_size else group


def _entry_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    return padded(shape.latent_size or max(shape.head_dim, shape.v_head_dim)) * dtype.itemsize


def _sizes(shape: KVShape) -> dict[str, Any]:
    keys = shape.head_dim
    values = shape.output_size
    return dict(HEAD_DIM=keys, KEY_BLOCK=padded(keys), V_HEAD_DIM=values, VALUE_BLOCK=padded(values))


def _per_head(numbers: torch.Tensor | None, shape: KVShape) -> torch.Tensor | None:
    return None if numbers is None else numbers.to(shape.device, torch.float32).flatten().clone()
