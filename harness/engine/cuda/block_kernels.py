# mypy: disable-error-code="no-untyped-def"
"""The steps between a decoder layer's matrix products, in one Triton kernel each. All tensors are contiguous.

In decoding, launch overhead outweighs their arithmetic, and RoPE alone takes ten launches in torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from harness.engine.cuda.launch import launch, padded
from harness.engine.self_check import differs

_GATE_BLOCK = 1024
_MAX_ERROR = 0.02


@triton.jit
def _move_heads(
    source, target, cos, sin, norm, epsilon, token, HEADS: tl.constexpr, SIZE: tl.constexpr, NORM_HEADS: tl.constexpr
):
    """Applies RMSNorm over NORM_HEADS heads at a time unless that is 0, and then RoPE unless `cos` is None."""
    HALF: tl.constexpr = SIZE // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channels = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    places = heads * SIZE + channels
    mask = (heads < HEADS) & (channels < HALF)
    low = tl.load(source + places, mask, 0).to(tl.float32)
    high = tl.load(source + places + HALF, mask, 0).to(tl.float32)
    if NORM_HEADS > 0:
        squares = tl.sum(low * low + high * high, 1, keep_dims=True)
        if NORM_HEADS > 1:
            squares = tl.sum(squares, 0, keep_dims=True)
        scale = tl.rsqrt(squares / (NORM_HEADS * SIZE) + epsilon)
        weights = norm + heads % NORM_HEADS * SIZE + channels
        low *= scale * tl.load(weights, mask, 0)
        high *= scale * tl.load(weights + HALF, mask, 0)
    if cos is not None:
        angles = token * SIZE + channels
        in_half = channels < HALF
        rotated = low * tl.load(cos + angles, in_half) - high * tl.load(sin + angles, in_half)
        high = high * tl.load(cos + HALF + angles, in_half) + low * tl.load(sin + HALF + angles, in_half)
        low = rotated
    target += token * HEADS * SIZE
    tl.store(target + places, low.to(target.dtype.element_ty), mask)
    tl.store(target + places + HALF, high.to(target.dtype.element_ty), mask)


@triton.jit
def prepare_heads(
    qkv,
    queries,
    keys,
    values,
    cos,
    sin,
    q_norm,
    k_norm,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    Q_NORM_HEADS: tl.constexpr,
    K_NORM_HEADS: tl.constexpr,
):
    """A program has one token."""
    token = tl.program_id(0).to(tl.int64)
    own = qkv + token * (HEADS + 2 * KV_HEADS) * SIZE
    _move_heads(own, queries, cos, sin, q_norm, epsilon, token, HEADS, SIZE, Q_NORM_HEADS)
    _move_heads(own + HEADS * SIZE, keys, cos, sin, k_norm, epsilon, token, KV_HEADS, SIZE, K_NORM_HEADS)
    _move_heads(own + (HEADS + KV_HEADS) * SIZE, values, None, None, None, epsilon, token, KV_HEADS, SIZE, 0)


@triton.jit
def add_and_normalise(hidden, change, weight, sums, normed, multiplier, epsilon, SIZE: tl.constexpr):
    """A program has one token."""
    channels = tl.arange(0, triton.next_power_of_2(SIZE))
    places = tl.program_id(0).to(tl.int64) * SIZE + channels
    mask = channels < SIZE
    total = tl.load(hidden + places, mask, 0).to(tl.float32) + multiplier * tl.load(change + places, mask, 0)
    total = total.to(sums.dtype.element_ty)
    tl.store(sums + places, total, mask)
    total = total.to(tl.float32)
    scaled = total * tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * tl.load(weight + channels, mask, 0)
    tl.store(normed + places, scaled.to(normed.dtype.element_ty), mask)


@triton.jit
def gate_halves(both, gated, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program has one block of one token."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = both + token * 2 * WIDTH + channels
    mask = channels < WIDTH
    gate = tl.load(own, mask, 0).to(tl.float32)
    up = tl.load(own + WIDTH, mask, 0).to(tl.float32)
    tl.store(gated + token * WIDTH + channels, (gate * tl.sigmoid(gate) * up).to(gated.dtype.element_ty), mask)


def split_qkv(
    qkv: torch.Tensor,
    heads: Sequence[int],
    rope: tuple[torch.Tensor, torch.Tensor] | None,
    qk_norms: tuple[Any, Any] | None = None,
) -> list[torch.Tensor]:
    """Queries, keys and values as [1, heads, tokens, head_dim], the first two after their norms and RoPE."""
    tokens = len(qkv)
    size = qkv.shape[1] // sum(heads)
    parts = [qkv.new_empty(1, tokens, count, size) for count in heads]
    weights = [norm.weight for norm in qk_norms] if qk_norms else [None, None]
    epsilon = float(qk_norms[0].variance_epsilon) if qk_norms else 0.0
    q_norm_heads, k_norm_heads = (0 if weight is None else len(weight) // size for weight in weights)
    sizes = dict(HEADS=heads[0], KV_HEADS=heads[1], SIZE=size, Q_NORM_HEADS=q_norm_heads, K_NORM_HEADS=k_norm_heads)
    launch(prepare_heads, (tokens,), qkv, *parts, *(rope or (None, None)), *weights, epsilon, **sizes)
    return [part.transpose(1, 2) for part in parts]


def add_then_norm(
    hidden: torch.Tensor, change: torch.Tensor, multiplier: float, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`hidden + multiplier * change`, and its RMS norm."""
    sums = torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    size = len(weight)
    arguments = hidden, change, weight, sums, normed, float(multiplier), float(epsilon)
    launch(add_and_normalise, (hidden.numel() // size,), *arguments, SIZE=size, num_warps=8)
    return sums, normed


def swiglu(both: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, where the last dimension holds gate and then up."""
    width = both.shape[-1] // 2
    gated = both.new_empty(*both.shape[:-1], width)
    block = min(padded(width), _GATE_BLOCK)
    launch(gate_halves, (gated.numel() // width, -(-width // block)), both, gated, WIDTH=width, BLOCK=block)
    return gated


def check(like: torch.Tensor) -> None:
    """Raises RuntimeError unless the kernels agree with torch, in the dtype and on the device of `like`."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(like)

    heads = (3, 1, 1)
    size = 24
    states = drawn(1, 2, 5 * size)
    change = drawn(1, 2, 5 * size)
    weight = drawn(5 * size)
    cosines = drawn(1, 2, size)
    sines = drawn(1, 2, size)
    by_head = states.unflatten(2, (5, size)).transpose(1, 2)
    low, high = by_head[:, :4].chunk(2, dim=3)
    rotated = by_head[:, :4] * cosines + torch.cat([-high, low], dim=3) * sines
    gate, up = states.chunk(2, dim=2)
    sums = states + 0.5 * change
    expected = [*rotated.split(heads[:2], dim=1), by_head[:, 4:], F.silu(gate) * up]
    expected += [sums, F.rms_norm(sums, weight.shape, weight, 1e-5)]
    ours = [*split_qkv(states[0], heads, (cosines[0], sines[0])), swiglu(states)]
    ours += add_then_norm(states, change, 0.5, weight, 1e-5)
    if any(differs(mine, theirs, _MAX_ERROR) for mine, theirs in zip(ours, expected, strict=True)):
        raise RuntimeError("their kernels differ from torch's")
