"""Where the shipped folders and the per-user cache are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.core.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped(name: str) -> Path:
    """`conf`, `sweeps` or `kernels`: inside the package in a wheel, beside it in a checkout."""
    inside = _PACKAGE / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


def user_cache(name: str) -> Path:
    """A folder for things that can be made again: compiled kernels, downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness"
    folder = Path(os.environ.get("HARNESS_CACHE") or default) / name
    with writing_to_cache(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


class UnwritableCache(UserError, OSError):
    """A caller that can do without the cache catches it as an OSError. Otherwise the user reads it."""


@contextmanager
def writing_to_cache(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnwritableCache(f"cannot write to {folder} ({error.strerror}): set HARNESS_CACHE to a folder") from error
