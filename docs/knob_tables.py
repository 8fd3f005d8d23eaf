"""Writes the manual's tables of knobs from the comments in their classes: `python docs/knob_tables.py`.

A page asks for a table with a line such as `<!-- knobs: method=snapkv -->`. The first word is `method=NAME`,
`dataset=NAME`, `backend=NAME` or `keys`. Any further words name the knobs to show, in that order. Without them the
table has every knob, except those that all eviction methods share.
"""

import re
from functools import cache
from pathlib import Path

from harness.core import registry
from harness.core.backend_config import BACKENDS
from harness.eviction import Eviction
from harness.plan.knobs import Knob, general_keys, knobs_of

DOCS = Path(__file__).resolve().parent
_DEFAULT_FROM_ENVIRONMENT = {"patience"}  # its sentence gives the default
_TABLE = re.compile(r"^(<!-- knobs: (.*?) -->)\n(?:\n?(?:\|.*\n)+)?", re.MULTILINE)


@cache
def shipped_knobs() -> dict[str, list[Knob]]:
    """By the word that chooses them."""
    return (
        {"keys": general_keys()}
        | {f"method={name}": knobs_of(method, f"{name}.") for name, method in registry.methods().items()}
        | {f"dataset={name}": knobs_of(dataset, "dataset.") for name, dataset in registry.datasets().items()}
        | {f"backend={name}": knobs_of(backend, "backend.") for name, backend in BACKENDS.items()}
    )


def requested(page: str) -> list[Knob]:
    """The knobs of all the tables on a page."""
    return [knob for _, request in _TABLE.findall(page) for knob in _select(*request.split())]


def with_current_tables(page: str) -> str:
    return _TABLE.sub(lambda match: f"{match[1]}\n\n{_table(*match[2].split())}", page)


def _select(choice: str, *names: str) -> list[Knob]:
    knobs = shipped_knobs()[choice]
    by_name = {knob.key if choice == "keys" else knob.name: knob for knob in knobs}
    return [by_name[name] for name in names] or [knob for knob in knobs if knob.owner is not Eviction]


def _table(choice: str, *names: str) -> str:
    is_method = choice.startswith("method=")
    rows = [f"| {'Knob' if is_method else 'Key'} | Default | Meaning |", "|---|---|---|"]
    for knob in _select(choice, *names):
        default = {"null": "", "(required)": "required"}.get(knob.default, f"`{knob.default}`")
        name = knob.name if is_method else knob.key
        cells = (f"`{name}`", "" if knob.key in _DEFAULT_FROM_ENVIRONMENT else default, knob.explanation)
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    for path in sorted(DOCS.rglob("*.md")):
        before = path.read_text(encoding="utf-8")
        if (after := with_current_tables(before)) != before:
            path.write_text(after, encoding="utf-8")
            print("updated", path.relative_to(DOCS.parent))
