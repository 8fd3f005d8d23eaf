"""NVIDIA GPUs as a device."""

import sys
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch

from harness.core.errors import UserError, require
from harness.engine.attention import Attention
from harness.engine.cuda.capture import Capturer
from harness.engine.device import CopyLane, Device, Fence, Peak
from harness.engine.forward.dummy import DummyRuns
from harness.engine.forward.native import DecoderKernels
from harness.engine.forward.runner import ModelRunner
from harness.engine.kv.block import KVShape
from harness.engine.model.codes import Codes
from harness.engine.model.experts import ExpertLayer
from harness.engine.model.norms import FusedNorm, fuse_norms
from harness.engine.model.specs import DecoderSpec, NotNative
from harness.engine.passes import AttentionLayer
from harness.engine.self_check import cause_of, check_attention, check_moves

if TYPE_CHECKING:
    from harness.engine.cuda.graphs import GraphRunner


class StreamFence(Fence):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.event = stream.record_event()

    def done(self) -> bool:
        return self.event.query()

    def wait(self) -> None:
        self.event.synchronize()


class StreamLane(CopyLane):
    """Copies on a stream of its own."""

    queues = True

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        if isinstance(after, StreamFence):
            self._stream.wait_event(after.event)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return StreamFence(self._stream)


class CudaDevice(Device, kind="cuda"):
    def __init__(self, kind: str = "cuda", spread: bool = False) -> None:
        require(torch.cuda.is_available(), "device=cuda, but torch sees no GPU: `harness doctor` says why")
        super().__init__(kind, spread)
        self.gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() if spread else 1)]
        self.torch = self.gpus[0]
        properties = [torch.cuda.get_device_properties(gpu) for gpu in self.gpus]
        for gpu, facts in zip(self.gpus, properties, strict=True):
            _require_kernels_for(gpu, facts)
        self.processors = properties[0].multi_processor_count
        self.has_bfloat16 = all(facts.major >= 8 for facts in properties)
        self.has_flash = self.has_bfloat16 and torch.backends.cuda.is_flash_attention_available()  # both need sm_80
        self._grouped: dict[Hashable, bool] = {}
        self._graph_runners: WeakSet[GraphRunner] = WeakSet()
        # On Hopper torch prefers cuDNN's attention, which builds a plan for each new length and keeps it. The
        # baseline, which runs first, would pay for that at every token, and the methods after it would not.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def now(self) -> float:
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return time.perf_counter()

    def fence(self) -> Fence:
        return StreamFence(torch.cuda.current_stream(self.torch))

    def copy_lane(self) -> CopyLane:
        return StreamLane(self.torch)

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype, pin_memory=True)

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    @contextmanager
    def peak_memory(self) -> Iterator[Peak]:
        """torch's peak of allocated bytes, summed over the GPUs."""
        peak = Peak()
        for gpu in self.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        yield peak
        peak.bytes = sum(torch.cuda.max_memory_allocated(gpu) for gpu in self.gpus)

    def optimise(self, model: torch.nn.Module, keeps_parameters: bool = False) -> None:
        if not keeps_parameters:
            fuse_norms(model, FusedNorm)
        try:
            from harness.engine.cuda.coded_product import serve_quantised_linears

            serve_quantised_linears(model)
        except Exception as error:
            self.fall_back("quantised product", "quantised weights will be expanded at each use", error)

    def decoder_kernels(self, spec: DecoderSpec) -> DecoderKernels:
        try:
            from harness.engine.cuda import block_kernels
            from harness.engine.cuda.decoder import CudaDecoder

            block_kernels.check(spec.embed_tokens.weight)
        except Exception as error:
            self.fall_back("fused layers", "layers will run through transformers' modules", error)
            raise NotNative(f"its Triton kernels fail on this GPU: {cause_of(error)}") from error
        return CudaDecoder(spec)

    def attention(self, shapes: Sequence[KVShape], dtype: torch.dtype, layers: Sequence[AttentionLayer]) -> Attention:
        """The fastest attention back end that matches the reference on this GPU, checked on random input."""
        if dtype == torch.bfloat16 and not self.has_bfloat16:
            print("note: this GPU only emulates bfloat16, slowly: set dtype=float16", file=sys.stderr)
        for has_flash in (True, False) if self.has_flash else (False,):
            try:
                from harness.engine.cuda.attention import PagedAttention  # Triton comes only with torch's GPU builds

                attention = PagedAttention(shapes, dtype, layers, self.processors, has_flash)
                check_attention(attention, shapes, dtype, layers)
                check_moves(attention, shapes, dtype)
                return attention
            except Exception as error:  # Triton's compiler and torch raise many kinds
                if has_flash:
                    self.fall_back("flash", "attention will run without flash", error)
                else:
                    self.fall_back("paged attention", "attention will run much more slowly", error)
        return Attention()

    def run_experts(
        self,
        layer: ExpertLayer,
        hidden: torch.Tensor,
        topk_ids: torch.Tensor,
        stacks: Mapping[str, torch.Tensor],
        slots: torch.Tensor | None,
        outputs: torch.Tensor,
    ) -> bool:
        slot = 0 if slots is None else int(slots.max())
        if slot < 0 or any(stack.dtype != hidden.dtype for stack in stacks.values()):
            return False
        if not self._groups_experts(layer, stacks, slot, topk_ids.shape[1]):
            return False
        from harness.engine.cuda import experts

        experts.run(layer, hidden, topk_ids, stacks, slots, outputs)
        return True

    def _groups_experts(self, layer: ExpertLayer, stacks: Mapping[str, torch.Tensor], slot: int, top_k: int) -> bool:
        """Whether the grouped GEMM matches torch. Each kind of layer is checked once, during warm-up."""
        layouts = ((stack.device, stack.dtype, stack.shape[1:], _arrangement(stack)) for stack in stacks.values())
        if (kind := (layer.count, top_k, *layouts)) not in self._grouped:
            try:
                from harness.engine.cuda import experts

                experts.check(layer, stacks, slot, top_k)
                self._grouped[kind] = True
            except Exception as error:
                self.fall_back("grouped experts", "experts will run one at a time", error)
                self._grouped[kind] = False
        return self._grouped[kind]

    def with_graphs(self, runner: ModelRunner, dummy_runs: DummyRuns) -> ModelRunner:
        if type(dummy_runs.attention) is Attention or len(self.gpus) > 1:
            return runner
        from harness.engine.cuda.graphs import GraphRunner

        graphs = GraphRunner(runner, dummy_runs, self)
        self._graph_runners.add(graphs)
        return graphs

    def capturer(self) -> Capturer:
        return Capturer(self.torch)

    def end_point(self) -> None:
        for runner in self._graph_runners:
            runner.drop_method_graphs()
        self.fallbacks = [fallback for fallback in self.fallbacks if not fallback.for_point]


def _arrangement(stack: torch.Tensor | Codes) -> Hashable:
    return stack.format if isinstance(stack, Codes) else stack.stride()[1:]


def _require_kernels_for(gpu: torch.device, facts: Any) -> None:
    try:
        torch.ones(1, device=gpu).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise UserError(f"the {facts.name} cannot be used: {cause_of(error)}") from error
        raise UserError(
            f"this build of torch has no kernels for the {facts.name} (sm_{facts.major}{facts.minor}), only for "
            f"{', '.join(torch.cuda.get_arch_list())}: install one that has (docs/gpu.md says how), or set device=cpu"
        ) from error
