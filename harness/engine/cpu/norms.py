"""RMSNorm in one native call. On a CPU, torch's `rms_norm` runs as six separate operations."""

import ctypes

import torch

from harness.engine.cpu import bindings
from harness.engine.cpu.linear_kernel import SOURCE
from harness.engine.model.norms import FusedNorm

_ARGUMENTS = (*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3, ctypes.c_double)


class NativeNorm(FusedNorm):
    def __init__(self, weight: torch.nn.Parameter, epsilon: float) -> None:
        super().__init__(weight, epsilon)
        is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
        self._kernel = bindings.kernel(SOURCE, "rms_norm", _ARGUMENTS) if is_plain else None

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        (size,) = self._shape
        if (
            torch.compiler.is_compiling()
            or not self._kernel
            or states.dtype != torch.float32
            or states.shape[-1] != size
        ):
            return super().forward(states)
        states = states.contiguous()
        output = torch.empty_like(states)
        addresses = states.data_ptr(), self._parameters["weight"].data_ptr(), output.data_ptr()  # type: ignore[union-attr]
        self._kernel(*addresses, states.numel() // size, size, torch.get_num_threads(), self.variance_epsilon)
        return output
