"""`harness status`: how far a results folder has come, from any shell."""

import argparse
from collections import Counter

from harness.plan.config import Settings
from harness.plan.describe import labels
from harness.results.text import one_line
from harness.store.reading import Damaged, point_folders
from harness.store.writing import PointWriter, Store

_STATES = ("ok", "running", "incomplete", "failed")


def status(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="harness status", description="Show how far a results folder has come.")
    parser.add_argument("folder", nargs="?", default=Settings.output, metavar="DIR", help="default: %(default)s")
    parser.add_argument("--all", action="store_true", help="list the finished points too")
    arguments = parser.parse_args(argv)
    folders = [PointWriter(folder.path) for folder in point_folders(arguments.folder)]
    counts: Counter[str] = Counter()
    for folder, label in zip(folders, labels([_columns(folder) for folder in folders]), strict=True):
        state, shown = _state(folder)
        counts[state] += 1
        if state != "ok" or arguments.all:
            print(one_line(f"{folder.path.name}  {state:10}  {_samples(shown):>9}  {label}{_error(shown, state)}"))
    tally = ", ".join(f"{counts[state]} {state}" for state in _STATES)
    print(f"{len(folders)} point{'s' * (len(folders) != 1)} in {arguments.folder}: {tally}")
    return 0


def _state(folder: PointWriter) -> tuple[str, PointWriter]:
    """A point's state, and the folder that shows it: a forced rerun writes to another."""
    store, point_id = Store(folder.path.parent), folder.path.name
    replacement, state = store.replacement(point_id), folder.state()
    rerun = replacement.path.exists()
    if (state == "incomplete" or rerun) and store.is_running(point_id):
        return "running", replacement if rerun else folder
    return state, folder


def _columns(folder: PointWriter) -> dict[str, object]:
    try:
        return folder.point().columns
    except Damaged:
        return {"method": "(damaged)"}


def _samples(folder: PointWriter) -> str:
    try:
        return f"{folder.count()}/{folder.expected() or '?'}"
    except Damaged:
        return "?"


def _error(folder: PointWriter, state: str) -> str:
    outcome = folder.outcome() if state == "failed" else None
    return f": {outcome.error}" if outcome else ""
