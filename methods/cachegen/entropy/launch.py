"""Runs the kernels of kernels/rans.h on torch's own memory: through ctypes on the host, through CuPy on a GPU."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch

from harness.core.native import load_library
from harness.core.paths import shipped

CUDA_OPTIONS = ("--std=c++17",)
_BLOCK_THREADS = 32  # streams are few and long, so small blocks spread them over the most multiprocessors
_SIZES = ("planes", "tokens", "channels", "segment", "width", "tables", "alphabet", "size")
_BUFFERS = {
    "cdf": torch.int16,
    "guide": torch.int16,
    "channel_tables": torch.int32,
    "token_shifts": torch.int32,
    "data": torch.uint8,
    "offsets": torch.int64,
    "results": torch.int32,
    "symbols": torch.int16,
    "centres": torch.int32,
    "scales": torch.float32,
    "values": torch.float32,
}


class _Job(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _SIZES] + [(name, ctypes.c_void_p) for name in _BUFFERS]


def launch(kernel: str, items: int, sizes: dict[str, int], **buffers: torch.Tensor) -> None:
    """`items` is the number of tables or streams. On a GPU the work is queued on torch's current stream."""
    device = buffers["cdf"].device
    for name, buffer in buffers.items():
        if not (buffer.is_contiguous() and buffer.dtype == _BUFFERS[name] and buffer.device == device):
            raise TypeError(f"{name} must be contiguous {_BUFFERS[name]} on {device}")
    job = _Job(**sizes, **{name: buffer.data_ptr() for name, buffer in buffers.items()})
    (_launch_on_gpu if device.type == "cuda" else _launch_on_host)(kernel, items, job, device)


def cuda_source() -> str:
    return "".join((shipped("kernels") / name).read_text(encoding="utf-8") for name in ("rans.h", "rans.cu"))


def _launch_on_host(kernel: str, _items: int, job: _Job, _device: torch.device) -> None:
    getattr(_host_library(), kernel)(ctypes.byref(job), torch.get_num_threads())


def _launch_on_gpu(kernel: str, items: int, job: _Job, device: torch.device) -> None:
    import cupy

    # CuPy passes a NumPy array of one element by value.
    argument = np.frombuffer(bytearray(job), dtype=[(name, np.uint64) for name in (*_SIZES, *_BUFFERS)])
    stream = torch.cuda.current_stream(device).cuda_stream
    with cupy.cuda.Device(device.index), cupy.cuda.ExternalStream(stream, device.index):
        _gpu_kernel(kernel)((-(-items // _BLOCK_THREADS),), (_BLOCK_THREADS,), (argument,))


@cache
def _host_library() -> ctypes.CDLL:
    return load_library("rans.cpp")


@cache
def _gpu_kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(cuda_source(), name, options=CUDA_OPTIONS)
