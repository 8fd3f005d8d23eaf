"""The look that all figures share: panels, axes with units, markers, the legend and the footnote."""

import io
import textwrap
from dataclasses import dataclass
from math import ceil
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from harness.report.view import View
from harness.results.columns import bounds, caption
from harness.results.display import byte_power, byte_unit
from harness.results.measures import Row

Look = dict[str, Any]  # the properties of a matplotlib line

FORMATS = ("png", "pdf", "svg")
BASELINE_COLOUR = "#444444"
# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#5D3A9B", "#8C564B", "#999933")
_MARKERS = "osD^vP<X>h"
_LINES = {"emulated": "-.", "modelled": ":"}
_FONT = 9
_LINE_INCHES, _CHARACTER_INCHES = 0.19, 0.064
_WIDE_RANGE = 30  # past this ratio of largest to smallest, a linear axis hides the small values


class Sheet(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show the figure without pyplot."""
        return render(self, "png", dpi=100)


def render(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    """Without dates or random ids, so that the same results give the same file."""
    undated: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "harness"}):
        figure.savefig(content, format=kind, dpi=dpi, metadata=undated.get(kind), facecolor="white")
    return content.getvalue()


def literal(text: str) -> str:
    """Keeps matplotlib from reading text as mathematics."""
    return text.replace("$", r"\$")


def series_style(index: int, timing: str | None, joined: bool = True) -> Look:
    """Emulated and modelled figures have hollow markers and broken lines."""
    colour = _COLOURS[index % len(_COLOURS)]
    return {
        "color": colour,
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 5.5,
        "markerfacecolor": "white" if timing in _LINES else colour,
        "linestyle": _LINES.get(timing or "", "-") if joined else "none",
        "linewidth": 1.4,
    }


def marked(text: str, row: Row) -> str:
    return f"{text} ({row['timing']})" if row["timing"] in _LINES else text


def errors(rows: list[Row], name: str) -> list[list[float]]:
    """The lengths of the intervals below and above the values; 0 where there is none."""
    return [[0 if row.get(bound) is None else abs(row[bound] - row[name]) for row in rows] for bound in bounds(name)]


def draw_points(axes: Axes, rows: list[Row], x: str, y: str, look: Look) -> None:
    xs, ys = [row[x] for row in rows], [row[y] for row in rows]
    for bars in axes.errorbar(xs, ys, errors(rows, y), errors(rows, x), elinewidth=0.8, **look).lines[2]:
        bars.set_alpha(0.5)


@dataclass(frozen=True)
class Entry:
    text: str
    style: Look


def sheet(
    shape: tuple[int, int], panel: tuple[float, float], title: str, legend: list[Entry], note: str, margin: float = 0
) -> tuple[Figure, list[Axes]]:
    """Rows by columns of panels of this size in inches, with the legend and the note below them."""
    longest = max((len(entry.text) for entry in legend), default=0) * _CHARACTER_INCHES + 0.8
    width = max(shape[1] * panel[0] + margin, longest, 5.6)
    legend_columns = max(1, min(int(width // longest), len(legend)))
    notes = textwrap.wrap(note, int(width / _CHARACTER_INCHES))
    titles = textwrap.wrap(title, int(width / _CHARACTER_INCHES * 0.7))
    note_height = len(notes) * 0.15 + 0.08
    below = note_height + ceil(len(legend) / legend_columns) * _LINE_INCHES + 0.1
    height = shape[0] * panel[1] + below + 0.25 * len(titles)
    figure = Sheet(figsize=(width, height))
    figure.set_layout_engine("constrained", rect=(0, below / height, 1, 1 - below / height))
    figure.suptitle(literal("\n".join(titles)), fontsize=_FONT + 2, fontweight="bold")
    figure.text(0.5, 0.05 / height, literal("\n".join(notes)), ha="center", va="bottom", fontsize=7.5, color="#555555")
    if legend:
        figure.legend(
            [Line2D([], [], **entry.style) for entry in legend],
            [literal(entry.text) for entry in legend],
            loc="lower center",
            bbox_to_anchor=(0.5, note_height / height),
            ncols=legend_columns,
            frameon=False,
            fontsize=_FONT - 0.5,
            borderaxespad=0,
            handlelength=2.6,
        )
    panels = list(figure.subplots(*shape, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=_FONT - 0.5)
        axes.grid(color="#E6E6E6", linewidth=0.7)
        axes.set_axisbelow(True)
    return figure, panels


def number_axis(axis: Axis, name: str, values: list[float], log: bool | None = None) -> None:
    """Titles and scales an axis that has been drawn on."""
    letter = "x" if axis is axis.axes.xaxis else "y"
    least, most = min(values, default=0), max(values, default=0)
    wide = most > _WIDE_RANGE * least and not name.endswith(("_rate", "score"))
    log = least > 0 and (wide if log is None else log)
    if log:
        axis.axes.set(**{f"{letter}scale": "log"})
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 200 * least else (1,)))
        axis.set_minor_formatter(NullFormatter())
    low, high = axis.get_view_interval()
    if least > 0 and not name.startswith("score"):
        # An interval over two or three samples can be so long that it would flatten everything else.
        low, high = max(low, least / 3), min(high, 2 * most)
    if not log and least > 0 and name.endswith(("_ms", "_bytes", "_per_s")):
        low, high = 0, high * 1.04
    if not log and name.endswith("_rate") and (letter == "y" or name == "match_rate") and 0 <= least <= most <= 1:
        low, high = -0.03, 1.03
    axis.axes.set(**{f"{letter}lim": (low, high)})
    power = byte_power(most) if name.endswith("_bytes") else 0
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value / 1000**power, 12):,.7g}"))
    axis.set_label_text(literal(caption(name).replace("(bytes)", f"({byte_unit(power)})")), fontsize=_FONT)


def panel_title(axes: Axes, text: str, width: int = 42) -> None:
    axes.set_title(literal("\n".join(textwrap.wrap(text, width))), fontsize=_FONT)


def footnote(view: View, rows: list[Row], *more: str) -> str:
    counts = sorted({row["n"] for row in rows if row.get("n")})
    span = f"{counts[0]}–{counts[-1]}" if len(counts) > 1 else "".join(map(str, counts))
    machines = {row.get("hardware") for row in rows}
    unfinished = len({row["point"] for row in view.rows if row["status"] != "ok"})
    warned = len({row["point"] for row in rows if row.get("warnings")})
    parts = [
        *more,
        span and f"n = {span}; bars are 95% intervals",
        len(machines) == 1 and machines.pop(),
        unfinished and f"Not shown: {unfinished} failed or incomplete",
        warned and f"{warned} with warnings in the table",
    ]
    return " · ".join(part for part in parts if part)
