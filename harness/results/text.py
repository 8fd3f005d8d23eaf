"""Tables to read: for a terminal, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.results.columns import caption
from harness.results.display import cell, headline_columns, remarks, with_labels
from harness.results.runs import Run
from harness.results.sources import tabulate
from harness.results.table import Table
from harness.store.reading import PointFolder

_MOST_SUMMARY_POINTS = 200
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
_MARKDOWN_SPECIALS = re.compile(r"[\\`*|<>&~$]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "×": r"$\times$", "–": "--"}
)


def summary(output_dir: Path | str, point_ids: Iterable[str]) -> str:
    """The table printed after a sweep, with its failures and warnings below."""
    folders = [PointFolder(Path(output_dir) / point_id) for point_id in dict.fromkeys(point_ids)]
    folders = [folder for folder in folders if folder.path.is_dir()]
    runs = [Run.open(folder) for folder in folders[:_MOST_SUMMARY_POINTS]]
    if not runs:
        return "No point has run."
    others = {run.baseline_id for run in runs} - {run.point.point for run in runs}
    stored = [PointFolder(Path(output_dir) / point_id) for point_id in others if point_id]
    table = with_labels(tabulate(runs, runs + [Run.open(folder) for folder in stored if folder.path.is_dir()]))
    lines = [to_text(table, headline_columns(table)).rstrip("\n"), *map(one_line, remarks(table))]
    if any(row.get("pairing") == "separate" for row in table.rows()):
        lines.append("The intervals do not cover the machine's drift since the baseline ran: see interleave=true.")
    if len(folders) > len(runs):
        lines.append(f"{len(folders) - len(runs)} more points and their warnings: harness parse {output_dir}")
    return "\n".join(lines)


def one_line(text: str) -> str:
    """Without line breaks or a terminal's control codes."""
    return _CONTROLS.sub(" ", text)


def to_text(table: Table, names: list[str]) -> str:
    return "".join("  ".join(line).rstrip() + "\n" for line in _grid(table, names, names, str))


def to_markdown(table: Table, names: list[str]) -> str:
    header, *body = _grid(table, names, names, lambda text: _MARKDOWN_SPECIALS.sub(r"\\\g<0>", text))
    rule = [
        "-" * max(len(title) - 1, 1) + ("-" if table.holds_text(name) else ":")
        for title, name in zip(header, names, strict=True)
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *body])


def to_latex(table: Table, names: list[str]) -> str:
    """A tabular for the booktabs package."""
    titles = [caption(name).removesuffix(" (bytes)") for name in names]
    header, *body = [
        " & ".join(line) + r" \\" for line in _grid(table, names, titles, lambda text: text.translate(_LATEX))
    ]
    alignment = "".join("l" if table.holds_text(name) else "r" for name in names)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, "\\end{tabular}\n"])


def _grid(table: Table, names: list[str], titles: list[str], escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """The header and the rows, escaped and padded into columns."""
    rows, settings = list(table.rows()), table.settings
    padded = []
    for name, title in zip(names, titles, strict=True):
        cells = [escape(one_line(text)) for text in (title, *(cell(row, name, name in settings) for row in rows))]
        width, pad = max(map(len, cells)), str.ljust if table.holds_text(name) else str.rjust
        padded.append([pad(text, width) for text in cells])
    return list(zip(*padded, strict=True))
