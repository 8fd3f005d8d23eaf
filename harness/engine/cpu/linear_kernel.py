"""Binds the float32 linear kernels for x86: one for weights that it packs, and one for weights as they are."""

import ctypes
from collections.abc import Callable

import torch
import torch.nn.functional as F

from harness.engine.cpu import x86

_PANEL = 64
_MOST_UNPACKED_ROWS = 64  # past this, oneDNN is as fast


def _function(source: str, name: str, tensors: int = 3) -> Callable | None:
    return x86.kernel(source, name, (ctypes.c_void_p,) * tensors + (ctypes.c_int64,) * 4)


def unpacked_product(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    """[rows, inputs] by [outputs, inputs], in float32 on the CPU. None where the kernel does not suit."""
    (rows, inputs), outputs = states.shape, weight.shape[0]
    fits = rows <= _MOST_UNPACKED_ROWS and inputs == weight.shape[1] and not (inputs % 16 or outputs % 4)
    function = _function("unpacked_linear.cpp", "linear")
    if not (function and fits and states.dtype == torch.float32 and weight.is_contiguous()):
        return None
    states, output = states.contiguous(), states.new_empty(rows, outputs)
    function(states.data_ptr(), weight.data_ptr(), output.data_ptr(), rows, inputs, outputs, torch.get_num_threads())
    return output


def swiglu(states: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor | None:
    """A whole expert in one call, which spares decoding five of torch's. None where the kernel does not suit."""
    (rows, size), width = states.shape, down.shape[1]
    shaped = gate_up.shape == (2 * width, size) and down.shape[0] == size and not (size % 16 or width % 16)
    plain = all(
        each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in (states, gate_up, down)
    )
    function = plain and shaped and rows <= _MOST_UNPACKED_ROWS and _function("unpacked_linear.cpp", "swiglu", 4)
    if not function:
        return None
    output = torch.empty_like(states)
    addresses = states.data_ptr(), gate_up.data_ptr(), down.data_ptr(), output.data_ptr()
    function(*addresses, rows, size, width, torch.get_num_threads())
    return output


class PanelWeights:
    """Float32 weights in the kernel's layout, in 16 bits if that loses nothing, as where the checkpoint had 16."""

    def __init__(self, function: Callable, weight: torch.Tensor) -> None:
        self._function = function
        self._outputs, self._inputs = weight.shape
        padded = F.pad(weight, (0, 0, 0, -self._outputs % _PANEL))
        self._panels = padded.view(-1, _PANEL, self._inputs).transpose(1, 2).contiguous()
        self._address, self.itemsize = self._panels.data_ptr(), weight.itemsize

    @classmethod
    def suiting(cls, weight: torch.Tensor) -> "PanelWeights | None":
        if not _function("packed_linear.cpp", "linear_float32"):
            return None
        narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        held = next((each for each in narrowed if _is_exact(each, weight)), weight)
        function = _function("packed_linear.cpp", f"linear_{str(held.dtype).removeprefix('torch.')}")
        assert function
        return cls(function, held)

    def unpacked(self) -> torch.Tensor:
        return self._panels.transpose(1, 2).reshape(-1, self._inputs)[: self._outputs].float()

    def product(self, states: torch.Tensor) -> torch.Tensor:
        *leading, inputs = states.shape
        if inputs != self._inputs or states.dtype != torch.float32 or not states.is_cpu:
            raise RuntimeError(f"expected rows of {self._inputs} float32 values on the CPU")
        states, output = states.contiguous(), states.new_empty(*leading, self._outputs)
        sizes = states.numel() // inputs, inputs, self._outputs, torch.get_num_threads()
        self._function(states.data_ptr(), self._address, output.data_ptr(), *sizes)
        return output


def _is_exact(narrowed: torch.Tensor, weight: torch.Tensor) -> bool:
    """In slices, so that a large layer is not held in float32 twice."""
    return all(
        ours.float().equal(theirs) for ours, theirs in zip(narrowed.split(1024), weight.split(1024), strict=True)
    )
