"""Reads bandwidth traces. Imports no torch."""

import json
from contextlib import suppress
from typing import Any

from harness.data.row import Row
from harness.data.rows import read_rows

Trace = tuple[float, ...]  # gigabits a second, for one chunk after another


def read_traces(path: str) -> list[Trace]:
    """Each row's `bw` is a list, which is one trace. In a file of single numbers, all rows together are one."""
    rows = [(row, _cell(row)) for row in read_rows(path, ["bw"])]
    if not any(isinstance(cell, list) for _, cell in rows):
        return [tuple(_bandwidth(row, cell) for row, cell in rows)]
    for row, cell in rows:
        if not (isinstance(cell, list) and cell):
            raise row.error(f"'bw' must be a list of bandwidths such as [0.5, 3], not {cell!r:.40}")
    return [tuple(_bandwidth(row, value) for value in cell) for row, cell in rows]


def _cell(row: Row) -> Any:
    value = row.value("bw")
    with suppress(TypeError, ValueError):  # a CSV cell spells its list
        return json.loads(value)
    return value


def _bandwidth(row: Row, value: object) -> float:
    gbps = Row(row.where, {"bw": value}).number("bw")
    if gbps <= 0:
        raise row.error(f"a bandwidth must be above 0 gigabits a second, not {gbps:g}")
    return gbps
