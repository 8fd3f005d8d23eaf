"""What the engine and the methods need of a device. cpu/ and cuda/ hold all that differs between them."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F

from harness.core.errors import UserError, require_choice
from harness.engine.attention import Attention
from harness.engine.forward.runner import GraphCounts, ModelRunner
from harness.engine.kv.block import KVShape
from harness.engine.model.experts import ExpertLayer
from harness.engine.model.specs import DecoderSpec, NotNative
from harness.engine.passes import AttentionLayer
from harness.engine.self_check import cause_of

if TYPE_CHECKING:
    from harness.engine.forward.dummy import DummyRuns
    from harness.engine.forward.native import DecoderKernels


class Fence:
    """Marks the work queued so far, like a CUDA event. This base class is for the CPU, where work is already done."""

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """Blocks the calling thread, without holding the GIL."""


class CopyLane:
    """Copies that overlap computation, like a CUDA copy stream. This base class copies in the calling thread."""

    queues = False  # whether `copy` returns at once, and the device then makes the copies in their order

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence | None = None) -> Fence:
        """Starts once `after` has passed. Both tensors must stay alive until the returned fence has."""
        target.copy_(source)
        return Fence()


@dataclass
class Peak:
    bytes: int = 0


@dataclass(frozen=True)
class Fallback:
    """A fast path that failed its check on this device, so that a slower one runs."""

    kernel: str
    cause: str
    traceback: str
    for_point: bool = False  # whether it lasts only for the point, and not for the loaded model


class Device:
    """`Device("cpu")` is the CPU. `Device("cuda")` is the first visible GPU, or with `spread` all of them."""

    _kinds: ClassVar[dict[str, type["Device"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            Device._kinds[kind] = cls

    def __new__(cls, *arguments: Any, **named: Any) -> "Device":
        if cls is Device:
            kind = arguments[0] if arguments else named.get("kind", "cpu")
            require_choice("device", kind, cls._kinds)
            return super().__new__(cls._kinds[kind])
        return super().__new__(cls)

    def __init__(self, kind: str = "cpu", spread: bool = False) -> None:
        self.kind = kind
        self.gpus: list[torch.device] = []
        self.torch = torch.device("cpu")
        self.uses_graphs = True  # where the device has them
        self.graph_counts = GraphCounts()  # over all its engines, so that a drafter's passes count too
        self.fallbacks: list[Fallback] = []

    def fall_back(self, kernel: str, effect: str, error: Exception, for_point: bool = False) -> None:
        """Records that a fast path failed its check."""
        self.now()  # raises if the error has left CUDA unusable
        cause = cause_of(error)
        if os.environ.get("HARNESS_STRICT_KERNELS") == "1":
            raise UserError(f"HARNESS_STRICT_KERNELS=1, and {effect}: {cause}") from error
        trace = "".join(traceback.format_exception(error))
        self.fallbacks.append(Fallback(kernel, cause, trace, for_point))
        print(f"{trace}note: {effect}: {cause}", file=sys.stderr)

    # Time and ordering

    def now(self) -> float:
        """The time after a sync of the compute stream. Copy lanes are not synced, which would undo their overlap."""
        return time.perf_counter()

    def fence(self) -> Fence:
        """Marks the computation queued so far."""
        return Fence()

    def copy_lane(self) -> CopyLane:
        return CopyLane()

    # Memory

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory, pinned where there is a GPU to copy to."""
        return torch.empty(tuple(shape), dtype=dtype)

    def weight_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Device memory for weights, allocated as the model's own weights are."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.torch)

    def release(self) -> None:
        """Hands freed memory back to the system, so that it is not counted in a later peak."""
        gc.collect()
        self.trim_heap()

    def end_point(self) -> None:
        """Frees what was set up for one point's methods."""

    def trim_heap(self) -> None:
        """The part of `release` that is quick enough to do before each batch."""

    def peak_memory(self) -> AbstractContextManager[Peak]:
        """The most memory in use while the context lasts."""
        raise NotImplementedError

    # Computation

    def optimise(self, model: torch.nn.Module, keeps_parameters: bool = False) -> None:
        """Replaces the model's modules by faster ones. With `keeps_parameters`, only those that are quantised."""

    def narrow_experts(self, layer: ExpertLayer) -> None:
        """Stores the layer's experts in a narrower dtype, if that loses nothing and `run_experts` can read it."""

    def decoder_kernels(self, spec: DecoderSpec) -> "DecoderKernels":
        raise NotNative(f"it has no kernels for device={self.kind}")

    def attention(self, shapes: Sequence[KVShape], dtype: torch.dtype, layers: Sequence[AttentionLayer]) -> Attention:
        return Attention()

    def linear(self, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`F.linear` for weights that `optimise` skips, such as experts', which must match resident or offloaded."""
        return F.linear(states, weight, bias)

    def expert_dtype(self, layer: ExpertLayer, stored: torch.dtype) -> torch.dtype:
        """The dtype to keep experts in: the checkpoint's `stored` if `run_experts` can read it, or else the model's."""
        return layer.dtype

    def run_experts(
        self,
        layer: ExpertLayer,
        hidden: torch.Tensor,
        topk_ids: torch.Tensor,
        stacks: Mapping[str, torch.Tensor],
        slots: torch.Tensor | None,
        outputs: torch.Tensor,
    ) -> bool:
        """Fills `outputs`, [tokens, k, size], with each token's chosen experts' results. False if it has no such call.

        `stacks` has a row for each slot. `slots`, on the host, has each expert's slot, or -1 for one that is not to
        run now. Without it, an expert's slot is its own number.
        """
        return False

    def with_graphs(self, runner: ModelRunner, dummy_runs: "DummyRuns") -> ModelRunner:
        """The runner, wrapped so that small passes are replayed from graphs, if the device has them."""
        return runner
