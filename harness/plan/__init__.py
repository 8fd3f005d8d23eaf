"""From overrides and sweep files to validated points. Imports no torch."""

from importlib import import_module
from typing import Any

# The documented name of a function that needs Hydra, and so lives in its adapter.
_HOMES = {"plan_points": "harness.commands.hydra.source"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness.plan' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
