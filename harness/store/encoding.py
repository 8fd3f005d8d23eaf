"""Records as JSON with a checksum, and back. What comes back is sound, or else `Damaged` is raised."""

import json
import re
import zlib
from dataclasses import MISSING, fields
from datetime import datetime
from typing import Any, get_args

import orjson

from harness.core.errors import UserError
from harness.core.records import (
    ANSWER_TOKENS,
    EXPECTED_RECORDS,
    FORMAT,
    Environment,
    Outcome,
    PointRecord,
    SampleRecord,
)
from harness.store.json_types import checker

Record = PointRecord | Environment | Outcome | SampleRecord

_CHECKSUM = "crc32"
# A JSON library that saves a record again spaces it otherwise. Such a record is checked by its types alone.
_SEALED = re.compile(rb',"crc32":"([0-9a-f]{8})"}')
_SEAL_BYTES = len(b',"crc32":"00000000"}')
# Entries of free-form mappings that readers rely on.
_COLUMN_TYPES = {
    "max_new_tokens": int | None,
    "model": str,
    "method": str,
    "timing": str,
    "lossless": bool,
    "batch_size": int,
    "cache_rate": float | None,
}
_DETAIL_TYPES = {EXPECTED_RECORDS: int | None, "started": str, ANSWER_TOKENS: int | None}


class Damaged(UserError):
    """A stored file is not what harness wrote. A file of a newer format is a plain UserError."""


def encode(record: Record, indent: int | None = None) -> str:
    """The record's JSON, whose last key is a checksum of all that precedes it."""
    text = json.dumps(vars(record), indent=indent, separators=(",", ": " if indent else ":"))
    if problem := _problem(type(record), json.loads(text)):
        raise UserError(f"cannot store a {type(record).__name__}: {problem}")
    body = text[:-1].rstrip()
    return f'{body},"{_CHECKSUM}":"{zlib.crc32(body.encode()):08x}"}}'


def decode(kind: type[Record], content: bytes, where: str) -> dict[str, Any]:
    """The record's values. `where` names its file in an error."""
    content = content.rstrip()
    seal = _SEALED.fullmatch(content[-_SEAL_BYTES:])
    body = content[:-_SEAL_BYTES].replace(b"\r\n", b"\n").removeprefix(b"\xef\xbb\xbf")
    if seal and zlib.crc32(body) != int(seal[1], 16):
        raise Damaged(f"{where} is damaged: it does not match its checksum")
    try:
        values: dict[str, Any] = _loads(content)
        newer = values["format"] > FORMAT
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Damaged(f"{where} is damaged: it is not a JSON object with a format number") from error
    if newer and type(values["format"]) is int:
        raise UserError(
            f"{where} has format {values['format']}, and this harness reads up to {FORMAT}: upgrade harness"
        )
    values.pop(_CHECKSUM, None)
    trusted = seal and kind is SampleRecord and "sample_id" in values  # checked when written, and there are many
    if not trusted and (problem := _problem(kind, values)):
        raise Damaged(f"{where} is damaged: {problem}")
    return values


def _loads(content: bytes) -> Any:
    """orjson is three times as quick, but refuses the NaN that Python writes for a metric that has no value."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return json.loads(content)


def _problem(kind: type[Record], values: dict[str, Any]) -> str | None:
    """Keys may be absent or unknown, so that a field can be added without a new format, but not both at once."""
    types, required = _SCHEMAS[kind]
    if absent := required - values.keys():
        return f"it lacks the key {min(absent)}"
    if (unknown := values.keys() - types.keys()) and types.keys() - values.keys():
        return f"it has the unknown key {min(unknown)!r:.40}"
    if wrong := _first_misfit(values, types):
        return f"{wrong} has a value of the wrong kind"
    if kind is SampleRecord and (wrong := _first_misfit(values.get("paired") or {}, types)):
        return f"paired.{wrong} has a value of the wrong kind"
    if kind is PointRecord and (wrong := _first_misfit({"method": None} | values["columns"], _COLUMN_TYPES)):
        return f"columns.{wrong} has a value of the wrong kind"
    if kind is PointRecord and values["columns"].get("batch_size", 1) < 1:
        return "columns.batch_size is less than 1"
    if kind is Environment and (_first_misfit(values["details"], _DETAIL_TYPES) or not _has_time(values["details"])):
        return "its details have a value of the wrong kind"
    return None


def _schema(kind: type) -> tuple[dict[str, Any], set[str]]:
    required = {field.name for field in fields(kind) if field.default is field.default_factory is MISSING}
    return {field.name: field.type for field in fields(kind)}, required


_SCHEMAS = {kind: _schema(kind) for kind in get_args(Record)}


def _first_misfit(values: dict[str, Any], types: dict[str, Any]) -> str | None:
    return next((key for key, value in values.items() if key in types and not checker(types[key])(value)), None)


def _has_time(details: dict[str, Any]) -> bool:
    try:
        return "started" not in details or datetime.fromisoformat(details["started"]).tzinfo is not None
    except ValueError:
        return False
