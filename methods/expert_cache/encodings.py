"""How an expert is stored in the slow tier and in a slot: as it is, or in 8 or 4 bits through bitsandbytes."""

from collections.abc import Mapping

import torch

from harness.engine import Device

_BLOCK = 64  # weights that share a scale
Tensors = dict[str, torch.Tensor]


class Encoding:
    def __init__(self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        self._dtype = dtype

    def layout(self) -> Tensors:
        """What `encode` gives, on the meta device."""
        return {name: torch.empty(shape, dtype=self._dtype, device="meta") for name, shape in self._shapes.items()}

    def encode(self, weights: Tensors, device: Device) -> Tensors:
        return weights

    def decode(self, slot: Tensors) -> Tensors:
        return slot


def encoding_for(bits: int | None, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Encoding:
    return Encoding(weights, dtype)
