"""The report: one HTML page that needs no other file."""

import json
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from harness.report import automatic
from harness.report.findings import findings
from harness.report.outputs import differences
from harness.report.style import render
from harness.report.view import View
from harness.results.columns import caption
from harness.results.display import cell, headline_columns, label, swept, with_labels
from harness.results.measures import Row
from harness.results.runs import Run, pairs

_HERE = Path(__file__).resolve().parent
_MOST_POINTS_WITH_OUTPUTS = 50


def page(view: View, runs: list[Run], baselines: list[Run], max_loss: float) -> str:
    """`runs` are the folders behind the rows; a table alone has no outputs, tracebacks or versions."""
    names = swept(view.rows, view.table.settings)
    labels = {row["point"]: label(row, names) for row in view.rows}
    runs = [run for run in runs if run.point.point in labels]
    tracebacks = {run.point.point: run.outcome.traceback for run in runs if run.outcome}
    differing = [row for row in view.rows if row.get("match_rate") is not None and row["match_rate"] < 1]
    differing.sort(key=lambda row: not row.get("lossless"))
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string((_HERE / "page.html").read_text(encoding="utf-8")).render(
        title=(view.rows and view.title(view.rows)) or "Results",
        rows=view.rows,
        labels=labels,
        max_loss=max_loss,
        workloads=[(workload.title, findings(workload, max_loss)) for workload in view.workloads()],
        unfinished=[row for row in view.rows if row["status"] != "ok"],
        warned=[row for row in view.rows if row.get("warnings")],
        tracebacks=tracebacks,
        figures=[(name, b64encode(render(figure, "svg")).decode()) for name, figure in automatic.figures(view)],
        left_out=automatic.left_out(view),
        table=_table(view),
        differing=len(differing),
        outputs=list(_outputs(differing[:_MOST_POINTS_WITH_OUTPUTS], runs, baselines)),
        has_folders=bool(runs),
        environments=_environments(view, runs),
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _table(view: View) -> dict[str, Any]:
    table = with_labels(view.table)
    names, settings = headline_columns(table), table.settings
    return {
        "columns": [(name, name if name in settings else caption(name).removesuffix(" (bytes)")) for name in names],
        "texts": set(filter(table.holds_text, names)),
        "rows": [(row, [(name, cell(row, name, name in settings)) for name in names]) for row in table.rows()],
    }


def _outputs(rows: list[Row], runs: list[Run], baselines: list[Run]) -> Iterator[tuple[Row, Any]]:
    run_of = {(run.point.point, run.hardware): run for run in runs}
    for row in rows:
        if run := run_of.get((row["point"], row.get("hardware"))):
            yield row, differences(next(pairs([run], baselines)))


def _environments(view: View, runs: list[Run]) -> dict[str, dict[str, list[str]]]:
    """For each kind of hardware, every value that each detail took."""
    found: dict[str, dict[str, list[str]]] = {hardware: {} for hardware in view.table.distinct("hardware")}
    for run in runs:
        if run.environment:
            for name, value in _flat(run.environment.details):
                values = found.setdefault(run.environment.hardware, {}).setdefault(name, [])
                if value not in values:
                    values.append(value)
    return found


def _flat(details: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in details.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)
