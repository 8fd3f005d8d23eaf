"""A benchmark for LLM inference methods. docs/api.md names the public interface."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command starts without pandas or torch.
_HOMES = {
    "load": "harness.results",
    "run": "harness.commands.api",
    "register": "harness.core.registry",
    "Method": "harness.core.method",
    "Seam": "harness.core.method",
    "Dataset": "harness.core.dataset",
    "Sample": "harness.core.dataset",
    "Loaded": "harness.core.dataset",
    "Scored": "harness.core.dataset",
    "Scorer": "harness.core.dataset",
    "UserError": "harness.core.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
