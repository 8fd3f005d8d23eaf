from dataclasses import dataclass
from typing import ClassVar

from harness import Method, Seam, register


@register
@dataclass
class WeightedValues(Method):
    """Scores an entry by its attention times its value's norm. The heads of a layer compete for one budget."""

    name = "weighted_values"
    seams = frozenset({Seam.KEEP})
    self_check: ClassVar = {"share": 1.0}
    share: float = 0.25
    window: int = 8

    def start(self, job):
        from harness.engine import Keeper

        share, window = self.share, self.window

        class Weighted(Keeper):
            observed = window

            def keep(self, view):
                heads = len(view.keys)
                attention = view.weights(window).sum(dim=1).unflatten(0, (heads, -1)).mean(dim=1)
                scores = attention * view.values.norm(dim=-1)
                best = scores.flatten().topk(int(share * scores.numel())).indices
                kept = view.held.new_zeros(scores.numel()).index_fill_(0, best, True)
                view.row.mark_active(True)
                return kept.view(heads, -1)

        return Weighted()
