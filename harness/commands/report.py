"""`harness plot` and `harness report`."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from harness.commands.parse import ResultsParser, listed, print_remarks, save
from harness.core.errors import require, require_choice
from harness.report import automatic
from harness.report.chart import draw, specify
from harness.report.page import page
from harness.report.style import FORMATS, render
from harness.report.view import View
from harness.results.runs import merged
from harness.results.selection import select
from harness.results.sources import open_runs, read, source_paths


def plot(argv: list[str]) -> None:
    parser = ResultsParser("plot", "Draws the figures for what was swept or, with --x or --y, the one you describe.")
    parser.add_argument("-o", "--output", metavar="PATH", type=Path, help="a folder, or a file; DIR/figures by default")
    parser.add_argument("--format", type=listed, metavar="A,B", help=f"of {', '.join(FORMATS)}; png by default")
    parser.add_argument("--x", metavar="COLUMN", help="the numeric setting that was swept, by default")
    parser.add_argument("--y", type=listed, default=[], metavar="A,B", help="a panel for each")
    parser.add_argument("--hue", type=listed, default=[], metavar="A,B", help="a series for each value")
    parser.add_argument(
        "--facet",
        "--col",
        "--row",
        type=listed,
        action="extend",
        default=[],
        metavar="A,B",
        help="a panel for each value",
    )
    parser.add_argument(
        "--log", choices=("x", "y", "xy", "none"), help="logarithmic axes; by the data's range by default"
    )
    parser.add_argument("--by", metavar="FIELD", help="split each point by FIELD of its samples, such as category")
    arguments = parser.parse_intermixed_args(argv)
    output = arguments.output or _beside(arguments.sources, "figures")
    to_file = bool(arguments.output) and output.suffix[1:].isalpha() and not output.is_dir()
    kinds = [kind.lower() for kind in arguments.format or [output.suffix[1:] if to_file else "png"]]
    for kind in kinds:
        require_choice("figure format", kind, FORMATS)
    view = _view(arguments, arguments.by)
    require(view.subjects, "no point has finished, so there is nothing to draw")
    for place, (name, figure) in enumerate(_figures(view, arguments)):
        stem = output / name if not to_file else output.with_name(f"{output.stem}-{name}" if place else output.stem)
        for kind in kinds:
            save(Path(f"{stem}.{kind}"), render(figure, kind))
            print(f"{stem}.{kind}")


def report(argv: list[str]) -> None:
    parser = ResultsParser("report", "Writes one HTML page: findings, figures, the table, outputs and failures.")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="DIR/report.html by default")
    loss = "the points of score that the fastest and the smallest setting may lose; 1 by default"
    parser.add_argument("--max-loss", type=float, default=1.0, metavar="POINTS", help=loss)
    arguments = parser.parse_intermixed_args(argv)
    require(0 <= arguments.max_loss <= 100, f"--max-loss must be from 0 to 100 points, not {arguments.max_loss}")
    output = arguments.output or _beside(arguments.sources, "report.html")
    require(
        output.suffix.lower() in (".html", ".htm"), f"the report is HTML: give -o a name ending in .html, not {output}"
    )
    view = _view(arguments)
    runs = open_runs(path for path in source_paths(arguments.sources) if path.is_dir())
    baselines = open_runs([Path(arguments.baseline)]) if arguments.baseline else runs
    save(output, page(view, merged(runs), baselines, arguments.max_loss).encode(errors="replace"))
    print(output)


def _view(arguments: argparse.Namespace, by: str | None = None) -> View:
    table = select(read(arguments.sources, by=by, baseline=arguments.baseline), arguments.where)
    print_remarks(table)
    return View(table)


def _figures(view: View, arguments: argparse.Namespace) -> Iterable[tuple[str, Figure]]:
    if not (arguments.x or arguments.y or arguments.hue or arguments.facet or arguments.log):
        if note := automatic.left_out(view):
            print(note, file=sys.stderr)
        return automatic.figures(view)
    x = arguments.x or automatic.main_axis(view, [*arguments.hue, *arguments.facet])
    log = "" if arguments.log == "none" else arguments.log
    chart = specify(view, view.subjects, x, arguments.y, arguments.hue, arguments.facet, log)
    return [(automatic.file_name([*arguments.y, x or "points"]), draw(view, chart))]


def _beside(sources: list[str], name: str) -> Path:
    """Inside the first folder; for a table, beside it and under its name."""
    first = source_paths(sources)[0]
    return first / name if first.is_dir() else first.with_name(f"{first.stem}-{name}")
