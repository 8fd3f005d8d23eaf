"""TOVA, token omission via attention (Oren et al., arXiv 2401.06104)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from harness.core.registry import register
from harness.eviction import Eviction

if TYPE_CHECKING:
    from torch import Tensor

    from harness.engine import LayerView


@register
@dataclass
class Tova(Eviction):
    """Keeps the KV entries to which the last token attends most, on average over all the heads of a layer."""

    name: ClassVar[str] = "tova"

    @property
    def observed(self) -> int:
        return 1

    def score(self, view: "LayerView") -> "Tensor":
        weights, held = view.by_kv_head(view.weights(1)[:, 0]), view.held
        # Under adakv the heads come to hold different tokens, so the weights are matched by position.
        places = view.positions.clamp(min=0).long()
        by_position = weights.new_zeros(len(weights), int(places.max()) + 1).scatter_add_(1, places, weights * held)
        return by_position.mean(dim=0)[places]

    def always_kept(self, layer: int, budget: int) -> tuple[int, int]:
        return 0, 1
