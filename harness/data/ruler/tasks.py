"""RULER's 13 tasks: how long each answer may be, and how it is scored."""

from typing import Any

NEEDLE_TASKS = (
    *("niah_single_1", "niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multikey_2", "niah_multikey_3"),
    *("niah_multivalue", "niah_multiquery"),
)
NEW_TOKENS = {**dict.fromkeys(NEEDLE_TASKS, 128), "vt": 30, "cwe": 120, "fwe": 50, "qa_1": 32, "qa_2": 32}
TASKS = tuple(NEW_TOKENS)


def family(task: str) -> str:
    """niah, vt, cwe, fwe or qa."""
    return task.partition("_")[0]


def scoring(task: str) -> dict[str, Any]:
    """A sample's `meta`. A question's references are alternatives; those of any other task must all be found."""
    return {"task": task, "scorer": "substring_any" if family(task) == "qa" else "substring_all"}
