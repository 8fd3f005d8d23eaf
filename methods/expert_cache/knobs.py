"""The expert cache's knobs."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from harness.errors import require, require_choice
from harness.method import Method, Seam, Timing
from harness.models import ModelFacts
from harness.point import Workload
from harness.registry import register
from methods.expert_cache.counts import size_figures
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.loaders import OffloadedExperts
from methods.expert_cache.policies import POLICIES

if TYPE_CHECKING:
    from harness.engine import ModelLoader, Runtime
    from harness.job import Job


@register
@dataclass
class ExpertCache(Method):
    """Keeps a share of a MoE model's experts in fast memory, and prefetches the rest (ProMoE)."""

    name: ClassVar[str] = "expert_cache"
    seams: ClassVar = frozenset({Seam.WEIGHTS})
    aliases: ClassVar = ("cache_rate",)
    self_check: ClassVar = {"cache_rate": 0.25}

    cache_rate: float = 0.5
    cache_policy: str = "lru"
    per_layer_cache: bool = True
    link_gbps: float | None = None
    num_predict_expert_per_layer: int | None = None
    early_preempt: bool | None = None
    reorder_experts: bool | None = None
    chunk_prefetch: bool = True
    demand_first: bool = True
    promote_hit_in_prefetch: bool = True
    cache_only: bool = False
    max_prefetch_layer_distance: int | None = None
    limit_layer_0_num_predict: int = -1
    layer_predict_interval: int | None = 1
    layer_predict_max_window: int | None = 2
    limit_layer_0_window: int | None = None

    @property
    def prefetches(self) -> bool:
        return self.num_predict_expert_per_layer != 0

    @property
    def overlaps(self) -> bool:
        return not self.cache_only and (self.prefetches or bool(self.early_preempt))

    @property
    def seconds_per_byte(self) -> float:
        return 8e-9 / self.link_gbps if self.link_gbps else 0.0

    def in_force(self) -> Self:
        switches: dict[str, Any] = {
            n: self.prefetches for n in ("early_preempt", "reorder_experts") if getattr(self, n) is None
        }
        return replace(self, **switches)

    def knobs(self) -> dict[str, Any]:
        return asdict(self.in_force())

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        require(0 < self.cache_rate <= 1, f"cache_rate must be above 0 and at most 1, not {self.cache_rate:g}")
        require_choice("expert_cache.cache_policy", self.cache_policy, POLICIES)
        if model is not None:
            require(model.experts, "expert_cache needs a mixture-of-experts model, and this one is dense: set method=")
            Geometry(model.layers or 1, model.experts).capacities(self.cache_rate, self.per_layer_cache)

    @property
    def lossless(self) -> bool:
        return True

    @property
    def timing(self) -> Timing:
        return "emulated" if self.link_gbps else "measured"

    @property
    def carries_state(self) -> bool:
        return True

    def loader(self) -> "ModelLoader":
        return OffloadedExperts()

    def start(self, job: "Job") -> "Runtime":
        from methods.expert_cache.runtime import CacheRuntime

        job.figures |= size_figures(job.engine.model.slow_tier.geometry, self.cache_rate)
        return CacheRuntime(job.engine, self)
