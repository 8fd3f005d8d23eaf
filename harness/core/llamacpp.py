"""What planning needs to know of llama.cpp: its flags, its build, and the content of a GGUF file."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.core.digest import digest, file_digest
from harness.core.errors import UserError, require, unknown
from harness.core.paths import user_cache

GivenFlags = Any  # text, a list of words, or a mapping; OmegaConf has no type for that choice
Flags = dict[str, tuple[str, ...]]  # each flag, with the words that follow it

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ANSWER_S = 60
_RESERVED = {
    "--model": "give backend.gguf",
    "--model-url": "download the file, and give backend.gguf",
    "--hf-repo": "download the file, and give backend.gguf",
    "--host": "harness chooses the address",
    "--port": "harness chooses the address",
    "--api-prefix": "harness chooses the address",
    "--api-key": "harness makes a key for each server",
    "--alias": "harness names the model",
    "--seed": "give seed",
    "--temp": "give temperature",
    "--top-p": "give top_p",
    "--top-k": "every request turns it off, to sample as the other back ends do",
    "--min-p": "every request turns it off, to sample as the other back ends do",
    "--repeat-penalty": "every request turns it off, to sample as the other back ends do",
    "--n-predict": "give max_new_tokens",
    "--ignore-eos": "give ignore_eos=true",
}


@dataclass(frozen=True)
class Build:
    version: str
    digest: str  # of the program, as builds of one version differ in speed


def parse_flags(given: GivenFlags, key: str) -> Flags:
    """In a mapping, `true` stands for a flag with no value, and `false` or `null` leaves the flag out."""
    flags: Flags = {}
    flag = None
    for word in _words(given, key):
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flag = name.replace("_", "-")
            require(flag not in flags, f"{key} gives {flag} twice")
            flags[flag] = (value,) if equals else ()
        else:
            require(flag, f"{key} must start with a flag such as --cache-type-k, not '{word}'")
            flags[flag or ""] += (word,)
    return flags


def _words(given: GivenFlags, key: str) -> list[str]:
    if isinstance(given, dict):
        words = []
        for name, value in given.items():
            if value is not None and value is not False:
                words += [name if name.startswith("-") else f"--{name}", *([] if value is True else [str(value)])]
        return words
    if isinstance(given, list):
        return [str(word) for word in given]
    try:
        return shlex.split(str(given or ""))
    except ValueError as error:
        raise UserError(f"cannot read {key}: {error}") from error


def flag_words(flags: Flags) -> list[str]:
    return [word for flag, values in flags.items() for word in (flag, *values)]


def flag_text(flags: Flags) -> str:
    return shlex.join(flag_words(flags))


def find_flag(flags: Flags, name: str, binary: str) -> tuple[str, ...] | None:
    """The values of a flag under any of its names; None if it is not given."""
    names = _flag_names(binary).get(name, (name,))
    return next((values for flag, values in reversed(flags.items()) if flag in names), None)


def check_flags(flags: Flags, binary: str) -> None:
    """Flags come and go between versions, so the program's own help decides."""
    for flag in flags:
        if flag not in _flag_names(binary):
            raise unknown("llama-server flag", flag, _flag_names(binary))
    for flag, instead in _RESERVED.items():
        require(find_flag(flags, flag, binary) is None, f"llama-server's {flag} cannot be given: {instead}")


def flags_by_content(flags: Flags) -> dict[str, list[str]]:
    """A value that names a file, such as a draft model, counts by its content."""
    return {flag: [_content_or_word(word) for word in values] for flag, values in flags.items()}


def _content_or_word(word: str) -> str:
    if word.endswith(".gguf") and "," not in word:
        return gguf_digest(word)
    return _remembered_digest(Path(word)) if os.path.isfile(word) else word  # noqa: PTH113 - Path raises on long text


def gguf_digest(file: str) -> str:
    """Of all its parts, where the file is split."""
    paths = [Path(file).expanduser()]
    if part := _PART.fullmatch(paths[0].name):
        paths = [paths[0].with_name(f"{part[1]}-{at + 1:05}-of-{part[2]}.gguf") for at in range(int(part[2]))]
    for path in paths:
        require(path.is_file(), f"the GGUF file {path} does not exist")
        with path.open("rb") as opened:
            require(opened.read(4) == b"GGUF", f"{path} is not a GGUF file")
    return digest([_remembered_digest(path) for path in paths])


def _remembered_digest(path: Path) -> str:
    """Weights take a minute to read, so their digest is kept until the file changes."""
    stat = path.stat()
    note = user_cache("digests") / digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    if not note.is_file():
        unfinished = note.with_suffix(f".{os.getpid()}")
        unfinished.write_text(file_digest(path))
        unfinished.replace(note)
    return note.read_text()


def find_binary(binary: str) -> str:
    found = shutil.which(os.path.expanduser(binary))  # noqa: PTH111 - Path would drop a leading ./
    require(found, f"cannot find the program {binary}: put llama-server on PATH, or give backend.binary=FILE")
    return found or ""


def server_environment() -> dict[str, str]:
    """llama-server also takes flags from LLAMA_ARG_* variables, which no point would record."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


def identify_build(binary: str) -> Build:
    path = Path(find_binary(binary))
    answer = _ask(binary, "--version")
    version = re.search(r"^version: *(.+)", answer, re.MULTILINE)
    require(version, f"{binary} is not llama-server: asked for its version, it says '{last_line(answer.splitlines())}'")
    assert version
    return Build(version[1].strip(), _remembered_digest(path))


def last_line(lines: Iterable[str]) -> str:
    return next((line.strip() for line in reversed(list(lines)) if line.strip()), "")


def _flag_names(binary: str) -> dict[str, tuple[str, ...]]:
    """Each flag in the help, with all its names."""
    lists = re.findall(rf"^(?:{_FLAG.pattern}, +)*{_FLAG.pattern}", _ask(binary, "--help"), re.MULTILINE)
    return {name: names for names in (tuple(_FLAG.findall(each)) for each in lists) for name in names}


def _ask(binary: str, flag: str) -> str:
    path = Path(find_binary(binary)).absolute()
    return _answer(path, flag, path.stat().st_ctime_ns)


@cache
def _answer(program: Path, flag: str, _changed_ns: int) -> str:
    try:
        asked = subprocess.run(
            [program, flag],
            env=server_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"cannot run {program}: {error}") from error
    return f"{asked.stdout}\n{asked.stderr}"
