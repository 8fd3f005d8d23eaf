"""The container of traces and predictors: safetensors, with a versioned JSON header. Needs no torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from harness.core.errors import UserError, require

FORMATS = {"trace": 2, "examples": 1, "predictor": 1}  # by kind
Arrays = dict[str, np.ndarray]


def write_stored(path: Path, kind: str, header: Mapping[str, Any], arrays: Arrays) -> None:
    """The file appears whole or not at all."""
    metadata = {"harness": orjson.dumps({"kind": kind, "format": FORMATS[kind], **header}).decode()}
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"cannot write {path}: {error}") from error


def read_header(path: Path, kind: str) -> dict[str, Any]:
    require(path.is_file(), f"{kind} file {path} does not exist")
    with explained(path, kind), safe_open(path, framework="numpy") as file:
        header: dict[str, Any] = orjson.loads((file.metadata() or {}).get("harness", "{}"))
        require(header.get("kind") == kind, f"{path} is not a {kind} file of harness")
        require(header["format"] <= FORMATS[kind], f"{path} has format {header['format']}: upgrade harness to read it")
    return header


def read_arrays(path: Path, kind: str) -> Arrays:
    with explained(path, kind):
        return load_file(path)


@contextmanager
def explained(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a sound {kind} file: {error}") from error
