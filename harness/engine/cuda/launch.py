"""The one place where Triton kernels are started."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Queues the kernel on the GPU that holds its first argument."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants)


def padded(size: int) -> int:
    """The side of a block that holds this many: a power of two, and large enough for a matrix product."""
    return max(1 << (size - 1).bit_length(), 16)
