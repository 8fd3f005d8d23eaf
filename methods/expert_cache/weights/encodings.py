"""How an expert is stored in the slow tier and in a slot: as it is, in a checkpoint's codes, or in bitsandbytes'."""

import importlib
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from harness.core.errors import require
from harness.engine import Device, Routing, StoredMatrix

_BLOCK = 64  # weights that share a scale
Tensors = dict[str, torch.Tensor]


def one_slot(stacks: Tensors, slot: int) -> Tensors:
    return {name: stack[slot] for name, stack in stacks.items()}


def import_bitsandbytes() -> Any:
    """On some CPUs its import downloads and runs a kernel that is not needed here, unless `kernels` is hidden."""
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


class Encoding:
    def __init__(self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        self._dtype = dtype

    def layout(self) -> Tensors:
        """What `encode` gives, on the meta device."""
        return {name: torch.empty(shape, dtype=self._dtype, device="meta") for name, shape in self._shapes.items()}

    def encode(self, weights: Mapping[str, Any], device: Device) -> Tensors:
        return {name: weight.to(self._dtype) for name, weight in weights.items()}

    def decode(self, slot: Tensors) -> Tensors:
        return slot

    def run(self, routing: Routing, stacks: Tensors, slots: Mapping[int, int]) -> None:
        """Computes these experts from their slots."""
        routing.run_all(stacks, slots)


class _Coded(Encoding):
    """Each use expands the codes."""

    def run(self, routing: Routing, stacks: Tensors, slots: Mapping[int, int]) -> None:
        """One at a time, so that only one is ever expanded."""
        for expert, slot in slots.items():
            routing.run(expert, self.decode(one_slot(stacks, slot)))


class AsStored(_Coded):
    """A quantised checkpoint's matrices. Each is one run of bytes, with its tensors end to end."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype, matrices: Mapping[str, Sequence[StoredMatrix]]
    ) -> None:
        """`matrices` are one expert's: for each quantised weight, those that make it when laid end to end."""
        super().__init__({name: weight for name, weight in weights.items() if name not in matrices}, dtype)
        self._matrices = matrices

    def layout(self) -> Tensors:
        return super().layout() | {name: run.to("meta") for name, run in self._runs(self._matrices).items()}

    def encode(self, weights: Mapping[str, Any], device: Device) -> Tensors:
        for name, usual in self._matrices.items():
            alike = list(map(_form, weights[name])) == list(map(_form, usual))
            require(alike, f"the expert cache needs every expert's {name} to be quantised alike")
        return super().encode({name: weights[name] for name in self._shapes}, device) | self._runs(weights)

    def decode(self, slot: Tensors) -> Tensors:
        weights = {name: slot[name] for name in self._shapes}
        for name, matrices in self._matrices.items():
            parts = [self._expand(slot[f"{name}.{index}"], like) for index, like in enumerate(matrices)]
            weights[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return weights

    def _runs(self, weights: Mapping[str, Sequence[StoredMatrix]]) -> Tensors:
        return {
            f"{name}.{index}": torch.cat([tensor.flatten().view(torch.uint8) for tensor in matrix.tensors.values()])
            for name in self._matrices
            for index, matrix in enumerate(weights[name])
        }

    def _expand(self, run: torch.Tensor, like: StoredMatrix) -> torch.Tensor:
        parts = zip(like.tensors.items(), run.split([tensor.nbytes for tensor in like.tensors.values()]), strict=True)
        tensors = {name: part.view(usual.dtype).view(usual.shape) for (name, usual), part in parts}
        return replace(like, tensors=tensors).expanded(self._dtype)


def _form(matrix: object) -> object:
    return [(name, tensor.dtype, tensor.shape) for name, tensor in getattr(matrix, "tensors", {}).items()]


class Quantised(_Coded):
    """Matrices in int8 with a scale for each row, or in NF4 with one for each block."""

    def __init__(self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype, bits: int) -> None:
        super().__init__(weights, dtype)
        self._bits, self._library = bits, import_bitsandbytes()
        self._matrices = {name: shape for name, shape in self._shapes.items() if len(shape) == 2}
        whole = bits == 8 or all(shape[1] % _BLOCK == 0 for shape in self._matrices.values())
        require(whole, f"expert_cache.expert_bits=4 needs experts whose widths are multiples of {_BLOCK}")

    def layout(self) -> Tensors:
        layout = super().layout()
        for name, (rows, columns) in self._matrices.items():
            kind, scales = (torch.int8, rows) if self._bits == 8 else (torch.uint8, rows * columns // _BLOCK)
            layout[name] = torch.empty(rows, columns * self._bits // 8, dtype=kind, device="meta")
            layout[f"{name}_scales"] = torch.empty(scales, dtype=torch.float32, device="meta")
        return layout

    def encode(self, weights: Mapping[str, Any], device: Device) -> Tensors:
        encoded = dict(weights)
        for name in self._matrices:
            weight = weights[name].to(device.torch).contiguous()
            if self._bits == 8:
                codes, scales, _ = self._library.int8_vectorwise_quant(weight.half())  # its GPU kernel takes no other
            else:
                codes, state = self._library.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
                scales = state.absmax
            encoded |= {name: codes, f"{name}_scales": scales.float()}
        return encoded

    def decode(self, slot: Tensors) -> Tensors:
        return {name: self._expand(slot, name) if name in self._matrices else slot[name] for name in self._shapes}

    def _expand(self, slot: Tensors, name: str) -> torch.Tensor:
        codes, scales = slot[name], slot[f"{name}_scales"]
        if self._bits == 8:
            return codes.float().mul_(scales[:, None] / 127).to(self._dtype)
        shape = self._shapes[name]
        state = self._library.QuantState(scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=self._dtype)
        return self._library.dequantize_4bit(codes.view(-1, 1), state)
