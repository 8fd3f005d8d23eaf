"""Tables to figures and a page. `plot` and `frontier` take the DataFrame of `harness.load`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from harness.core.errors import require
from harness.report.chart import draw, specify
from harness.report.pareto import draw_frontier
from harness.report.view import View
from harness.results.table import Table

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["frontier", "plot"]


def plot(
    results: "pd.DataFrame",
    x: str | None = None,
    y: str | Sequence[str] = (),
    *,
    hue: str | Sequence[str] = (),
    facet: str | Sequence[str] = (),
    log: str | None = None,
) -> Figure:
    """A panel for each `y` against `x`; without `x`, a list of the points. `log` is "x", "y", "xy" or ""."""
    view = View(Table.from_frame(results))
    y, hue, facet = ([names] if isinstance(names, str) else list(names) for names in (y, hue, facet))
    return draw(view, specify(view, view.subjects, x, y, hue, facet, log))


def frontier(results: "pd.DataFrame") -> Figure:
    """Quality against bytes and against latency for one workload, with the settings that no other beats joined."""
    view = View(Table.from_frame(results))
    workloads = view.workloads()
    require(len(workloads) == 1, f"a frontier compares one workload, and these rows hold {len(workloads)}: filter them")
    return draw_frontier(view, workloads[0])
