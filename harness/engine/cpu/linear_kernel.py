"""Binds the linear kernels, and packs weights into their layouts."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from harness.engine.cpu import bindings, huge_pages
from harness.engine.model.codes import BLOCK, Codes, in_bytes

SOURCE = "decoder.cpp"
DTYPES = torch.float32, torch.bfloat16  # the model dtypes that the kernels support
_TILE_INPUTS = 32  # as in kernels/amx_linear.h
_TILE_OUTPUTS = 16
_MAX_UNPACKED_ROWS = 64  # past this, oneDNN is as fast


class Matrix(ctypes.Structure):
    """Mirrors the struct in kernels/matrix.h."""

    TYPES = ("float32", "bfloat16", "float16", "int8", "nf4", "amx", "bfloat16_pairs")
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "bias")),
        *((name, ctypes.c_int64) for name in ("type", "inputs", "outputs", "is_bfloat16")),
    )


def _function(source: str, name: str, sizes: int) -> Callable | None:
    return bindings.kernel(source, name, (ctypes.c_void_p,) * 3 + (ctypes.c_int64,) * sizes)


def has_panel_kernels() -> bool:
    return _function(SOURCE, "multiply_matrix", 2) is not None


@cache
def has_amx() -> bool:
    """Whether Intel's matrix unit is there, the compiler knows it, and the system lets this process use it."""
    enable = bindings.kernel(SOURCE, "enable_amx", (), ctypes.c_bool)
    return enable is not None and enable()


@cache
def has_bfloat16_dot() -> bool:
    """Whether the kernels were built with AVX-512 BF16."""
    answer = bindings.kernel(SOURCE, "has_bfloat16_dot", (), ctypes.c_bool)
    return answer is not None and answer()


@cache
def _panel_outputs() -> int:
    answer: Any = bindings.kernel(SOURCE, "panel_outputs", (), ctypes.c_int64)
    return answer()


