"""How a point loads its model. Points with equal loaders share a load, and planning reads them without torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from harness.engine import Device, ModelSource


@dataclass(frozen=True)
class OffloadedExperts:
    bits: int | None = None

    def __call__(self, source: "ModelSource", device: "Device") -> "PreTrainedModel":
        from methods.expert_cache.weights.slow_tier import load_offloaded

        return load_offloaded(source, device, self.bits)


@dataclass(frozen=True)
class OffloadedLayers:
    cache_rate: float

    def __call__(self, source: "ModelSource", device: "Device") -> "PreTrainedModel":
        from methods.expert_cache.runtime.layer_offload import load_with_accelerate

        return load_with_accelerate(source, device, self.cache_rate)
