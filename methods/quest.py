"""Quest (Tang et al., arXiv 2406.10774)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from harness.core.errors import require
from harness.core.method import Method, Seam
from harness.core.models import ModelFacts
from harness.core.paging import PAGE
from harness.core.registry import register
from harness.core.workload import Workload

if TYPE_CHECKING:
    from harness.engine import Runtime

_DEFAULT_BUDGET = 2048


@register
@dataclass
class Quest(Method):
    """Keeps the whole KV cache, and reads only the `kv_budget` entries' worth of pages that best match each query."""

    name: ClassVar[str] = "quest"
    seams: ClassVar = frozenset({Seam.SELECT})

    dense_layers: int = 2  # Number of first layers that read the whole cache.
    # Feed the question one token at a time through sparse attention, as the authors' evaluation does. Otherwise the
    # whole prompt is prefilled exactly, and the first output token is the baseline's.
    decodes_question: bool = False

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        require(self.dense_layers >= 0, f"quest.dense_layers must be 0 or more, not {self.dense_layers}")
        require(workload.kv_fraction is None, "quest reads a fixed number of pages: give kv_budget, not kv_fraction")
        require(_budget(workload) >= 2 * PAGE, f"quest needs a kv_budget of at least two pages, which is {2 * PAGE}")

    def columns(self, workload: Workload) -> dict[str, Any]:
        return super().columns(workload) | {"kv_budget": _budget(workload)}

    def start(self, job: Any) -> "Runtime":
        import torch

        from harness.engine import PageSelector, Row

        knobs = self

        class KeyBounds(PageSelector):
            pages = _budget(job.point.workload) // PAGE
            dense_layers = knobs.dense_layers

            def dense_tokens(self, row: Row) -> int:
                has_question = knobs.decodes_question and row.request.context_length
                return row.request.context_length if has_question else len(row.request.prompt)

            def summarise(self, keys: torch.Tensor) -> torch.Tensor:
                return torch.cat([keys.amax(dim=2), keys.amin(dim=2)], dim=2)

            def score(self, layer: int, queries: torch.Tensor, summaries: torch.Tensor) -> torch.Tensor:
                """An upper bound on any logit in the page, over the query heads that share it."""
                by_sign = torch.cat([queries.clamp(min=0), queries.clamp(max=0)], dim=3)
                return (by_sign @ summaries.mT).amax(dim=2)

        return KeyBounds()


def _budget(workload: Workload) -> int:
    return workload.kv_budget or _DEFAULT_BUDGET
