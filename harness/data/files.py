"""Finds and opens the files that a path names: one file, a pattern of shards or a folder, compressed or not."""

import bz2
import glob
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from harness.core.errors import UserError, require

UTF8 = "utf-8"


def _open_with_arrow(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path)


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_with_arrow,
    ".lz4": _open_with_arrow,
}


def format_suffix(name: str | Path) -> str:
    """The ending that tells the format: .jsonl for rows.jsonl.gz."""
    path = Path(str(name).lower())
    return (path.with_suffix("") if path.suffix in DECOMPRESSORS else path).suffix


def matches(path: str | Path) -> list[Path]:
    """The path itself if it exists, or else the files that it matches as a pattern, with shard 2 before shard 10."""
    path = Path(path).expanduser()
    if path.exists():
        return [path]
    found = filter(Path.is_file, map(Path, glob.iglob(str(path), recursive=True)))  # noqa: PTH207
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def file_states(path: str | Path) -> list[tuple[str, int, int]]:
    """Of every file that reading this path may touch. They change whenever its content does."""
    below = (file for found in matches(path) for file in (sorted(found.rglob("*")) if found.is_dir() else [found]))
    stats = ((file, file.stat()) for file in below if file.is_file())
    return [(str(file.resolve()), stat.st_size, stat.st_ctime_ns) for file, stat in stats]


@contextmanager
def opened(path: Path, binary: bool = False, encoding: str | None = None) -> Iterator[IO[Any]]:
    """`encoding` is the value of `dataset.encoding`. Files that have no such key give None, and must be UTF-8."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            if binary:
                yield file
            else:
                with as_text(file, str(path), encoding) as text:
                    yield text
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def as_text(file: IO[bytes], name: str, encoding: str | None) -> Iterator[IO[str]]:
    is_utf8 = re.fullmatch(r"utf[-_]?8", (encoding or UTF8).lower())
    remedy = "save it with the UTF-8 encoding"
    remedy += ", or name its own, as in dataset.encoding=cp1252 or utf-16" if encoding else ""
    refusal = f"{name} is not {'UTF-8' if is_utf8 else encoding} text: {remedy}"
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    require(not (is_utf8 and b"\0" in buffered.peek()[:2]), refusal)  # UTF-16 without a mark is valid UTF-8
    try:
        text = io.TextIOWrapper(buffered, "utf-8-sig" if is_utf8 else encoding)
    except LookupError:
        raise UserError(f"dataset.encoding={encoding} is not an encoding: try cp1252, utf-16 or gb18030") from None
    try:
        yield text
    except UnicodeError as error:
        raise UserError(refusal) from error
