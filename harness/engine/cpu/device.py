"""The CPU as a device."""

import ctypes
import platform
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch

from harness.core.errors import UserError
from harness.engine.attention import Attention
from harness.engine.cpu import experts, huge_pages
from harness.engine.cpu.attention import NativeAttention
from harness.engine.cpu.copies import StreamingLane
from harness.engine.cpu.decoder import CpuDecoder
from harness.engine.cpu.linear import plain_linear, prepack_linears
from harness.engine.cpu.memory import private_bytes
from harness.engine.cpu.norms import NativeNorm
from harness.engine.device import CopyLane, Device, Peak
from harness.engine.kv.block import KVShape
from harness.engine.model.experts import ExpertLayer, expert_layers
from harness.engine.model.norms import fuse_norms
from harness.engine.model.specs import DecoderSpec
from harness.engine.passes import AttentionLayer
from harness.engine.self_check import check_attention

_MEMORY_POLL_S = 0.02
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_checked_builds: set[tuple[KVShape, torch.dtype]] = set()


class CpuDevice(Device, kind="cpu"):
    def __init__(self, kind: str = "cpu", spread: bool = False) -> None:
        super().__init__(kind, spread)
        if _GLIBC:
            # Otherwise each layer's activations go back to the system, and are faulted in again by the next.
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 30)

    def copy_lane(self) -> CopyLane:
        return StreamingLane()

    def weight_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return huge_pages.empty(shape, dtype)

    def trim_heap(self) -> None:
        if _GLIBC:
            _GLIBC.malloc_trim(0)

    @contextmanager
    def peak_memory(self) -> Iterator[Peak]:
        """The process's private memory. The kernel's own high-water mark counts mapped files, so it cannot serve."""
        peak = Peak()
        process = psutil.Process()
        ended = threading.Event()

        def read() -> None:
            peak.bytes = max(peak.bytes, private_bytes(process))

        def poll() -> None:
            while not ended.wait(_MEMORY_POLL_S):
                read()

        poller = threading.Thread(target=poll, daemon=True)
        poller.start()
        try:
            yield peak
        finally:
            ended.set()
            poller.join()
            read()

    def optimise(self, model: torch.nn.Module, keeps_parameters: bool = False) -> None:
        prepack_linears(model, only_codes=keeps_parameters)
        if not keeps_parameters:
            fuse_norms(model, NativeNorm)
            for layer in expert_layers(model):
                self.narrow_experts(layer)

    narrow_experts = staticmethod(experts.narrow_experts)

    def decoder_kernels(self, spec: DecoderSpec) -> CpuDecoder:
        return CpuDecoder(spec)

    def attention(self, shapes: Sequence[KVShape], dtype: torch.dtype, layers: Sequence[AttentionLayer]) -> Attention:
        """The native kernels, if they match the reference as this compiler has built them for this processor."""
        try:
            attention = NativeAttention(shapes, dtype)
        except UserError as error:
            print(f"note: attention will run much more slowly: {error}", file=sys.stderr)
            return Attention()
        builds = {(shape, dtype) for shape in shapes}
        if not builds <= _checked_builds:
            try:
                check_attention(attention, shapes, dtype, layers)
            except RuntimeError as error:
                self.fall_back("paged attention", "attention will run much more slowly", error)
                return Attention()
            _checked_builds.update(builds)
        return attention

    def linear(self, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return plain_linear(states, weight, bias)

    def expert_dtype(self, layer: ExpertLayer, stored: torch.dtype) -> torch.dtype:
        return stored if layer.dtype == torch.float32 and experts.kernel_for(layer, stored) else layer.dtype

    run_experts = staticmethod(experts.run_experts)
