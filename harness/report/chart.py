"""A chart: measures against one setting, split into series and panels so that no two points are averaged."""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from matplotlib.figure import Figure

from harness.core.errors import require, require_choice
from harness.report import panel, style
from harness.report.view import STORED_BYTES, View, describe, grouped, is_number, varies
from harness.results.columns import STANDARD_METRICS, bounds
from harness.results.display import determines, label
from harness.results.measures import Row

_MOST_SERIES, _MOST_PANELS, _MOST_LISTED = 12, 36, 40
_TIMES = ("ttft_ms", "tpot_ms")


@dataclass(frozen=True)
class Chart:
    rows: list[Row]
    x: str | None  # None lists the points, one below the other
    ys: list[str]
    hue: list[str]
    facet: list[str]
    log: str | None = None


def specify(
    view: View,
    rows: list[Row],
    x: str | None,
    ys: list[str],
    hue: list[str],
    facet: list[str],
    log: str | None = None,
) -> Chart:
    """Completes a choice of columns: a swept knob that it leaves out splits series, a workload key splits panels."""
    for name in filter(None, (x, *ys, *hue, *facet)):
        require_choice("column", name, view.table.columns)
    require(rows, "no point has finished, so there is nothing to draw")
    for name in filter(None, (x, *ys)):
        require(any(row[name] is not None for row in rows), f"column '{name}' is empty on every finished point")
    for name in ys:
        require(any(is_number(row[name]) for row in rows), f"column '{name}' holds no numbers, so it cannot be y")
    if x and (x in view.table.by or any(is_number(row[x]) for row in rows)):
        rows = [row for row in rows if row[x] is not None]
    hue, facet = list(hue), list(facet)
    others = [name for name in view.swept(rows) if name not in (x, *hue, *facet)]
    if hue:
        series = [tuple(row[name] for name in hue) for row in rows]
        others = [
            name for name in others if view.shares_baseline(name) or not determines(series, [row[name] for row in rows])
        ]
    if x in view.settings:
        others = [name for name in others if not _follows(rows, name, x)]
    elif x:
        # Against a measure, a knob that takes numbers is what moves a series along.
        others = [
            name for name in others if view.shares_baseline(name) or not any(is_number(row[name]) for row in rows)
        ]
    facet += filter(view.shares_baseline, others)
    spare = [name for name in others if name not in facet]
    while x and spare and len(grouped(rows, [*hue, *spare])) > _MOST_SERIES and len(hue) + len(spare) > 1:
        facet.append(spare.pop(0))
    if not x:
        facet += filter(view.shares_baseline, hue)
    facets = len(grouped(rows, facet))
    roomy = facets == 1 and (x or len(rows) <= _MOST_SERIES)
    ys = ys or telling_measures(view, rows, x)[: 9 if roomy else 4 if facets <= 6 else 2]
    require(ys, "these points hold no numbers to draw")
    return Chart(rows, x, ys, [*hue, *spare], facet, log)


def telling_measures(view: View, rows: list[Row], x: str | None) -> list[str]:
    """The measures that differ among these points and their baselines, the most telling first."""
    baselines = list(filter(None, map(view.baseline, rows)))
    own = [name for name in view.table.metrics if all(row[name] is None for row in baselines)]
    # A figure with a column for each of many parts, such as a count for each arm, would crowd out the rest.
    families = Counter(name.partition("_")[0] for name in own)
    pooled = [name for name in own if bounds(name)[0] in view.table.columns]
    always = ("tokens_per_s", "throughput_speedup") if x == "batch_size" else ()
    ranked = (*always, "score", "speedup", *_TIMES, STORED_BYTES, "kv_bytes", *STANDARD_METRICS, *pooled)
    ranked += (
        "peak_memory_bytes",
        "match_rate",
        *(name for name in own if baselines and families[name.partition("_")[0]] < 4),
    )

    apart = [name for name in view.swept(rows) if not _follows(rows, name, x)] if x in view.settings and x else []
    curves = [curve for curve in grouped(rows, apart) if len(curve) > 1] or [rows]
    several_methods = len(grouped(rows, ["method"])) > 1

    def tells(name: str) -> bool:
        values = [row.get(name) for row in rows]
        if name == x or sum(map(is_number, values)) < (len(rows) / 2 if several_methods else 1):
            return False
        if name in (*always, *_TIMES):
            return True
        if name in own or not baselines:
            return len(rows) == 1 or any(varies(row[name] for row in curve) for curve in curves)
        return any(varies([row[name], (view.baseline(row) or {}).get(name)]) for row in rows)

    return list(filter(tells, dict.fromkeys(ranked)))


