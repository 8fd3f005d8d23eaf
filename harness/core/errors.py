"""The error that the command prints as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Bad input. The message is one line that names the cause and, where there is one, the fix."""


def unknown(kind: str, name: object, valid: Iterable[str], otherwise: str = "") -> UserError:
    """The error for a misspelt name: it offers the nearest valid one, or else `otherwise`, or else all of them."""
    names = sorted(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else otherwise or f"choose from {', '.join(names)}"
    return UserError(f"unknown {kind} '{name}': {hint}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(kind: str, name: object, valid: Iterable[str]) -> None:
    names = list(valid)
    if name not in names:
        raise unknown(kind, name, names)
