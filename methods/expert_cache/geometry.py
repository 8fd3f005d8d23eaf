"""The shape of a model's routed experts, and the slots that a cache rate gives them."""

from dataclasses import dataclass

from harness.core.errors import require


@dataclass(frozen=True)
class Geometry:
    layers: int  # MoE layers
    experts: int  # in each
    top_k: int = 1
    piece_bytes: tuple[int, ...] = (0,)  # an expert's tensors as the slow tier holds them; 0 where unknown
    slot_bytes: int = 0  # an expert as the fast tier holds it

    def slots(self, cache_rate: float) -> int:
        return round(cache_rate * self.layers * self.experts)

    def capacities(self, cache_rate: float, per_layer: bool) -> list[int]:
        """The slots of each layer's pool, or of the one pool that all share."""
        pools = self.layers if per_layer else 1
        each, left_over = divmod(self.slots(cache_rate), pools)
        least = pools / (self.layers * self.experts)
        whose = "a layer" if per_layer else "the cache"
        require(each, f"cache_rate={cache_rate:g} leaves {whose} without a slot: use {least:.4g} or more")
        return [each + (pool < left_over) for pool in range(pools)]
