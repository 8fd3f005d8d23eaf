# mypy: disable-error-code="no-untyped-def"
"""Fused MoE: all of a layer's chosen experts in two grouped GEMMs, with no host sync.

torch's own grouped GEMM reads the groups' sizes on the host unless the type is bfloat16 on a recent GPU, and it
cannot find an expert through a table of slots.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl

from harness.engine.cuda.coded_product import expand_codes
from harness.engine.cuda.launch import launch, padded
from harness.engine.model.codes import Codes, nf4_levels
from harness.engine.model.experts import ExpertLayer
from harness.engine.self_check import differs

Weights = Mapping[str, Any]  # tensors or codes
# Multiplies each pair of a token and an expert by that expert's weights of this name. The states have a row for each
# token or for each pair. The result has one for each pair, and goes into the last argument if that is given.
Product = Callable[[torch.Tensor, str, torch.Tensor | None], torch.Tensor]

_SMALL_TILE_MAX_PAIRS = 32  # for each expert, on average: up to here the product is memory-bound
_MAX_ERROR = 0.03


@triton.jit
def grouped_product(
    states,
    weights,
    scales,
    levels,
    biases,
    products,
    order,
    edges,
    slots,
    slot_stride,
    out_stride,
    in_stride,
    bias_stride,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    IN_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    IN_BLOCK: tl.constexpr,
):
    """`order` lists the pairs by expert, and `edges` says where each one's start. A tile holds one expert's pairs.

    With `scales` the weights are codes, and their strides are not read.
    """
    experts = tl.arange(0, EXPERT_BLOCK)
    counts = tl.load(edges + experts + 1, experts < EXPERTS, 0) - tl.load(edges + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(counts, TILE) * (tl.load(slots + experts, experts < EXPERTS, -1) >= 0).to(tl.int32)
    # Neighbouring programs share a tile, so that its states and its expert's weights stay in the GPU's cache.
    OUT_BLOCKS: tl.constexpr = (OUT_SIZE + OUT_BLOCK - 1) // OUT_BLOCK
    tile = tl.program_id(0) // OUT_BLOCKS
    is_earlier = (tl.cumsum(tiles, 0) <= tile).to(tl.int32)
    expert = tl.sum(is_earlier, 0)
    if expert < EXPERTS:
        places = tl.load(edges + expert) + (tile - tl.sum(tiles * is_earlier, 0)) * TILE + tl.arange(0, TILE)
        is_pair = places < tl.load(edges + expert + 1)
        slot = tl.load(slots + expert)
        pairs = tl.load(order + places, is_pair, 0)
        outs = tl.program_id(0) % OUT_BLOCKS * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
        ins = tl.arange(0, IN_BLOCK)
        own_states = states + (pairs // PAIRS_PER_ROW)[:, None] * IN_SIZE + ins[None, :]
        own_weights = weights + slot * slot_stride + ins[:, None] * in_stride + outs[None, :] * out_stride
        total = tl.zeros([TILE, OUT_BLOCK], tl.float32)
        for start in range(0, IN_SIZE, IN_BLOCK):
            is_in = ins < IN_SIZE - start
            left = tl.load(own_states + start, is_pair[:, None] & is_in[None, :], 0)
            is_weight = is_in[:, None] & (outs < OUT_SIZE)[None, :]
            if scales is None:
                right = tl.load(own_weights + start * in_stride, is_weight, 0)
            else:
                rows = slot * OUT_SIZE + outs
                right = expand_codes(weights, scales, levels, rows, start + ins, is_weight, IN_SIZE).to(left.dtype)
            total = tl.dot(left, right, total, input_precision="ieee")
        if biases is not None:
            total += tl.load(biases + slot * bias_stride + outs, outs < OUT_SIZE, 0).to(tl.float32)[None, :]
        own_products = products + pairs[:, None] * OUT_SIZE + outs[None, :]
        tl.store(own_products, total.to(products.dtype.element_ty), is_pair[:, None] & (outs < OUT_SIZE)[None, :])


def run(
    layer: ExpertLayer,
    hidden: torch.Tensor,
    topk_ids: torch.Tensor,
    stacks: Weights,
    slots: torch.Tensor | None,
    outputs: torch.Tensor,
) -> None:
    """As `Device.run_experts`."""
    numbers = _numbers(layer.count + 1, hidden.device)
    slots = numbers if slots is None else slots.to(hidden.device, non_blocking=True)
    ordered, order = topk_ids.flatten().long().sort()
    edges = torch.searchsorted(ordered, numbers, out_int32=True)
    results = outputs.flatten(0, 1)
    _through(layer, partial(_grouped, layer, stacks, order, edges, slots), hidden.contiguous(), results)
    if getattr(layer.module, "has_post_expert_norm", False):
        normed = layer.module._apply_post_expert_norm(results, topk_ids.flatten())
        results.copy_(normed.where(slots[topk_ids].view(-1, 1) >= 0, results))


def check(layer: ExpertLayer, stacks: Weights, slot: int, top_k: int) -> None:
    """Raises RuntimeError unless both sizes of tile agree with torch on this slot's weights. This compiles them."""
    weights = {name: stack[slot].to(stack.dtype) for name, stack in stacks.items()}
    generator = torch.Generator().manual_seed(0)
    down = weights["down_proj"] if layer.module.is_transposed else weights["down_proj"].T

    def plain(states: torch.Tensor, name: str, _into: torch.Tensor | None) -> torch.Tensor:
        weight = weights[name] if layer.module.is_transposed else weights[name].T
        return states @ weight + weights.get(f"{name}_bias", 0)

    for tokens in (1, _SMALL_TILE_MAX_PAIRS * layer.count // top_k + 1):
        hidden = torch.randn(tokens, down.shape[1], generator=generator).to(down)
        order = torch.arange(tokens * top_k, device=down.device)
        # The last expert has all the pairs.
        edges = torch.tensor([0] * layer.count + [len(order)], dtype=torch.int32, device=down.device)
        slots = torch.full((layer.count,), slot, device=down.device)
        ours = _through(layer, partial(_grouped, layer, stacks, order, edges, slots), hidden, None)
        if differs(ours[None], _through(layer, plain, hidden, None).repeat_interleave(top_k, dim=0)[None], _MAX_ERROR):
            raise RuntimeError(f"the grouped product for {layer.name} differs from torch's")


def _through(layer: ExpertLayer, product: Product, hidden: torch.Tensor, into: torch.Tensor | None) -> torch.Tensor:
    module = layer.module
    if module.has_gate:
        states = module._apply_gate(product(hidden, "gate_up_proj", None))
    else:
        states = module.act_fn(product(hidden, "up_proj", None))
    return product(states.to(hidden.dtype).contiguous(), "down_proj", into)


def _grouped(
    layer: ExpertLayer,
    stacks: Weights,
    order: torch.Tensor,
    edges: torch.Tensor,
    slots: torch.Tensor,
    states: torch.Tensor,
    name: str,
    into: torch.Tensor | None,
) -> torch.Tensor:
    stack = stacks[name]
    biases = stacks.get(f"{name}_bias")
    pairs = len(order)
    out_size, in_size = stack.shape[:0:-1] if layer.module.is_transposed else stack.shape[1:]
    if isinstance(stack, Codes):
        weights = stack.codes
        scales = stack.scales
        levels = nf4_levels(stack.device)
    else:
        weights = stack.mT if layer.module.is_transposed else stack
        scales = None
        levels = None
    products = states.new_empty(pairs, out_size) if into is None else into
    # The blocks of three stages fit in the 99 KB of shared memory that the smaller Ampere and Ada GPUs have.
    tile, out_block, in_bytes, warps = (
        (16, 64, 256, 4) if pairs <= _SMALL_TILE_MAX_PAIRS * layer.count else (128, 128, 128, 8)
    )
    max_tiles = min(pairs, pairs // tile + layer.count)
    launch(
        grouped_product,
        (max_tiles * -(-out_size // out_block),),
        *(states, weights, scales, levels, biases, products, order, edges, slots),
        *weights.stride(),
        0 if biases is None else biases.stride(0),
        EXPERTS=layer.count,
        EXPERT_BLOCK=padded(layer.count),
        PAIRS_PER_ROW=pairs // len(states),
        IN_SIZE=in_size,
        OUT_SIZE=out_size,
        TILE=tile,
        OUT_BLOCK=out_block,
        IN_BLOCK=in_bytes // states.itemsize // (1 if scales is None else 2),  # codes are staged with their scales
        num_warps=warps,
        num_stages=3,
    )
    return products


@cache
def _numbers(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(count, device=device)
