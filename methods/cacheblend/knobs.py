"""CacheBlend's knobs and their checks."""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any

from harness.core.errors import require
from harness.core.method import Method
from harness.core.models import ModelFacts
from harness.core.workload import Workload


@dataclass
class Knobs(Method):
    # This share of the stored tokens is computed again in its new context; 1 is plain prefill.
    recompute_ratio: float = 0.15
    check_layer: int = 1  # Those tokens are chosen by how far their keys have moved in this layer, by squared distance.
    separator: str = "\n\n"  # This text stands between the documents in a sample's context. It is always computed.
    chunk_size: int = 512  # A longer document is stored in chunks of this many tokens.
    # Missing chunks are encoded before the request's clock starts, and that time is reported in `prepare_ms`. With
    # `false`, the first request that has a chunk computes it in place, and that KV is stored.
    precompute: bool = True
    budget_bytes: float = 8e9  # Beyond this many bytes, the chunks that were used least recently are dropped.

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        ratio, layers = self.recompute_ratio, model and model.layers
        require(0 <= ratio <= 1, f"cacheblend.recompute_ratio must be from 0 to 1, not {ratio}")
        require(self.check_layer >= 1, "cacheblend.check_layer must be at least 1: layer 0's keys ignore the context")
        require(not layers or self.check_layer < layers, f"cacheblend.check_layer must be below the {layers} layers")
        require(self.separator, "cacheblend.separator cannot be empty")
        require(self.chunk_size >= 1, f"cacheblend.chunk_size must be at least 1, not {self.chunk_size}")
        require(
            isfinite(self.budget_bytes) and self.budget_bytes >= 1,
            f"cacheblend.budget_bytes must be 1 or more, not {self.budget_bytes:g}",
        )

    def knobs(self) -> dict[str, Any]:
        return asdict(self) | {"budget_bytes": int(self.budget_bytes)}

    @property
    def carries_state(self) -> bool:
        return True
