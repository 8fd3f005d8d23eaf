"""One panel of a chart: its series, their intervals and their baselines."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes

from harness.report import style
from harness.report.view import View, grouped, is_number
from harness.results.columns import bounds, caption
from harness.results.display import brief
from harness.results.measures import Row

BASELINE_STYLE: style.Look = {"color": style.BASELINE_COLOUR, "linestyle": "--", "linewidth": 1.1}
_UNJOINED: style.Look = {"linestyle": "none"}
_MOST_TICKS = 10


@dataclass(frozen=True)
class Series:
    rows: list[Row]
    style: style.Look
    workload: tuple[Any, ...] = ()  # series with equal values here share their baselines


def draw_numeric(axes: Axes, view: View, series: list[Series], x: str, y: str, log: str | None) -> None:
    drawn = _having(series, x, y)
    for one in drawn:
        rows = sorted(one.rows, key=lambda row: row[x])
        # A line through points that differ in several settings would suggest a path that does not exist.
        joined = x in view.settings or len(view.swept(rows)) == 1
        style.draw_points(axes, rows, x, y, one.style | ({} if joined else _UNJOINED))
    heights = _draw_baselines(axes, view, drawn, x, y, places=None)
    xs = sorted({row[x] for one in drawn for row in one.rows})
    few_settings = x in view.settings and len(xs) <= _MOST_TICKS
    style.number_axis(axes.xaxis, x, xs, "x" in log if log is not None else _geometric(xs) if few_settings else None)
    if few_settings:
        axes.set_xticks(xs)
        axes.set_xticks([], minor=True)
    heights += [row[y] for one in drawn for row in one.rows]
    style.number_axis(axes.yaxis, y, heights, None if log is None else "y" in log)


def draw_categories(axes: Axes, view: View, series: list[Series], x: str, y: str, log: str | None) -> None:
    values = [rows[0][x] for rows in grouped((row for one in series for row in one.rows), [x])]
    places = {value: place for place, value in enumerate(values)}
    step = min(0.8 / len(series), 0.15)
    for index, one in enumerate(series):
        rows, shift = [row for row in one.rows if row[y] is not None], (index - (len(series) - 1) / 2) * step
        style.draw_points(axes, [row | {x: places[row[x]] + shift} for row in rows], x, y, one.style | _UNJOINED)
    drawn = _having(series, y)
    heights = _draw_baselines(axes, view, drawn, x, y, places) + [row[y] for one in drawn for row in one.rows]
    texts = ["unset" if value is None else style.literal(brief(value)) for value in values]
    slanted = max(map(len, texts)) * len(texts) > 40
    axes.set_xticks(range(len(texts)), texts, rotation=30 * slanted, ha="right" if slanted else "center")
    axes.set_xlim(-0.5, len(texts) - 0.5)
    axes.set_xlabel(style.literal(caption(x)), fontsize=9)
    axes.grid(visible=False, axis="x")
    for place in range(1, len(texts), 2):
        axes.axvspan(place - 0.5, place + 0.5, color="#F4F6F8", linewidth=0, zorder=0)
    style.number_axis(axes.yaxis, y, heights, None if log is None else "y" in log)


def draw_list(axes: Axes, view: View, series: list[Series], y: str, log: str | None) -> None:
    """Each series is one point on a line of its own, the first at the top."""
    values = []
    for place, one in enumerate(series):
        if one.rows[0][y] is not None:
            style.draw_points(axes, [one.rows[0] | {"": place}], y, "", one.style | _UNJOINED)
            values.append(one.rows[0][y])
    baseline = view.baseline(series[0].rows[0])
    if baseline and baseline[y] is not None:
        axes.axvline(baseline[y], **BASELINE_STYLE)
        _band(axes.axvspan, baseline, y)
        values.append(baseline[y])
    axes.set_ylim(len(series) - 0.5, -0.5)
    axes.set_yticks(range(len(series)), [""] * len(series))
    axes.locator_params(axis="x", nbins=5)
    style.number_axis(axes.xaxis, y, values, None if log is None else "y" in log)


def _draw_baselines(
    axes: Axes, view: View, series: list[Series], x: str, y: str, places: dict[Any, int] | None
) -> list[float]:
    """A level line or, where x changes the workload, a curve. Series with baselines of their own lend their colour."""
    traces: dict[tuple[Any, ...], tuple[str, dict[Any, Row]]] = {}
    for one in series:
        for row in one.rows:
            if (baseline := view.baseline(row)) and baseline[y] is not None:
                traces.setdefault(one.workload, (one.style["color"], {}))[1][row[x]] = baseline
    for colour, trace in traces.values():
        look: style.Look = BASELINE_STYLE | ({"color": colour} if len(traces) > 1 else {})
        baselines = list(trace.values())
        if len(set(map(id, baselines))) == 1:
            axes.axhline(baselines[0][y], **look)
            _band(axes.axhspan, baselines[0], y)
        elif places is None:
            style.draw_points(axes, [trace[value] | {x: value} for value in sorted(trace)], x, y, look)
        else:
            for value, row in trace.items():
                axes.plot([places[value] - 0.45, places[value] + 0.45], [row[y]] * 2, **look)
    return [row[y] for _, trace in traces.values() for row in trace.values()]


def _band(span: Any, baseline: Row, name: str) -> None:
    low, high = (baseline.get(bound) for bound in bounds(name))
    if low is not None and high is not None:
        span(low, high, color=style.BASELINE_COLOUR, alpha=0.07, linewidth=0)


def _having(series: list[Series], *names: str) -> list[Series]:
    kept = [[row for row in one.rows if all(is_number(row[name]) for name in names)] for one in series]
    return [replace(one, rows=rows) for rows, one in zip(kept, series, strict=True) if rows]


def _geometric(values: list[float]) -> bool:
    """Whether these settings are more evenly spaced on a logarithmic axis."""
    if len(values) < 3 or values[0] <= 0 or values[-1] < 8 * values[0]:
        return False
    gaps = [after - before for before, after in pairwise(values)]
    return max(gaps) >= 3 * min(gaps)
