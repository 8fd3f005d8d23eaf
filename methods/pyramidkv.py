"""PyramidKV (Cai et al., arXiv 2406.02069)."""

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

from harness.core.errors import require
from harness.core.registry import register
from harness.eviction import Eviction

if TYPE_CHECKING:
    from torch import Tensor

    from harness.engine import LayerView


@register
@dataclass
class PyramidKV(Eviction):
    """SnapKV's votes, with a budget that falls in a straight line from the first layer to the last."""

    name: ClassVar[str] = "pyramidkv"
    keeps_evenly: ClassVar[bool] = False
    follows_windows: ClassVar[bool] = True

    window_size: int = 64  # This many of the last tokens vote, and always stay.
    kernel_size: int = 5  # The votes are averaged over this many neighbouring entries, an odd number.
    beta: float = 20  # The last layer gets the mean budget divided by this.

    def check_knobs(self) -> None:
        self.require_at_least(1, "window_size", "kernel_size", "beta")
        require(self.kernel_size % 2, f"pyramidkv.kernel_size must be odd, not {self.kernel_size}")

    @property
    def observed(self) -> int:
        return self.window_size

    def score(self, view: "LayerView") -> "Tensor":
        return view.by_kv_head(view.votes(self.window_size, self.kernel_size))

    def always_kept(self, layer: int, budget: int) -> tuple[int, int]:
        return 0, self.window_size

    def layer_budget(self, allowance: Fraction, length: int, layer: int, layers: int) -> int:
        """Where the last layer could not hold the window, all layers get the same, as in kvpress."""
        first = min(2 * allowance - allowance / Fraction(self.beta), Fraction(length - self.window_size))
        last = 2 * allowance - first
        if layers == 1 or not first >= last >= self.window_size:
            return max(round(allowance), 1)
        return round(first - (first - last) * layer / (layers - 1))
