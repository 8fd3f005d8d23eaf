"""Chooses the figures for what was swept."""

import re
from collections import Counter
from collections.abc import Iterator

from matplotlib.figure import Figure

from harness.report.chart import Chart, draw, specify, telling_measures
from harness.report.pareto import draw_frontier, is_contested
from harness.report.view import View, Workload, grouped, is_number
from harness.results.display import determines
from harness.results.measures import Row

_MOST_FRONTIERS, _MOST_CURVES = 8, 16
_NO_AXES = ("seed", "repeats")  # their order means nothing


def figures(view: View) -> Iterator[tuple[str, Figure]]:
    """Frontiers, curves over each numeric setting, and a list of the points if the curves leave some out."""
    uses: Counter[str] = Counter()
    for words, figure in _figures(view):
        name = file_name(words)
        uses[name.lower()] += 1
        yield name if uses[name.lower()] == 1 else f"{name}~{uses[name.lower()]}", figure


def file_name(words: list[str]) -> str:
    return re.sub(r"[^\w.+]+", "-", "-".join(words)).strip(".-")[:100]


def main_axis(view: View, taken: list[str]) -> str | None:
    """The numeric setting with most values among those that every point has, if there is one."""
    names = [name for name in view.swept(view.subjects) if name not in (*taken, *_NO_AXES)]
    numeric = [name for name in names if all(is_number(row[name]) for row in view.subjects)]
    return next(iter(view.table.by), None) or max(
        numeric, key=lambda name: len(view.table.distinct(name)), default=None
    )


def left_out(view: View) -> str | None:
    more = max(len(_contested(view)) - _MOST_FRONTIERS, 0) + max(len(_curves(view)) - _MOST_CURVES, 0)
    return f"{more} more figures are left out: choose points with --where" if more else None


def _figures(view: View) -> Iterator[tuple[list[str], Figure]]:
    for workload in _contested(view)[:_MOST_FRONTIERS]:
        yield ["frontier", workload.distinction], draw_frontier(view, workload)
    curves = _curves(view)[:_MOST_CURVES]
    several = len(grouped(view.subjects, ["dataset"])) > 1
    for chart in curves:
        first = chart.rows[0]
        words = [first["method"], *([first["dataset"]] if several else []), str(chart.x).rpartition(".")[2]]
        yield words, draw(view, chart)
    covered = {id(row) for chart in curves for row in chart.rows}
    if not telling_measures(view, view.subjects, None):
        return
    if view.table.by:
        yield view.table.by, draw(view, specify(view, view.subjects, view.table.by[0], [], [], []))
    elif len(covered) < len(view.subjects) or len(grouped(view.subjects, ["method"])) > 1:
        yield ["points"], draw(view, specify(view, view.subjects, None, [], [], []))


def _contested(view: View) -> list[Workload]:
    return [] if view.table.by else list(filter(is_contested, view.workloads()))


def _curves(view: View) -> list[Chart]:
    charts = []
    for family in [] if view.table.by else grouped(view.subjects, ["method", "dataset"]):
        axes: list[str] = []
        for x in view.swept(family):
            zipped = any(_move_together(family, x, other) for other in axes)
            if x not in _NO_AXES and not zipped and (rows := _on_curves(view, family, x)):
                axes.append(x)
                charts += [specify(view, rows, x, [], [], [])] if telling_measures(view, rows, x) else []
    return charts


def _on_curves(view: View, family: list[Row], x: str) -> list[Row]:
    """The points that have a neighbour along x. A union of grids sweeps x on only some of its points."""
    rows = [row for row in family if is_number(row[x])]
    xs = [row[x] for row in rows]
    others = [name for name in view.swept(rows) if not determines(xs, [row[name] for row in rows])]
    return [row for curve in grouped(rows, others) if len({row[x] for row in curve}) > 1 for row in curve]


def _move_together(rows: list[Row], one: str, other: str) -> bool:
    ones, others = [row[one] for row in rows], [row[other] for row in rows]
    return determines(ones, others) and determines(others, ones)
