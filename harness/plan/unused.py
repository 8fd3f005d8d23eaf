"""Finds the knobs that were given but that change no point, so that none is ignored in silence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from harness.core import registry
from harness.plan.compose import Composed
from harness.plan.config import Selection, aliases, defaults
from harness.plan.describe import Columns
from harness.plan.expansion import Expansion
from harness.plan.keys import SETTINGS

# Some of their keys act without being a column, as a server's time limit does.
_NOT_ALL_SHOWN = ("model", "backend")


def unused_knobs(
    expansion: Expansion, configs: Sequence[Composed], ids: Sequence[str | None], columns: Sequence[Columns]
) -> Iterator[str]:
    """A warning for each. `ids` has each config's point, or None where it is skipped; `columns` is of all points."""
    shown = {aliases().get(name, name) for point in columns for name in point}
    applied = dict.fromkeys(key for composed in configs for key in composed.applied)
    # A file's knobs may rightly lose their use when the command line narrows its grid.
    narrowed = any("." in key or key in ("method", "dataset", "backend") for key in expansion.typed)
    merged = len(set(ids)) < len(ids)
    for key in applied:
        if key in SETTINGS or key in defaults(Selection) or (narrowed and key not in expansion.typed):
            continue
        knob = ".".join(key.split(".")[:2])
        if knob not in shown and _asks_for_something(key, expansion, configs):
            yield f"{key} is given, but no point uses it: it has no effect with the other settings"
        elif merged and _values_merge(key, expansion, ids):
            yield f"{key} is swept, but its values all give the same point"


def _asks_for_something(key: str, expansion: Expansion, configs: Sequence[Composed]) -> bool:
    """A knob may be left out of the columns because it is null or, unless it is a method's, at its default."""
    owner, _, name = key.rpartition(".")
    if owner.partition(".")[0] in _NOT_ALL_SHOWN:
        return False
    for assignment, composed in zip(expansion.assignments, configs, strict=True):
        section = composed.base.config.get(owner, {}) if owner else composed.base.config
        usual = None if owner in registry.methods() else section.get(name)
        if key in composed.applied and assignment[key] not in (None, usual):
            return True
    return False


def _values_merge(key: str, expansion: Expansion, ids: Sequence[str | None]) -> bool:
    """Whether, with all else equal, the key takes several values and they never lead to different points."""
    alike: dict[str, dict[str, Any]] = defaultdict(dict)
    for assignment, point_id in zip(expansion.assignments, ids, strict=True):
        if key in assignment and point_id is not None:
            alike[repr(assignment | {key: None})][repr(assignment[key])] = point_id
    swept = [points for points in alike.values() if len(points) > 1]
    return bool(swept) and all(len(set(points.values())) == 1 for points in swept)
