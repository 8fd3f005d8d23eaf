"""Parses JSON that a user supplied. Python's parser fails in three ways, of which only one is a JSONDecodeError."""

import json
from pathlib import Path
from typing import Any

from harness.core.errors import UserError, require

JSON_FAULTS = (ValueError, RecursionError)
_DEEPEST_NESTING = 100  # far below Python's own limit, so that whatever parses can also be copied, hashed and stored
_TOO_DEEP = f"it is nested more than {_DEEPEST_NESTING} levels deep"


def json_fault(error: Exception) -> str:
    """One of JSON_FAULTS, in a few words."""
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return error.msg
    return "it is not UTF-8 text" if isinstance(error, UnicodeError) else "an integer has thousands of digits"


def check_depth(value: Any) -> Any:
    """Returns a parsed value, or raises RecursionError as the parser does for still deeper ones."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(_DEEPEST_NESTING):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for siblings in children for child in siblings if type(child) in (list, dict)]
        if not level:
            return value
    raise RecursionError(_TOO_DEEP)


def parse_json(text: str | bytes) -> Any:
    """Raises one of JSON_FAULTS."""
    return check_depth(json.loads(text))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except JSON_FAULTS as error:
        line = f":{error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{path}{line}: broken JSON: {json_fault(error)}") from error
    require(isinstance(value, dict), f"{path} is not a JSON object")
    return dict(value)
