"""A published result, and the comparison of points that tests it. docs/claims.md describes the keys."""

from dataclasses import MISSING, dataclass, field, fields
from math import isfinite
from typing import Any

from harness.core.errors import UserError, require, require_choice

Conditions = dict[str, Any]  # a column, and its value or a list of values
OVER = ("mean", "each", "best")


@dataclass(frozen=True)
class Claim:
    says: str  # The claim in a sentence.
    points: Conditions  # The claim is about the points that have these values.
    measure: str  # This column tests it. X_change and X_reduction compare the column X with the rival's.
    at_least: float | None = None  # It holds if the measure is this or more.
    at_most: float | None = None  # It holds if the measure is this or less.
    published: float | str | None = None  # The paper's own figure, which is shown beside the measured one.
    source: str = ""  # Where it was published.
    conditions: Conditions = field(default_factory=dict)  # The paper's setting. Points that have it are preferred.
    against: Conditions = field(default_factory=dict)  # These values name each point's rival, in place of its baseline.
    over: str = "mean"  # Of several points it is about their mean, about each, or about the best.
    allow_truncation: bool = False  # Whether scores count even where prompts were truncated, as the paper's were.


def parse_claims(entries: Any) -> list[Claim]:
    """From the plain values of a sweep file or of a results folder."""
    require(isinstance(entries, list), "claims must be a list")
    claims = []
    for number, entry in enumerate(entries, 1):
        try:
            claims.append(_parse(entry))
        except UserError as error:
            raise UserError(f"claim {number}: {error}") from error
    return claims


def _parse(entry: Any) -> Claim:
    require(isinstance(entry, dict), "it must be a mapping from keys to values")
    for key in entry:
        require_choice("key", key, [each.name for each in fields(Claim)])
    for each in fields(Claim):
        require(each.name in entry or not each.default is each.default_factory is MISSING, f"it needs {each.name}")
    claim = Claim(**entry)
    for key in ("says", "measure", "source"):
        require(isinstance(getattr(claim, key), str), f"{key} must be text")
    require(isinstance(claim.published, int | float | str | None), "published must be a number or text")
    require(isinstance(claim.allow_truncation, bool), "allow_truncation must be true or false")
    for key in ("points", "conditions", "against"):
        require(_are_conditions(getattr(claim, key)), f"{key} must map columns to a value or a list of values")
    require(claim.points, "points must name a column, such as method")
    edges = [edge for edge in (claim.at_least, claim.at_most) if edge is not None]
    require(len(edges) == 1, "it needs one of at_least and at_most")
    require(type(edges[0]) in (int, float) and isfinite(edges[0]), f"its threshold must be a number, not {edges[0]!r}")
    require_choice("value of over", claim.over, OVER)
    return claim


def _are_conditions(given: Any) -> bool:
    if not isinstance(given, dict):
        return False
    values = [item for value in given.values() for item in (value if isinstance(value, list) else [value])]
    return all(isinstance(key, str) for key in given) and not any(isinstance(item, list | dict) for item in values)
