from dataclasses import dataclass
from typing import ClassVar

from harness import Method, Seam, register


@register
@dataclass
class HeavyHitters(Method):
    """H2O: after every token, each head keeps its newest entries and those that have received the most attention."""

    name = "heavy_hitters"
    seams = frozenset({Seam.KEEP})
    self_check: ClassVar = {"budget": 10**6}
    budget: int = 32
    recent: int = 8

    def start(self, job):
        from harness.engine import Keeper

        budget, recent = self.budget, self.recent

        class Heaviest(Keeper):
            every = 1
            tracks_attention = True

            def keep(self, view):
                if view.keys.shape[1] <= budget:
                    return None
                view.row.mark_active(True)
                scores = view.attention.clone()
                scores[:, -recent:] = float("inf")
                return scores.topk(budget).indices

        return Heaviest()