def unpacked_product(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    """[rows, inputs] by [outputs, inputs], in float32 on the CPU. None where the kernel does not suit."""
    rows, inputs = states.shape
    outputs = len(weight)
    fits = rows <= _MAX_UNPACKED_ROWS and inputs == weight.shape[1] and not (inputs % 16 or outputs % 4)
    function = _function("experts.cpp", "linear", 4)
    if not (function and fits and states.dtype == torch.float32 and weight.is_contiguous()):
        return None
    states = states.contiguous()
    output = states.new_empty(rows, outputs)
    function(states.data_ptr(), weight.data_ptr(), output.data_ptr(), rows, inputs, outputs, torch.get_num_threads())
    return output


class PanelWeights:
    """A weight matrix as [panels, inputs, a panel's outputs], for a model that computes in `dtype`."""

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> None:
        self._hold(_in_panels(weight).transpose(1, 2), weight.shape, str(weight.dtype).removeprefix("torch."), dtype)

    @classmethod
    def suiting(cls, weight: torch.Tensor) -> "PanelWeights | None":
        """Packs the weight in the fastest layout for this processor, in 16 bits if that loses nothing."""
        if not has_panel_kernels():
            return None
        held = narrowest(weight)
        if held.dtype == torch.bfloat16 and has_amx():
            return AmxPanels(held, weight.dtype)
        if weight.dtype == torch.bfloat16 and has_bfloat16_dot() and weight.shape[1] % 2 == 0:
            return PairPanels(weight)
        return cls(held, weight.dtype)

    def _hold(self, panels: torch.Tensor, shape: Sequence[int], type_name: str, dtype: torch.dtype) -> None:
        self.outputs, self.inputs = shape
        self.type_name = type_name
        self.dtype = dtype
        self.itemsize = panels.itemsize
        self._panels = huge_pages.copy_of(panels)
        self._matrix = self.matrix()
        self._multiply: Any = _function(SOURCE, "multiply_matrix", 2)

    def matrix(self, bias: torch.Tensor | None = None) -> Matrix:
        """For the kernels. It is valid for as long as this object and the bias, a float32 tensor, are alive."""
        bias_address = None if bias is None else bias.data_ptr()
        kind = Matrix.TYPES.index(self.type_name)
        is_bfloat16 = self.dtype == torch.bfloat16
        return Matrix(self._panels.data_ptr(), bias_address, kind, self.inputs, self.outputs, is_bfloat16)

    def unpacked(self) -> torch.Tensor:
        return self._panels.transpose(1, 2).reshape(-1, self.inputs)[: self.outputs].to(self.dtype)

    def product(self, states: torch.Tensor) -> torch.Tensor:
        *leading, inputs = states.shape
        if inputs != self.inputs or states.dtype != self.dtype or not states.is_cpu:
            raise RuntimeError(f"expected rows of {self.inputs} {self.dtype} values on the CPU")
        states = states.float().contiguous()
        output = states.new_empty(*leading, self.outputs)
        addresses = ctypes.addressof(self._matrix), states.data_ptr(), output.data_ptr()
        self._multiply(*addresses, prod(leading), torch.get_num_threads())
        return output.to(self.dtype)


class PairPanels(PanelWeights):
    """bfloat16 weights as [panels, pairs of inputs, a panel's outputs, 2 inputs], for AVX-512 BF16's dot product."""

    def __init__(self, weight: torch.Tensor) -> None:
        pairs = _in_panels(weight).unflatten(2, (-1, 2))
        self._hold(pairs.transpose(1, 2), weight.shape, "bfloat16_pairs", torch.bfloat16)


class AmxPanels(PanelWeights):
    """bfloat16 weights as [panels, steps of inputs, 2 tiles, pairs of inputs, outputs, 2 inputs]."""

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        padded = F.pad(weight, (0, -weight.shape[1] % _TILE_INPUTS, 0, -len(weight) % (2 * _TILE_OUTPUTS)))
        cut = padded.unflatten(1, (-1, _TILE_INPUTS // 2, 2)).unflatten(0, (-1, 2, _TILE_OUTPUTS))
        self._hold(cut.permute(0, 3, 1, 4, 2, 5), weight.shape, "amx", dtype)

    def unpacked(self) -> torch.Tensor:
        padded = self._panels.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(0, 2)
        return padded[: self.outputs, : self.inputs].to(self.dtype)


class CodedPanels(PanelWeights):
    """`CodeBlock` in kernels/quantised_linear.h, for each panel and block of inputs.

    A block has the outputs' scales and then, for each pair of inputs, the codes as [outputs, 2 inputs].
    """

    def __init__(self, weights: Codes) -> None:
        scales = _in_panels(weights.scales).mT
        steps = _in_panels(weights.by_block().flatten(1)).unflatten(2, (-1, 2)).transpose(1, 2).flatten(2)
        if weights.format == "nf4":
            # The kernel's byte interleaving takes each 16 bytes' first 8 to one vector, and the other 8 to the next.
            halves = steps.unflatten(2, (2, 2, -1, 8)).transpose(3, 4).flatten(3)
            steps = halves[:, :, 0] | halves[:, :, 1] << 4
        parts = (part.flatten().view(torch.uint8).view(*scales.shape[:2], -1) for part in (scales, steps))
        self._hold(torch.cat(list(parts), dim=2), weights.shape, weights.format, weights.dtype)

    def unpacked(self) -> torch.Tensor:
        scale_bytes = 4 * _panel_outputs()
        scales = self._panels[..., :scale_bytes].contiguous().view(torch.float32).mT.flatten(0, 1)
        steps = self._panels[..., scale_bytes:].unflatten(2, (BLOCK // 2, -1)).flatten(1, 2)
        if self.type_name == "nf4":
            steps = torch.stack([steps & 15, steps >> 4], dim=2).unflatten(3, (-1, 2, 8)).transpose(3, 4).flatten(2)
        else:
            steps = steps.view(torch.int8)
        by_block = steps.unflatten(2, (-1, 2)).transpose(1, 2).reshape(len(scales), -1, BLOCK)
        codes = Codes(self.type_name, in_bytes(by_block, self.type_name).flatten(1), scales, self.inputs, self.dtype)
        return codes[: self.outputs].to(self.dtype)


def _in_panels(rows: torch.Tensor) -> torch.Tensor:
    """[outputs, columns] as [panels, a panel's outputs, columns], padded with zeros."""
    return F.pad(rows, (0, 0, 0, -len(rows) % _panel_outputs())).unflatten(0, (-1, _panel_outputs()))


def narrowest(weight: torch.Tensor) -> torch.Tensor:
    """The weight in bfloat16 or float16 if that loses nothing, or else unchanged."""
    if weight.dtype != torch.float32:
        return weight
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if _is_exact(each, weight)), weight)


def _is_exact(narrowed: torch.Tensor, weight: torch.Tensor) -> bool:
    """Compares in slices, so that a large layer is not held in float32 twice."""
    slices = (part.flatten(0, -2).split(1024) for part in (narrowed, weight))
    return all(ours.float().equal(theirs) for ours, theirs in zip(*slices, strict=True))
