"""Captures CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakValueDictionary

import torch

from harness.engine.self_check import cause_of

_POOLED_STREAMS = 32  # torch hands out this many streams of each priority, round robin
_owners: WeakValueDictionary[int, "Capturer"] = WeakValueDictionary()  # by stream

# Launches the kernels to capture. Its argument ends the current graph and begins the next.
Work = Callable[[Callable[[], None]], None]


class Graph(Protocol):
    def replay(self) -> None: ...


class CaptureError(RuntimeError):
    """A failed capture. CUDA may be unusable afterwards, so there is no falling back from it."""


class Capturer:
    """Captures graphs that share their scratch memory and are dropped together. Keep it for as long as they live.

    It has a stream to itself. Destroying a graph frees the cuBLAS workspace of the stream that it was captured on,
    which every other graph from that stream still uses (PyTorch issue 193402).
    """

    def __init__(self, device: torch.device) -> None:
        # Copy lanes have the default priority, so they never share a stream with a capture.
        streams = (torch.cuda.Stream(device, priority=-1) for _ in range(_POOLED_STREAMS))
        stream = next((each for each in streams if each.cuda_stream not in _owners), None)
        if stream is None:
            raise RuntimeError("every stream already has graphs of its own")
        _owners[stream.cuda_stream] = self
        self._stream = stream
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Sequence[Graph]:
        """Runs `work` once as a warm-up, and again under capture. Returns its graphs in order."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # A failed capture is fatal, so the warm-up run first checks for host syncs.
            try:
                with _forbidding_waits():
                    work(lambda: None)
            finally:
                self._stream.synchronize()
            return self._capture(work)

    def _capture(self, work: Work) -> Sequence[Graph]:
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def split() -> None:
            graphs[-1].capture_end()
            begin()

        try:
            begin()
            work(split)
            graphs[-1].capture_end()
        except Exception as error:
            with suppress(Exception):
                graphs[-1].capture_end()
            raise CaptureError(
                f"CUDA error: a graph's capture failed: {cause_of(error)}; try cuda_graphs=false"
            ) from error
        return graphs


@contextmanager
def _forbidding_waits() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
