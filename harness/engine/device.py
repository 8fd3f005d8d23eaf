"""Everything that differs between a CPU and a GPU: the clock, pinned memory, copy streams and peak memory."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from harness.core.errors import require

_MEMORY_POLL_S = 0.02
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Fence:
    """Marks the work queued on one stream so far. On a CPU that work is already done."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._event = stream.record_event() if stream else None

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """Blocks the calling thread, without holding the GIL."""
        if self._event is not None:
            self._event.synchronize()

    def hold(self, stream: torch.cuda.Stream) -> None:
        if self._event is not None:
            stream.wait_event(self._event)


class CopyLane:
    """Copies beside computation: on a stream of its own on a GPU, in the calling thread on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        """Starts once `after` has passed. Both tensors must stay alive until the returned fence has."""
        if self._stream is None:
            target.copy_(source)
            return Fence()
        if after is not None:
            after.hold(self._stream)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return Fence(self._stream)


@dataclass
class Peak:
    bytes: int = 0


class Device:
    """The CPU, or the visible GPUs: the first of them, or with `spread` all."""

    def __init__(self, kind: str = "cpu", spread: bool = False) -> None:
        require(kind == "cpu" or torch.cuda.is_available(), "device=cuda, but torch sees no GPU")
        self.kind = kind
        count = 0 if kind == "cpu" else torch.cuda.device_count() if spread else 1
        self.gpus = [torch.device("cuda", index) for index in range(count)]
        self.torch = self.gpus[0] if self.gpus else torch.device("cpu")
        if self.gpus:
            # On Hopper torch prefers cuDNN's attention, which builds a plan for each new length and keeps it. The
            # baseline, which runs first, would pay for that at every token, and the methods after it would not.
            torch.backends.cuda.enable_cudnn_sdp(False)
        elif _GLIBC:
            # Otherwise each layer's activations go back to the system, and are faulted in again by the next.
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 30)

    def now(self) -> float:
        """Seconds, once computation has caught up. Copy lanes run on: waiting for them would undo their overlap."""
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return time.perf_counter()

    def fence(self) -> Fence:
        """Marks the computation queued so far."""
        return Fence(torch.cuda.current_stream(self.torch) if self.gpus else None)

    def copy_lane(self) -> CopyLane:
        return CopyLane(self.torch)

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory, pinned where there is a GPU to copy to."""
        return torch.empty(tuple(shape), dtype=dtype, pin_memory=bool(self.gpus))

    def release(self) -> None:
        """Hands freed memory back to the system, so that it is not counted in a later peak."""
        gc.collect()
        if self.gpus:
            torch.cuda.empty_cache()
        self.trim_heap()

    def trim_heap(self) -> None:
        if _GLIBC and not self.gpus:
            _GLIBC.malloc_trim(0)

    @contextmanager
    def peak_memory(self) -> Iterator[Peak]:
        """Allocated bytes on a GPU; on a CPU, the process's private memory, which leaves out mapped files."""
        peak = Peak()
        if not self.gpus:
            with _polled_private_memory(peak):
                yield peak
            return
        for gpu in self.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        yield peak
        peak.bytes = sum(torch.cuda.max_memory_allocated(gpu) for gpu in self.gpus)


@contextmanager
def _polled_private_memory(peak: Peak) -> Iterator[None]:
    # The kernel's own high-water mark counts mapped files, so it cannot serve.
    process = psutil.Process()
    ended = threading.Event()

    def read() -> None:
        memory = process.memory_info()
        peak.bytes = max(peak.bytes, memory.rss - getattr(memory, "shared", 0))

    def poll() -> None:
        while not ended.wait(_MEMORY_POLL_S):
            read()

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield
    finally:
        ended.set()
        poller.join()
        read()
