"""A table of points as the figures and findings see it: settings under test, each with its baseline."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

from harness.core.errors import require
from harness.results.columns import BASELINE_METHOD, bounds, is_workload
from harness.results.display import brief, swept
from harness.results.measures import Row
from harness.results.table import Table, rank

STORED_BYTES = "stored_bytes"  # a method's figure for the KV as it stores or sends it
_SPEEDUP_OF = {
    "ttft_ms": ("ttft_speedup", 1),
    "tpot_ms": ("tpot_speedup", 1),
    "tokens_per_s": ("throughput_speedup", -1),
}


@dataclass(frozen=True)
class Workload:
    """Finished points that can be compared with each other."""

    title: str
    distinction: str  # what sets it apart from the other workloads
    rows: list[Row]  # the baseline first, if it finished
    knobs: list[str]  # the settings that tell them apart

    @property
    def baseline(self) -> Row | None:
        return self.rows[0] if self.rows[0]["method"] == BASELINE_METHOD else None


class View:
    def __init__(self, table: Table) -> None:
        require(not table.per_sample, "figures need a row for each point, and this table has one for each sample")
        self.table = table
        self.rows = list(table.rows())
        self.settings = [*table.by, *table.settings, "hardware"]
        finished = [row for row in self.rows if row["status"] == "ok"]
        self._baselines = {self._workload_key(row): row for row in finished if row["method"] == BASELINE_METHOD}
        led = defaultdict(list)
        for row in finished:
            if row["method"] != BASELINE_METHOD:
                led[self._workload_key(row)].append(row)
        for key in led.keys() & self._baselines.keys():
            self._baselines[key] = self._baselines[key] | _times_beside(led[key])
        # A baseline is drawn as a line beside its points; one without any is a subject itself.
        self.subjects = [
            row for row in finished if row["method"] != BASELINE_METHOD or self._workload_key(row) not in led
        ]

    def baseline(self, row: Row) -> Row | None:
        return None if row["method"] == BASELINE_METHOD else self._baselines.get(self._workload_key(row))

    def shares_baseline(self, setting: str) -> bool:
        return is_workload(setting) or setting == "hardware" or setting in self.table.by

    def swept(self, rows: list[Row]) -> list[str]:
        return swept(rows, self.settings)

    def title(self, rows: list[Row], more: Iterable[str] = ()) -> str:
        """The model and data set that these rows share, and the settings that set them apart from other rows."""
        names = dict.fromkeys(["model", "dataset", "dataset.task", *more])
        return describe(rows[0], [name for name in names if len({row.get(name) for row in rows}) == 1])

    def workloads(self) -> list[Workload]:
        differing = list(filter(self.shares_baseline, self.swept(self.subjects)))
        groups = defaultdict(list)
        for row in self.subjects:
            groups[self._workload_key(row)].append(row)
        return [
            Workload(
                self.title(rows, differing),
                describe(rows[0], differing),
                [*filter(None, [self.baseline(rows[0])]), *rows],
                self.swept(rows),
            )
            for rows in groups.values()
        ]

    def _workload_key(self, row: Row) -> tuple[Any, ...]:
        # A replay of a foreign file has no baseline, only its labels.
        workload = row.get("baseline") or (row["model"], row.get("dataset"))
        return workload, row.get("hardware"), *(row[name] for name in self.table.by)


def _times_beside(rows: list[Row]) -> Row:
    """Where every point was timed beside the baseline, those times give its line, as they give the speed-ups."""
    times: Row = {}
    if all(row.get("pairing") == "interleaved" for row in rows):
        for name, (speedup, power) in _SPEEDUP_OF.items():
            if beside := [row[name] * row[speedup] ** power for row in rows if row.get(name) and row.get(speedup)]:
                times |= {name: median(beside), **dict.fromkeys(bounds(name))}
    return times


def grouped(rows: Iterable[Row], names: Iterable[str]) -> list[list[Row]]:
    """The rows with equal values under these names, in the order of those values."""
    names = list(names)
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(rank(row.get(name)) for name in names)].append(row)
    return [groups[key] for key in sorted(groups)]


def describe(row: Row, names: Iterable[str]) -> str:
    """Names speak for themselves; other values get their key."""
    plain = ("model", "dataset", "dataset.task", "category", "hardware")
    shown = [(name, brief(row[name])) for name in names if row.get(name) is not None]
    return ", ".join(text if name in plain else f"{name}={text}" for name, text in shown)


def size(row: Row) -> float | None:
    return row.get(STORED_BYTES) or row.get("kv_bytes")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def varies(values: Iterable[Any], share: float = 0.02) -> bool:
    """Whether the numbers differ by more than this share of the largest."""
    numbers = list(filter(is_number, values))
    return bool(numbers) and max(numbers) - min(numbers) > share * max(map(abs, numbers))