def draw(view: View, chart: Chart) -> Figure:
    facets = grouped(chart.rows, chart.facet)
    shown = facets[: max(1, _MOST_PANELS // len(chart.ys))]
    notes = [f"The first {len(shown)} of {len(facets)} panels: choose with --where"] if shown != facets else []
    if chart.x is None:
        return _draw_lists(view, chart, shown, notes)
    looks: dict[int, style.Look] = {}
    legend = []
    for index, rows in enumerate(grouped(chart.rows, [*chart.hue, "timing"])):
        look = style.series_style(index, rows[0]["timing"])
        looks |= dict.fromkeys(map(id, rows), look)
        text = label(rows[0], chart.hue) if len({row["method"] for row in rows}) == 1 else describe(rows[0], chart.hue)
        legend.append(style.Entry(style.marked(text or "methods", rows[0]), look))
    cells = [(rows, y) for rows in shown for y in chart.ys]
    across = len(chart.ys) if len(shown) > 1 and len(chart.ys) > 1 else min(len(cells), 2 if len(cells) == 4 else 3)
    across *= 2 if len(cells) > 6 * across and across <= 3 else 1
    numeric = any(is_number(row[chart.x]) for row in chart.rows)
    slots = 0 if numeric else len(grouped(chart.rows, [chart.x])) * (len(legend) + 1)
    size = (min(max(3.7, slots * 0.1), 12), 2.9 if numeric else 3.3)
    figure, panels = style.sheet(
        (ceil(len(cells) / across), across),
        size if len(cells) > 1 else (max(size[0], 6), 3.9),
        view.title(chart.rows),
        legend[: 3 * _MOST_SERIES] + _baseline_entry(view, chart),
        style.footnote(view, chart.rows, *notes),
    )
    workload = [name for name in chart.hue if view.shares_baseline(name)]
    for axes, (rows, y) in zip(panels, cells, strict=False):
        series = [
            panel.Series(part, looks[id(part[0])], tuple(part[0][name] for name in workload))
            for part in grouped(rows, [*chart.hue, "timing"])
        ]
        (panel.draw_numeric if numeric else panel.draw_categories)(axes, view, series, chart.x, y, chart.log)
        style.panel_title(axes, describe(rows[0], chart.facet))
    for axes in panels[len(cells) :]:
        axes.remove()
    return figure


def _draw_lists(view: View, chart: Chart, facets: list[list[Row]], notes: list[str]) -> Figure:
    if any(len(rows) > _MOST_LISTED for rows in facets):
        notes = [*notes, f"The first {_MOST_LISTED} points of a panel: choose with --where"]
    facets = [rows[:_MOST_LISTED] for rows in facets]
    texts = {id(row): style.marked(label(row, chart.hue), row) for rows in facets for row in rows}
    across = min(len(chart.ys), 4 if len(chart.ys) in (4, 7, 8) else 3)
    deep = ceil(len(chart.ys) / across)
    figure, panels = style.sheet(
        (len(facets) * deep, across),
        (2.8, 0.9 + 0.25 * bool(chart.facet) + 0.22 * max(map(len, facets))),
        view.title(chart.rows),
        _baseline_entry(view, chart),
        style.footnote(view, chart.rows, *notes),
        margin=0.068 * max(map(len, texts.values())),
    )
    methods = sorted({row["method"] for row in chart.rows})
    for place, axes in enumerate(panels):
        rows, column = facets[place // (deep * across)], place % (deep * across)
        if column >= len(chart.ys):
            axes.remove()
            continue
        series = [panel.Series([row], style.series_style(methods.index(row["method"]), row["timing"])) for row in rows]
        panel.draw_list(axes, view, series, chart.ys[column], chart.log)
        style.panel_title(axes, describe(rows[0], chart.facet), width=32)
        if column % across == 0:
            axes.set_yticklabels([style.literal(texts[id(row)]) for row in rows])
    return figure


def _follows(rows: list[Row], name: str, x: str) -> bool:
    """Whether the setting was zipped with x, so that it adds nothing to split by."""
    return name not in ("model", "dataset", "method") and determines(
        [row[x] for row in rows], [row[name] for row in rows]
    )


def _baseline_entry(view: View, chart: Chart) -> list[style.Entry]:
    drawn = any(baseline[y] is not None for baseline in filter(None, map(view.baseline, chart.rows)) for y in chart.ys)
    return [style.Entry("baseline", panel.BASELINE_STYLE)] if drawn else []
