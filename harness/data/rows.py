"""Reads JSON Lines, JSON, CSV, Parquet and text files as rows, lazily. Every error names the file and line."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from harness.core.errors import UserError, require
from harness.data.row import Row, column_key

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_CHUNK_CHARACTERS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_rows(path: str | Path, columns: Sequence[str]) -> Iterator[Row]:
    """The rows of a file, read by its suffix. Each has all of `columns`; a line of plain text fills the first."""
    path = Path(path).expanduser()
    require(path.is_file(), f"{path} is a folder, not a file" if path.is_dir() else f"file {path} does not exist")
    suffix = path.suffix.lower()
    require(suffix in SUFFIXES, f"{path}: cannot tell its format; its name must end in one of {', '.join(SUFFIXES)}")
    with opened(path, binary=suffix == ".parquet") as file:
        yield from parse_rows(file, str(path), columns)


@contextmanager
def opened(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    try:
        with path.open("rb") if binary else path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it with the UTF-8 encoding") from error


def parse_rows(file: IO[Any], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """As `read_rows`, for a file that is already open."""
    found = False
    for row in _READERS[Path(name).suffix.lower()](file, name, columns):
        for column in columns:
            row.value(column)
        found = True
        yield row
    require(found, f"{name} has no rows")


def _object_row(where: str, value: object) -> Row:
    require(isinstance(value, dict), f"{where}: expected a JSON object, not {json.dumps(value):.40}")
    assert isinstance(value, dict)
    return Row(where, value)


def _json_lines(file: IO[str], name: str, _columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if text := line.lstrip("\ufeff").strip():  # files joined by `cat` keep their marks
            require(text[0] != "[", f"{name}:{number}: an array, not an object: a JSON array's file must end in .json")
            try:
                yield _object_row(f"{name}:{number}", json.loads(text))
            except json.JSONDecodeError as error:
                raise UserError(f"{name}:{number}: broken JSON: {error.msg} (character {error.colno})") from error


def _json(file: IO[str], name: str, _columns: Sequence[str]) -> Iterator[Row]:
    """An array of objects, or objects one after another, with about one chunk of it in memory."""
    decoder = json.JSONDecoder()
    text, at, line = "", 0, 1
    started = in_array = False
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        assert gap
        line, at = line + gap.group().count("\n"), gap.end()
        if text.startswith("]" if in_array else "[", at) and (in_array or not started):
            started, in_array, at = True, not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if cut_short and (more := file.read(max(_CHUNK_CHARACTERS, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                require(not in_array, f"{name}:{line}: broken JSON: the file ends before the closing ]")
                return
            line += text.count("\n", at, error.pos)
            raise UserError(f"{name}:{line}: broken JSON: {error.msg}") from error
        yield _object_row(f"{name}:{line}", value)
        started, line, at = True, line + text.count("\n", at, end), end


def _split(line: str) -> tuple[str, list[str]]:
    """By the separator that gives the most cells."""
    splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _SEPARATORS}
    separator = max(splits, key=lambda each: len(splits[each]))
    return separator, [cell.strip() for cell in splits[separator]]


def _find_header(lines: Sequence[str], name: str, columns: Sequence[str]) -> int:
    """The first line that names the columns, unless it is a title over a wider one that does."""
    names = [[cell for cell in _split(line)[1] if cell] for line in lines]
    filled = [index for index, cells in enumerate(names) if cells]
    require(filled, f"{name} has no rows")
    missing = {index: [c for c in columns if column_key(c) not in map(column_key, names[index])] for index in filled}
    for index, following in zip(filled, [*filled[1:], filled[-1]], strict=True):
        if not missing[index]:
            is_title = len(names[index]) == 1 < len(names[following]) and not missing[following]
            return following if is_title else index
    nearest = min(filled, key=lambda index: (len(missing[index]), len(names[index]) == 1))
    found = ", ".join(map(repr, names[nearest]))
    raise UserError(f"{name}:{nearest + 1}: no column '{missing[nearest][0]}'; found {found:.200}")


def _csv(file: IO[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a book
    top = list(islice(file, _HEADER_WITHIN_LINES))
    index = _find_header(top, name, columns)
    separator, header = _split(top[index])
    if len(header) == 1:
        separator = "\x1f"  # nothing separates, so a comma is part of the text
    repeated = next((cell for cell in header if cell and header.count(cell) > 1), None)
    require(not repeated, f"{name}:{index + 1}: two columns are named '{repeated}'")
    width = max(position for position, cell in enumerate(header, 1) if cell)
    reader = csv.reader(chain(top[index + 1 :], file), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}:{index + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{where}: broken quotes ({error}): double each quote inside a quoted cell") from error
        if cells is None:
            return
        if "".join(cells).strip() in ("", "```") or [cell.strip() for cell in cells] == header:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            hint = f": quote a cell that holds {separator!r}" if len(cells) > width else ""
            raise UserError(f"{where}: {len(cells)} cells where the header has {width}{hint}")
        yield Row(where, {column: cell for column, cell in zip(header, cells, strict=False) if column}, untyped=True)


def _parquet(file: IO[bytes], name: str, _columns: Sequence[str]) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        batches = ParquetFile(file).iter_batches(batch_size=256)
        for number, values in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Row(f"{name}, row {number}", values)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is not a sound Parquet file: {str(error).splitlines()[0]}") from error


def _text(file: IO[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        require("\0" not in line, f"{name}:{number}: not UTF-8 text: save it with the UTF-8 encoding")
        if line.strip():
            yield Row(f"{name}:{number}", {columns[0]: line.strip()})


_READERS: dict[str, Callable[[IO[Any], str, Sequence[str]], Iterable[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
    ".txt": _text,
}
SUFFIXES = tuple(_READERS)
