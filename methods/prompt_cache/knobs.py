"""Prompt Cache's knobs and their checks."""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import TYPE_CHECKING, Any, ClassVar

from harness.core.errors import require, require_choice
from harness.core.method import Method, Seam
from harness.core.models import ModelFacts
from harness.core.registry import register
from harness.core.workload import Workload

if TYPE_CHECKING:
    from harness.engine import Runtime
    from harness.runner.job import Job


@register
@dataclass
class PromptCache(Method):
    """Encodes reusable text once and loads its KV into later requests (arXiv 2311.04934)."""

    name: ClassVar[str] = "prompt_cache"
    seams: ClassVar[frozenset[Seam]] = frozenset({Seam.CONTEXT})

    store: str = "host"
    budget_bytes: float = 8e9  # a float, so that it can be typed as 8e9
    directory: str | None = None  # for store=disk: a folder that outlives the point
    precompute: bool = True  # encode before the request's clock starts, as the paper does; if not, at first use
    encoding: str = "joint"  # of a PML schema

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        require_choice("prompt_cache.store", self.store, ("device", "host", "disk"))
        require_choice("prompt_cache.encoding", self.encoding, ("joint", "isolated"))
        require(
            isfinite(self.budget_bytes) and self.budget_bytes >= 1,
            f"prompt_cache.budget_bytes must be 1 or more, not {self.budget_bytes:g}",
        )
        require(self.store == "disk" or not self.directory, "prompt_cache.directory needs prompt_cache.store=disk")
        require(
            self.precompute or not self.directory,
            "prompt_cache.directory needs prompt_cache.precompute=true, or times would depend on earlier runs",
        )
        for other in others:
            require(
                self.store != "device" or Seam.TRANSPORT not in other.seams,
                f"what {other.name} packs is kept on the host or on disk: prompt_cache.store cannot be device",
            )

    def knobs(self) -> dict[str, Any]:
        knobs = asdict(self) | {"budget_bytes": int(self.budget_bytes)}
        return {name: value for name, value in knobs.items() if value is not None}

    @property
    def carries_state(self) -> bool:
        return True

    def start(self, job: "Job") -> "Runtime":
        from methods.prompt_cache.runtime import CachedContext

        return CachedContext(self, job)
