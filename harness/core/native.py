"""Compiles the sources in kernels/ for this host, once."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache

from filelock import FileLock

from harness.core.digest import digest, file_digest
from harness.core.errors import UserError, require
from harness.core.paths import shipped, user_cache, writing_to_cache

_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-shared")
_PREPROCESS_NOTHING = ("-dM", "-E", "-x", "c++", os.devnull)


def compiler() -> list[str]:
    """The command in $CXX, or `c++`."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    require(shutil.which(command[0]), f"no C++ compiler ('{command[0]}' was not found): install g++, or set CXX")
    return command


def has_openmp() -> bool:
    return "-fopenmp" in _command(*compiler())


def load_library(source_name: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """kernels/<source_name> as a shared library. ctypes releases the GIL during its calls."""
    return _load(source_name, (*_command(*compiler()), *flags))


@cache
def _command(*program: str) -> tuple[str, ...]:
    """Apple's compiler has no OpenMP, and before version 15 no -march=native."""

    def accepts(flag: str) -> bool:
        return not subprocess.run([*program, flag, *_PREPROCESS_NOTHING], capture_output=True, check=False).returncode

    has_threads = accepts("-fopenmp")
    if not has_threads and accepts("-fopenmp-simd"):
        print(f"note: native kernels will use one thread, as {program[0]} has no OpenMP", file=sys.stderr)
    tuning = ["-march=native"] if accepts("-march=native") else []
    return *program, *_FLAGS, *tuning, "-fopenmp" if has_threads else "-fopenmp-simd"


@cache
def _load(source_name: str, command: tuple[str, ...]) -> ctypes.CDLL:
    folder = shipped("kernels")
    sources = {path.name: file_digest(path) for path in folder.iterdir() if path.is_file()}
    # The predefined macros name the compiler and the processor's features: a cluster's nodes share one cache.
    macros = _run([*command, *_PREPROCESS_NOTHING], source_name)
    library = user_cache("kernels") / f"{digest([source_name, sources, command, sorted(macros.splitlines())])[:24]}.so"
    if not library.exists():  # a cache that is only readable still serves what it has
        with writing_to_cache(library.parent), FileLock(library.with_suffix(".lock")):
            if not library.exists():
                unfinished = library.with_suffix(".tmp")
                _run([*command, "-x", "c++", str(folder / source_name), "-o", str(unfinished)], source_name)
                unfinished.replace(library)
    return ctypes.CDLL(str(library))


def _run(command: list[str], source_name: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise UserError(f"{command[0]} could not compile kernels/{source_name}: {cause}")
    return done.stdout
