"""A benchmark for LLM inference methods. docs/api.md names the public interface."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command starts without pandas or torch.
_HOMES = {
    "load": "harness.results",
    "run": "harness.launch",
    "register": "harness.registry",
    "Method": "harness.method",
    "Seam": "harness.method",
    "Dataset": "harness.data.base",
    "Sample": "harness.data.base",
    "Loaded": "harness.data.base",
    "Scored": "harness.data.base",
    "Scorer": "harness.data.base",
    "UserError": "harness.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
