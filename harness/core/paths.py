"""Where the shipped folders and the per-user cache are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped(name: str) -> Path:
    """`conf`, `sweeps` or `kernels`: inside the package in a wheel, beside it in a checkout."""
    inside = _PACKAGE / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


def user_cache(name: str) -> Path:
    """A folder for things that can be made again: compiled kernels, downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness"
    folder = Path(os.environ.get("HARNESS_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
