"""Checks an attention back end against the reference on random input, which also compiles its kernels untimed."""

from collections.abc import Iterator, Sequence

import torch

from harness.core.paging import PAGE
from harness.engine.attention import Attention
from harness.engine.kv.block import KVShape
from harness.engine.kv.copier import Copier, upload
from harness.engine.kv.layout import Feed
from harness.engine.kv.store import KVFormat, KVStore
from harness.engine.passes import AttentionLayer

_LONG = [0] * 150
# Together they cover: a prompt, one after a cached prefix, one that flash cannot run, split decoding, and a tree.
_PASSES = (
    [Feed(0, _LONG), Feed(1, [0] * 5)],
    [Feed(0, _LONG), Feed(1, _LONG, by_position=True)],
    [Feed(0, [0]), Feed(1, [0] * 4, parents=[-1, 0, 0, 1])],
)
_MAX_ERROR = 0.02  # relative, in any token's output: rounding to bfloat16 makes about a fifth of this


def cause_of(error: Exception) -> str:
    """The error in one line. Triton's messages start with source code, and give the cause last."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if type(error).__module__.startswith("triton") else 0]


def differs(ours: torch.Tensor, expected: torch.Tensor, max_error: float) -> bool:
    """Whether any row's relative L2 error is above `max_error`."""
    ours = ours.flatten(1).float()
    expected = expected.flatten(1).float()
    return not ((ours - expected).norm(dim=1) <= max_error * expected.norm(dim=1)).all()


@torch.inference_mode()
def check_attention(
    attention: Attention,
    shapes: Sequence[KVShape],
    dtype: torch.dtype,
    layers: Sequence[AttentionLayer],
    kv_format: KVFormat = None,
) -> None:
    """Raises RuntimeError if it is wrong on any kind of layer."""
    kinds = {(_kind(layer), shapes[layer.store_layer]): layer for layer in reversed(layers) if layer.stores}
    for layer in kinds.values():
        runs = (_outputs(each, shapes, dtype, layer, kv_format) for each in (attention, Attention()))
        if any(differs(ours, expected, _MAX_ERROR) for ours, expected in zip(*runs, strict=True)):
            raise RuntimeError(f"its output in layer {layer.store_layer} differs from the reference's")


@torch.inference_mode()
def check_moves(attention: Attention, shapes: Sequence[KVShape], dtype: torch.dtype) -> None:
    """Raises RuntimeError if it moves entries wrongly, for a tree's accepted path or for eviction."""
    held = []
    for each in (attention, Attention()):
        store = KVStore(shapes, [0], dtype, compact_path=each.compact_path)
        store.allocate_slots(store.describe([Feed(0, [0] * (PAGE + 3))]))
        buffers = [buffer for pool in store.tables.main_pools for buffer in pool.buffers]
        for buffer in buffers:
            buffer.copy_(torch.arange(buffer.numel(), device=buffer.device).view_as(buffer) % 251)
        store.keep_path(0, 6, [0, 2, 3, 5])
        held.append(buffers)
    if not all(map(torch.equal, *held)):
        raise RuntimeError("its KV moves differ from the reference's")
    for device in {shape.device for shape in shapes}:
        for row_bytes in (24, 12, 6, 3):  # each size of word is a kernel of its own
            _check_copier(attention.copier, device, row_bytes)


def _check_copier(copier: Copier, device: torch.device, row_bytes: int) -> None:
    numbers = torch.arange(10 * row_bytes, device=device).to(torch.uint8).view(2, 5, row_bytes)
    buffers = [part.clone() for part in numbers]
    rows = copier.gather(buffers, upload([4, 0, 2], device), [1, 2])
    copier.scatter(buffers, upload([1, 3, 4], device), [2, 1], rows)
    numbers[0, 1] = numbers[0, 4]
    numbers[0, 3] = numbers[1, 0]
    numbers[1, 4] = numbers[1, 2]
    if not torch.equal(torch.stack(buffers), numbers):
        raise RuntimeError("its gather and scatter across layers are wrong")


def _kind(layer: AttentionLayer) -> tuple[object, ...]:
    rule = layer.rule
    return layer.query_heads, rule.window, rule.softcap, rule.slopes is None, rule.sinks is None


def _outputs(
    attention: Attention, shapes: Sequence[KVShape], dtype: torch.dtype, layer: AttentionLayer, kv_format: KVFormat
) -> Iterator[torch.Tensor]:
    shape = shapes[layer.store_layer]
    own = slice(layer.store_layer, layer.store_layer + 1)
    store = KVStore(shapes, [0, 0], dtype, kv_format)
    generator = torch.Generator().manual_seed(0)
    sizes = (layer.query_heads, shape.head_dim), (shape.heads, shape.head_dim), (shape.heads, shape.v_head_dim)
    for feeds in _PASSES:
        layout = store.describe(feeds)
        store.allocate_slots(layout, own)
        parts = (torch.randn(1, heads, len(layout.positions), size, generator=generator) for heads, size in sizes)
        queries, keys, values = (part.to(shape.device, dtype) for part in parts)
        yield attention.bind(store.tables, layout)(layer.store_layer, layer.rule, queries, keys, values)[0]
        store.quantise_pages(0, layers=own)
