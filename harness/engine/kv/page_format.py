"""Pages held as codes of a few bits, grouped as in KIVI (Liu et al., 2024).

A key group is one channel over a page's entries. A value group is up to 32 channels of one entry. Each group has a
lowest value and a step, in float16, and a number is `lowest + step * code`.

An entry's codes take `size * bits / 8` bytes. Channel `c` is in byte `c % bytes`, from bit `bits * (c // bytes)`,
so that one shift of a run of bytes gives a run of channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd

import torch

from harness.core.paging import PAGE
from harness.engine.kv.block import KVShape
from harness.engine.kv.pages import PageLayout

BITS = (2, 4, 8)
_VALUE_GROUP = 32

Limits = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def extremes(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return groups.amin(dim=-1), groups.amax(dim=-1)


def value_group(v_head_dim: int) -> int:
    return gcd(v_head_dim, _VALUE_GROUP)


@dataclass(frozen=True)
class PageFormat:
    bits: int
    residual: int  # a page is quantised once this many entries follow it
    limits: Limits = extremes  # of each group, which is the last dimension

    def layout(self, shape: KVShape) -> PageLayout:
        """Key codes, value codes, key ranges, value ranges and positions. A range is a minimum and a step."""
        return [
            ((PAGE, shape.head_dim * self.bits // 8), torch.uint8),
            ((PAGE, shape.v_head_dim * self.bits // 8), torch.uint8),
            ((2, shape.head_dim), torch.float16),
            ((2, PAGE, shape.v_head_dim // value_group(shape.v_head_dim)), torch.float16),
            ((PAGE,), torch.int32),
        ]

    def quantise(self, pages: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Converts whole pages from the main pool's buffers to the quantised pool's."""
        keys, values, positions = pages
        key_codes, key_ranges = self._quantise_groups(keys.mT)
        value_codes, value_ranges = self._quantise_groups(values.unflatten(-1, (-1, value_group(values.shape[-1]))))
        return [self._bytes(key_codes.mT), self._bytes(value_codes.flatten(-2)), key_ranges, value_ranges, positions]

    def dequantise(self, pages: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
        key_bytes, value_bytes, key_ranges, value_ranges, positions = pages
        key_lowest, key_step = key_ranges[:, :, None].float().unbind(1)
        value_lowest, value_step = value_ranges[..., None].float().unbind(1)
        keys = key_lowest + key_step * self._codes(key_bytes)
        values = value_lowest + value_step * self._codes(value_bytes).unflatten(-1, (value_ranges.shape[-1], -1))
        return [keys.to(dtype), values.flatten(-2).to(dtype), positions]

    def _quantise_groups(self, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        groups = groups.float()
        top_code = 2**self.bits - 1
        lowest, highest = self.limits(groups)
        ranges = torch.stack([lowest, (highest - lowest) / top_code], dim=1).half()
        lowest, step = ranges[..., None].float().unbind(1)
        codes = ((groups - lowest) / step).nan_to_num_(0).round_().clamp_(0, top_code)
        return codes.to(torch.uint8), ranges

    def _bytes(self, codes: torch.Tensor) -> torch.Tensor:
        runs = codes.unflatten(-1, (8 // self.bits, -1))
        return (runs << self._shifts(codes.device)).sum(dim=-2, dtype=torch.uint8)

    def _codes(self, code_bytes: torch.Tensor) -> torch.Tensor:
        return ((code_bytes[..., None, :] >> self._shifts(code_bytes.device)) & (2**self.bits - 1)).flatten(-2)

    def _shifts(self, device: torch.device) -> torch.Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=device)[:, None]
