"""Whether an absent expert is copied or is computed where it lies, in the slow tier (Fiddler, arXiv 2402.07033)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

ON_MISS = ("load", "compute", "auto")
# Whether an absent expert that this many tokens chose is computed in the slow tier.
MissRule = Callable[[int], bool]


@dataclass(frozen=True)
class MissCosts:
    """The measured seconds that one expert takes for each of these ascending numbers of tokens."""

    tokens: list[int]
    slow_s: list[float]  # in the slow tier, with the tokens' way there and back
    fast_s: list[float]  # in a slot

    def in_slow_tier(self, tokens: int) -> float:
        return self._at(tokens, self.slow_s)

    def in_slot(self, tokens: int) -> float:
        return self._at(tokens, self.fast_s)

    def _at(self, tokens: int, seconds: list[float]) -> float:
        """Past the last measurement, time is in proportion to the tokens."""
        return float(np.interp(tokens, self.tokens, seconds)) * max(tokens / self.tokens[-1], 1)


def miss_rule(on_miss: str, costs: MissCosts | None, copy_s: float) -> MissRule | None:
    """None if every absent expert is copied. `copy_s` is the time to copy one."""
    if on_miss != "auto":
        return (lambda tokens: True) if on_miss == "compute" else None
    assert costs is not None
    return cache(lambda tokens: costs.in_slow_tier(tokens) < copy_s + costs.in_slot(tokens))
