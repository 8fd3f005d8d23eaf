"""`harness list`: what can be chosen, with its knobs and their defaults."""

import argparse
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from harness.commands.hydra.source import HydraSource
from harness.core import registry
from harness.core.backend_config import BACKENDS
from harness.core.errors import UserError, require_choice
from harness.plan.config import defaults
from harness.plan.expansion import expand_sweep
from harness.plan.keys import BASELINE
from harness.plan.spelling import spell
from harness.plan.sweep_file import load, sweep_files

Entry = tuple[str, str, list[str]]  # a name, what it is, and its keys with their defaults
_WIDTH = 120


def show(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="harness list", description="Show what can be chosen, and its knobs.")
    parser.add_argument("words", nargs="*", metavar="WHAT", help=f"any of {', '.join(_TOPICS)}; or plugins=[my.py]")
    parser.add_argument("--config-dir", "-cd", help="a folder with presets and sweeps of your own")
    arguments = parser.parse_intermixed_args(argv)
    topics = [word for word in arguments.words if "=" not in word]
    for topic in topics:
        require_choice("topic", topic, _TOPICS)
    source = HydraSource([word for word in arguments.words if "=" in word], config_dir=arguments.config_dir)
    expand_sweep(source)  # loads the plugins
    print("\n\n".join(_section(topic, source) for topic in topics or _TOPICS))


def _section(topic: str, source: HydraSource) -> str:
    key, find = _TOPICS[topic]
    entries = list(find(source))
    width = max((len(name) for name, _, _ in entries), default=0)
    lines, indent = [f"{topic} ({key}=NAME)"], " " * (width + 6)
    for name, description, knobs in entries:
        lines.append(f"  {name:{width}}  {description}".rstrip())
        text = "  ".join(knobs)
        lines += textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(lines)


def _models(source: HydraSource) -> Iterator[Entry]:
    for name in source.options("model"):
        preset = source.preset(name)
        others = ", ".join(key for key in preset if key != "id")
        yield name, preset.get("id", "") + (f" (sets {others})" if others else ""), []


def _datasets(source: HydraSource) -> Iterator[Entry]:
    known = registry.datasets()
    for name in source.options("dataset"):
        yield (
            (name, _summary(known[name]), _knobs("dataset", known[name])) if name in known else (name, "A preset.", [])
        )


def _backends(_: HydraSource) -> Iterator[Entry]:
    for name, backend in BACKENDS.items():
        yield name, _summary(backend), _knobs("backend", backend)


def _methods(_: HydraSource) -> Iterator[Entry]:
    yield BASELINE, "The baseline. Other methods can be joined: method=a+b.", []
    for name, method in registry.methods().items():
        commands = [f"(command: harness {command})" for command in method.commands]
        aliases = [f"({alias} is short for {name}.{alias})" for alias in method.aliases]
        yield name, _summary(method), _knobs(name, method) + aliases + commands


def _scorers(_: HydraSource) -> Iterator[Entry]:
    return ((name, _summary(scorer), []) for name, scorer in registry.scorers().items())


def _sweeps(source: HydraSource) -> Iterator[Entry]:
    for name, path in sorted(sweep_files(source).items()):
        try:
            content = load(path)
        except UserError as error:
            content = {"description": f"(unreadable: {error})"}
        sizes = content.get("sizes")
        yield (
            name,
            str(content.get("description", "")),
            [f"size={size}" for size in sizes] if isinstance(sizes, dict) else [],
        )


def _summary(cls: type) -> str:
    first = (cls.__doc__ or "").strip().partition("\n")[0]
    return "" if first.startswith(f"{cls.__name__}(") else first  # a dataclass's own docstring is its signature


def _knobs(prefix: str, cls: type) -> list[str]:
    return [f"{prefix}.{key}={_default(value)}" for key, value in defaults(cls).items()]


def _default(value: Any) -> str:
    return "(required)" if value == "???" else spell(value)


_TOPICS: dict[str, tuple[str, Callable[[HydraSource], Iterator[Entry]]]] = {
    "models": ("model", _models),
    "datasets": ("dataset", _datasets),
    "methods": ("method", _methods),
    "backends": ("backend", _backends),
    "scorers": ("dataset.scorer", _scorers),
    "sweeps": ("sweep", _sweeps),
}
