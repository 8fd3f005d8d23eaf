"""Answers that are slow to get and never change, kept as JSON in the user's cache."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.digest import digest
from harness.core.json_text import JSON_FAULTS
from harness.core.paths import user_cache


def remembered(kind: str, key: object, find: Callable[[], Any]) -> Any:
    """What `find` gave for this key before, or else gives now. A damaged or read-only cache only costs time."""
    name = f"{digest(key)[:32]}.json"
    with suppress(OSError, *JSON_FAULTS):
        return json.loads((user_cache(kind) / name).read_bytes())
    found = find()
    with suppress(OSError):
        write_whole(user_cache(kind) / name, json.dumps(found).encode())
    return found


def write_whole(path: Path, content: bytes) -> None:
    """Other processes see either all of the content or none."""
    partial = path.with_suffix(f".{os.urandom(8).hex()}")
    partial.write_bytes(content)
    partial.replace(path)
