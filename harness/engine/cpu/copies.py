"""Large copies on a CPU, with stores that bypass its caches."""

import ctypes

import torch

from harness.engine.cpu import bindings
from harness.engine.device import CopyLane, Fence

_MIN_BYTES = 256 << 10  # less than this may well stay in the cache until it is read


class StreamingLane(CopyLane):
    def __init__(self) -> None:
        self._kernel = bindings.kernel("copy.cpp", "stream_copy", (ctypes.c_void_p,) * 2 + (ctypes.c_int64,) * 2)

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        alike = (target.dtype, target.shape, target.device) == (source.dtype, source.shape, source.device)
        in_one_run = alike and target.is_cpu and target.is_contiguous() and source.is_contiguous()
        if not (self._kernel and in_one_run and target.nbytes >= _MIN_BYTES):
            return super().copy(target, source, after)
        self._kernel(target.data_ptr(), source.data_ptr(), target.nbytes, torch.get_num_threads())
        return Fence()
