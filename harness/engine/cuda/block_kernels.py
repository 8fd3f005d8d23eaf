# mypy: disable-error-code="no-untyped-def"
"""The steps between a decoder layer's matrix products, in one Triton kernel each. All tensors are contiguous.

In decoding such a step costs its launch and not its arithmetic, and torch takes ten launches to rotate.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from harness.engine.cuda.launch import launch, padded
from harness.engine.cuda.self_check import differs

_GATE_BLOCK = 1024
_MOST_ERROR = 0.02


@triton.jit
def _move_heads(source, target, turn, HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATES: tl.constexpr):
    HALF: tl.constexpr = SIZE // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channels = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    places, wanted = heads * SIZE + channels, (heads < HEADS) & (channels < HALF)
    low, high = tl.load(source + places, wanted).to(tl.float32), tl.load(source + places + HALF, wanted).to(tl.float32)
    if ROTATES:
        cosines, sines = turn
        in_half = channels < HALF
        low, high = (
            low * tl.load(cosines + channels, in_half) - high * tl.load(sines + channels, in_half),
            high * tl.load(cosines + HALF + channels, in_half) + low * tl.load(sines + HALF + channels, in_half),
        )
    tl.store(target + places, low.to(target.dtype.element_ty), wanted)
    tl.store(target + places + HALF, high.to(target.dtype.element_ty), wanted)


@triton.jit
def rotate_heads(
    projected, cosines, sines, queries, keys, values, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr
):
    """A program has one token."""
    token = tl.program_id(0).to(tl.int64)
    own, turn = projected + token * (HEADS + 2 * KV_HEADS) * SIZE, (cosines + token * SIZE, sines + token * SIZE)
    _move_heads(own, queries + token * HEADS * SIZE, turn, HEADS, SIZE, True)
    _move_heads(own + HEADS * SIZE, keys + token * KV_HEADS * SIZE, turn, KV_HEADS, SIZE, True)
    _move_heads(own + (HEADS + KV_HEADS) * SIZE, values + token * KV_HEADS * SIZE, turn, KV_HEADS, SIZE, False)


@triton.jit
def add_and_normalise(hidden, change, weight, sums, normed, multiplier, epsilon, SIZE: tl.constexpr):
    """A program has one token."""
    channels = tl.arange(0, triton.next_power_of_2(SIZE))
    places, wanted = tl.program_id(0).to(tl.int64) * SIZE + channels, channels < SIZE
    total = tl.load(hidden + places, wanted, 0).to(tl.float32) + multiplier * tl.load(change + places, wanted, 0)
    total = total.to(sums.dtype.element_ty)
    tl.store(sums + places, total, wanted)
    total = total.to(tl.float32)
    scaled = total * tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * tl.load(weight + channels, wanted, 0)
    tl.store(normed + places, scaled.to(normed.dtype.element_ty), wanted)


@triton.jit
def gate_halves(both, gated, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program has one block of one token."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, wanted = both + token * 2 * WIDTH + channels, channels < WIDTH
    gate, up = tl.load(own, wanted, 0).to(tl.float32), tl.load(own + WIDTH, wanted, 0).to(tl.float32)
    tl.store(gated + token * WIDTH + channels, (gate * tl.sigmoid(gate) * up).to(gated.dtype.element_ty), wanted)


def split_and_rotate(
    projected: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, heads: Sequence[int]
) -> list[torch.Tensor]:
    """Queries, keys and values as [1, heads, tokens, size], the first two rotated. `projected` has all three."""
    _, tokens, size = cosines.shape
    parts = [projected.new_empty(1, tokens, count, size) for count in heads]
    launch(rotate_heads, (tokens,), projected, cosines, sines, *parts, HEADS=heads[0], KV_HEADS=heads[1], SIZE=size)
    return [part.transpose(1, 2) for part in parts]


def add_then_norm(
    hidden: torch.Tensor, change: torch.Tensor, multiplier: float, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`hidden + multiplier * change`, and its RMS norm."""
    sums, normed, size = torch.empty_like(hidden), torch.empty_like(hidden), len(weight)
    arguments = hidden, change, weight, sums, normed, float(multiplier), float(epsilon)
    launch(add_and_normalise, (hidden.numel() // size,), *arguments, SIZE=size, num_warps=8)
    return sums, normed


def swiglu(both: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, where the last dimension has the gate's half and then up's."""
    width = both.shape[-1] // 2
    gated, block = both.new_empty(*both.shape[:-1], width), min(padded(width), _GATE_BLOCK)
    launch(gate_halves, (gated.numel() // width, -(-width // block)), both, gated, WIDTH=width, BLOCK=block)
    return gated


def check(like: torch.Tensor) -> None:
    """Raises RuntimeError unless the kernels agree with torch, in the dtype and on the device of `like`."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(like)

    heads, size = (3, 1, 1), 24
    states, change, weight = drawn(1, 2, 5 * size), drawn(1, 2, 5 * size), drawn(5 * size)
    cosines, sines = drawn(1, 2, size), drawn(1, 2, size)
    by_head = states.unflatten(2, (5, size)).transpose(1, 2)
    low, high = by_head[:, :4].chunk(2, dim=3)
    rotated = by_head[:, :4] * cosines + torch.cat([-high, low], dim=3) * sines
    gate, up = states.chunk(2, dim=2)
    sums = states + 0.5 * change
    expected = [*rotated.split(heads[:2], dim=1), by_head[:, 4:], F.silu(gate) * up]
    expected += [sums, F.rms_norm(sums, weight.shape, weight, 1e-5)]
    ours = [*split_and_rotate(states, cosines, sines, heads), swiglu(states)]
    ours += add_then_norm(states, change, 0.5, weight, 1e-5)
    if any(differs(mine, theirs, _MOST_ERROR) for mine, theirs in zip(ours, expected, strict=True)):
        raise RuntimeError("their kernels differ from torch's")
