"""Content hashes, from which identities are made."""

import hashlib
import json
from pathlib import Path


def digest(value: object) -> str:
    """The SHA-256 of a JSON value, whatever its key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derived_seed(*parts: object) -> int:
    """A seed for a random stream of its own, the same in every process."""
    return int(digest(parts)[:15], 16)
