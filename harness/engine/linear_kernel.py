"""Binds the kernels that multiply a few rows: by oneDNN's packed weights in place, and by weights as they are."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

from harness.errors import UserError
from harness.native import load_library

_MOST_ROWS, _MOST_UNPACKED_ROWS = 16, 64  # past these, oneDNN is as fast
_PANEL = 64


@cache
def _function(source: str, sizes: int) -> Callable | None:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    try:
        function = load_library(source).linear
    except UserError:
        return None
    function.argtypes, function.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * sizes, None
    return function


def unpacked_product(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    """[rows, inputs] by [outputs, inputs], in float32 on the CPU. None where the kernel does not suit."""
    (rows, inputs), outputs = states.shape, weight.shape[0]
    fits = rows <= _MOST_UNPACKED_ROWS and inputs == weight.shape[1] and not (inputs % 16 or outputs % 4)
    function = _function("unpacked_linear.cpp", 4)
    if not (function and fits and states.dtype == torch.float32 and weight.is_contiguous()):
        return None
    states, output = states.contiguous(), states.new_empty(rows, outputs)
    function(states.data_ptr(), weight.data_ptr(), output.data_ptr(), rows, inputs, outputs, torch.get_num_threads())
    return output


class LinearKernel:
    def __init__(self, function: Callable, packed: torch.Tensor, held_inputs: int) -> None:
        self._function, self._packed, self._held_inputs = function, packed, held_inputs
        self._address = torch.ops.mkldnn.data_ptr(packed)
        self._outputs, self._inputs = packed.shape

    @classmethod
    def suiting(cls, packed: torch.Tensor, weight: torch.Tensor) -> "LinearKernel | None":
        """oneDNN chooses the layout and does not promise one, so the kernel must be seen to give the right product."""
        outputs, inputs = weight.shape
        held_inputs, spare = divmod(torch.ops.mkldnn._nbytes(packed), 4 * _PANEL * -(-outputs // _PANEL))
        if (function := _function("packed_linear.cpp", 5)) is None or spare or held_inputs < inputs:
            return None
        kernel = cls(function, packed, held_inputs)
        states = torch.randn(1, inputs, generator=torch.Generator().manual_seed(0))
        expected = torch.nn.functional.linear(states, weight)
        return (
            kernel
            if torch.allclose(kernel(states), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
            else None
        )

    def covers(self, states: torch.Tensor) -> bool:
        fits = states.shape[-1] == self._inputs and 0 < states.numel() <= _MOST_ROWS * self._inputs
        return fits and states.dtype == torch.float32 and states.is_cpu

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        states = states.contiguous()
        output = states.new_empty(*states.shape[:-1], self._outputs)
        sizes = states.numel() // self._inputs, self._inputs, self._held_inputs, self._outputs
        self._function(states.data_ptr(), self._address, output.data_ptr(), *sizes, torch.get_num_threads())
        return output
