"""Reads a point's folder. Imports no pandas, so that the launcher starts quickly."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

import orjson

from harness.core.errors import UserError, require
from harness.core.records import (
    ENVIRONMENT_FILE,
    FORMAT,
    OUTCOME_FILE,
    POINT_FILE,
    SAMPLES_FILE,
    Environment,
    Outcome,
    PointRecord,
    SampleRecord,
)

EXPECTED_RECORDS = "records"  # the key, in an Environment's details, of the number of records that the point makes

Status = Literal["ok", "failed", "incomplete"]
Record = TypeVar("Record", PointRecord, Environment, Outcome, SampleRecord)


class Damaged(UserError):
    """A stored file is not what harness wrote. A file of a newer format is a plain UserError."""


@dataclass(frozen=True)
class PointFolder:
    path: Path

    def point(self) -> PointRecord:
        record = self._read(PointRecord, POINT_FILE)
        if record is None:
            raise Damaged(f"{self.path} has no {POINT_FILE}")
        return record

    def environment(self) -> Environment | None:
        return self._read(Environment, ENVIRONMENT_FILE)

    def outcome(self) -> Outcome | None:
        return self._read(Outcome, OUTCOME_FILE)

    def status(self) -> Status:
        outcome = self.outcome()
        return outcome.status if outcome else "incomplete"

    def sample_lines(self) -> list[bytes]:
        """The whole lines of the sample log, unparsed and without their newlines."""
        *lines, tail = (self._bytes(SAMPLES_FILE) or b"").split(b"\n")
        # A kill can tear the last line, but not that of a point which went on to finish.
        return [*lines, tail] if tail and self.status() == "ok" else lines

    def sample_dicts(self) -> list[dict[str, Any]]:
        """The records as plain JSON, which is quicker than `samples`."""
        path = self.path / SAMPLES_FILE
        return [_parse(line, path, number) for number, line in enumerate(self.sample_lines(), 1) if line.strip()]

    def samples(self) -> list[SampleRecord]:
        records = [_build(SampleRecord, values, self.path / SAMPLES_FILE) for values in self.sample_dicts()]
        for record in records:
            record.ratios = {name: (top, bottom) for name, (top, bottom) in record.ratios.items()}
        return records

    def _read(self, kind: type[Record], name: str) -> Record | None:
        content, path = self._bytes(name), self.path / name
        return None if content is None else _build(kind, _parse(content, path), path)

    def _bytes(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"cannot read {self.path / name}: {error.strerror}") from error


def point_folders(directory: Path | str) -> list[PointFolder]:
    """The points of a results folder, by name; or the one point that `directory` is. Hidden folders are skipped."""
    root = Path(directory).expanduser()
    require(root.is_dir(), f"no results folder at {root}")
    if (root / POINT_FILE).is_file():
        return [PointFolder(root)]
    return [PointFolder(path.parent) for path in sorted(root.glob(f"[!.]*/{POINT_FILE}"))]


def _parse(content: bytes, path: Path, line: int | None = None) -> dict[str, Any]:
    try:
        values = _loads(content)
        newer = values["format"] > FORMAT
    except (ValueError, TypeError, KeyError) as error:
        where = f"{path}, line {line}," if line else path
        raise Damaged(f"{where} is damaged: it is not a JSON object with a format number") from error
    if newer:
        raise UserError(f"{path} has format {values['format']}, and this harness reads up to {FORMAT}: upgrade harness")
    return values


def _loads(content: bytes) -> Any:
    """orjson is three times as quick, but refuses the NaN that Python writes for a figure that has no value."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return json.loads(content)


def _build(kind: type[Record], values: dict[str, Any], path: Path) -> Record:
    """Unknown keys are dropped, so that a field can be added without a new format."""
    try:
        return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
    except TypeError as error:
        raise Damaged(f"{path} is damaged: {error}") from error
