"""Reads JSON Lines, JSON, CSV, Parquet and text files as rows, lazily. Every error names the file and line."""

import ast
import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from harness.errors import UserError, require

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_CHUNK_CHARACTERS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def _key(column: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(column).strip().casefold())


def is_valid_text(text: str) -> bool:
    """JSON can spell half of a character, which no tokenizer takes."""
    return not _LONE_SURROGATE.search(text)


@dataclass(frozen=True)
class Row:
    """Column names match whatever their letter case, and with spaces or hyphens for underscores."""

    where: str  # file:line
    values: Mapping[str, Any]
    untyped: bool = False  # CSV, where every cell is text

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}")

    def _names(self, column: str) -> list[str]:
        return [name for name in self.values if _key(name) == _key(column)]

    def has(self, column: str) -> bool:
        return bool(self._names(column))

    def get(self, column: str) -> Any:
        """The value, or None where the column is absent."""
        names = self._names(column)
        if len(names) > 1:
            raise self.error(f"columns '{names[0]}' and '{names[1]}' have the same name")
        return self.values[names[0]] if names else None

    def value(self, column: str) -> Any:
        if not self.has(column):
            raise self.error(f"no column '{column}'; found {', '.join(map(repr, self.values)) or 'none'}")
        return self.get(column)

    def text(self, column: str, empty: bool = False) -> str:
        text = self._as_text(column, self.value(column))
        if not (empty or text.strip()):
            raise self.error(f"'{column}' is empty")
        return text

    def texts(self, column: str) -> tuple[str, ...]:
        """A list of texts, or one text. A CSV cell may spell the list as JSON or Python does."""
        value = self.value(column)
        if self.untyped and re.fullmatch(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", value, re.DOTALL):
            value = self._spelt_list(column, value.strip())
        if isinstance(value, list):
            return tuple(self._as_text(column, item) for item in value)
        text = self._as_text(column, value)
        return (text,) if text.strip() else ()

    def number(self, column: str) -> float:
        value = self.value(column)
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)) and not isinstance(value, bool):
                return number
        raise self.error(f"'{column}' must be a number such as 1.5, not {value!r:.40}")

    def _spelt_list(self, column: str, cell: str) -> Any:
        with suppress(ValueError):
            return json.loads(cell)
        # Python would join the items of NumPy's ['a' 'b'] into one.
        with suppress(ValueError, SyntaxError):
            if not re.search(r"""["']\s+["']""", cell):
                return ast.literal_eval(cell)
        raise self.error(f"""'{column}' is a broken list: write it as ["one", "two"]""")

    def _as_text(self, column: str, value: object) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, list | dict | bytes):
            raise self.error(f"'{column}' must be text, not {type(value).__name__}")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if not is_valid_text(text):
            raise self.error(f"'{column}' holds half of a Unicode character (a lone surrogate)")
        return text


def read_rows(path: str | Path, columns: Sequence[str]) -> Iterator[Row]:
    """The rows of a file, read by its suffix. Each has all of `columns`; a line of plain text fills the first."""
    path = Path(path).expanduser()
    require(path.is_file(), f"{path} is a folder, not a file" if path.is_dir() else f"file {path} does not exist")
    suffix = path.suffix.lower()
    require(suffix in SUFFIXES, f"{path}: cannot tell its format; its name must end in one of {', '.join(SUFFIXES)}")
    try:
        with path.open("rb") if suffix == ".parquet" else path.open(encoding="utf-8-sig") as file:
            yield from parse_rows(file, str(path), columns)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def parse_rows(file: IO[Any], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """As `read_rows`, for a file that is already open."""
    found = False
    try:
        for row in _READERS[Path(name).suffix.lower()](file, name, columns):
            for column in columns:
                row.value(column)
            found = True
            yield row
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text: save it with the UTF-8 encoding") from error
    require(found, f"{name} has no rows")


def _object_row(where: str, value: object) -> Row:
    require(isinstance(value, dict), f"{where}: expected a JSON object, not {json.dumps(value):.40}")
    assert isinstance(value, dict)
    return Row(where, value)


def _json_lines(file: IO[str], name: str, _columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if text := line.lstrip("\ufeff").strip():  # files joined by `cat` keep their marks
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


def _find_header(lines: Sequence[str], name: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, which tells the separator too."""
    nearest: tuple[int, list[str]] = (0, [])
    for index, line in enumerate(lines):
        splits = [(next(csv.reader([line], delimiter=s, skipinitialspace=True), []), s) for s in _SEPARATORS]
        splits.sort(key=lambda split: -len(split[0]))
        for cells, separator in splits:
            if any(cells) and {_key(column) for column in columns} <= {_key(cell) for cell in cells}:
                # With one column nothing separates, so a comma is part of the text.
                return index, separator if len(cells) > 1 else "\x1f", [cell.strip() for cell in cells]
        named = [cell.strip() for cell in splits[0][0] if cell.strip()]
        if len(nearest[1]) < min(len(named), 2):
            nearest = index, named
    require(nearest[1], f"{name} has no rows")
    missing = next(column for column in columns if _key(column) not in map(_key, nearest[1]))
    raise UserError(f"{name}:{nearest[0] + 1}: no column '{missing}'; found {', '.join(map(repr, nearest[1])):.200}")


def _csv(file: IO[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a book
    top = list(islice(file, _HEADER_WITHIN_LINES))
    index, separator, header = _find_header(top, name, columns)
    repeated = [cell for cell in header if cell and header.count(cell) > 1]
    require(not repeated, f"{name}:{index + 1}: two columns are named {repeated[:1]}")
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
        if not "".join(cells).strip() or [cell.strip() for cell in cells] == header:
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
