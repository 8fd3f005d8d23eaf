"""Grids, kept as unions of products so that they can be counted and narrowed before they are expanded."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from harness.core.errors import require

MOST_POINTS = 100_000
Assignment = dict[str, Any]  # a row of a grid: some keys, each with one value
Axis = list[Assignment]  # its rows all have the same keys: one key, or several that are zipped
Exclusion = dict[str, list[Any]]

# Other keys depend on these, so the command line selects among their values where a file has them.
_SELECTING = ("model", "dataset", "method")


@dataclass(frozen=True)
class Product:
    axes: tuple[Axis, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()

    @property
    def keys(self) -> set[str]:
        return {key for axis in self.axes for key in axis[0]}

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def values(self, key: str) -> list[Any]:
        return [row[key] for axis in self.axes for row in axis if key in row]

    def without(self, keys: set[str]) -> "Product":
        kept = ([{key: row[key] for key in row if key not in keys} for row in axis] for axis in self.axes)
        return replace(self, axes=tuple(_distinct(axis) for axis in kept if axis[0]))

    def times(self, inner: "Product") -> "Product":
        """Where both have a key, the inner one's values win."""
        return Product(self.without(inner.keys).axes + inner.axes, self.exclusions + inner.exclusions)

    def rows(self) -> Iterator[Assignment]:
        for parts in itertools.product(*self.axes):
            row = {key: value for part in parts for key, value in part.items()}
            if not any(_matches(row, exclusion) for exclusion in self.exclusions):
                yield row


Grid = list[Product]


def axis_of(key: str, values: list[Any]) -> Axis:
    require(values, f"{key} has no values")
    return [{key: value} for value in values]


def require_within_limit(count: int) -> None:
    require(count <= MOST_POINTS, f"the grid has {count:,} points, and the limit is {MOST_POINTS:,}: split it")


def override(grid: Grid, key: str, values: list[Any]) -> Grid:
    """Gives `key` these values. One that a selecting or zipped key already has picks its rows; others replace."""
    zipped = any(key in axis[0] and len(axis[0]) > 1 for product in grid for axis in product.axes)
    known = [value for product in grid for value in product.values(key)] if zipped or key in _SELECTING else []
    new = [value for value in values if value not in known]
    result = []
    for product in grid:
        axes = list(product.axes)
        at = next((at for at, axis in enumerate(axes) if key in axis[0]), None)
        if at is None:
            axes.append(axis_of(key, values))
        else:
            picked = [row for row in axes[at] if row[key] in known and row[key] in values]
            others = _distinct([{name: row[name] for name in row if name != key} for row in axes[at]])
            require_within_limit(len(new) * len(others))
            axes[at] = picked + [row | {key: value} for value in new for row in others]
        if all(axes):
            result.append(replace(product, axes=tuple(axes)))
    return result


def expand(grid: Grid) -> list[Assignment]:
    require_within_limit(sum(product.size for product in grid))
    rows = [row for product in grid for row in product.rows()]
    require(rows, "no point is left: the sweep file excludes all that the command line selects")
    return rows


def _matches(row: Assignment, exclusion: Exclusion) -> bool:
    return all(key in row and row[key] in values for key, values in exclusion.items())


def _distinct(axis: Axis) -> Axis:
    return list({repr(row): row for row in axis}.values())
