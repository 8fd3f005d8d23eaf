"""Finds methods, data sets and scorers: the shipped ones, installed plugins and users' own files."""

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from harness.core.dataset import Dataset, Scorer
from harness.core.digest import digest
from harness.core.errors import UserError, require
from harness.core.method import Method

_SHIPPED_PACKAGES = ("methods", "harness.data.sets", "harness.data.scorers")
_ENTRY_POINT_GROUP = "harness.plugins"
_registered: dict[type, dict[str, Any]] = {Method: {}, Dataset: {}, Scorer: {}}

Class = TypeVar("Class", bound=type[Method] | type[Dataset] | type[Scorer])


def register(cls: Class) -> Class:
    """Class decorator: offers `cls`, a subclass of Method, Dataset or Scorer, under its attribute `name`."""
    bases = [base for base in _registered if issubclass(cls, base)]
    require(bases, f"{cls.__name__} must derive from Method, Dataset or Scorer to be registered")
    require(getattr(cls, "name", None), f"{cls.__name__} needs a class attribute `name`")
    earlier = _registered[bases[0]].get(cls.name, cls)
    require(earlier.__module__ == cls.__module__, f"the name '{cls.name}' is taken by {earlier.__module__}")
    _registered[bases[0]][cls.name] = cls
    return cls


def methods() -> dict[str, type[Method]]:
    return _found(Method)


def datasets() -> dict[str, type[Dataset]]:
    return _found(Dataset)


def scorers() -> dict[str, type[Scorer]]:
    return _found(Scorer)


def load_plugins(plugins: Iterable[str]) -> None:
    """Imports each `.py` file or module once, so that what it registers is found."""
    _discover()
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                _import_file(Path(plugin).expanduser().resolve())
            else:
                importlib.import_module(plugin)
        except (ImportError, OSError, SyntaxError) as error:
            raise UserError(f"cannot load plugin {plugin}: {error}") from error


@cache
def _import_file(path: Path) -> None:
    name = f"harness_plugin_{digest(str(path))[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _found(base: type) -> dict[str, Any]:
    _discover()
    return dict(sorted(_registered[base].items()))


@cache
def _discover() -> None:
    for name in _SHIPPED_PACKAGES:
        package = importlib.import_module(name)
        home = Path(__file__).resolve().parents[2]
        shipped = Path(package.__file__ or "").resolve().is_relative_to(home / name.replace(".", "/"))
        require(shipped, f"{package.__file__} hides harness's own '{name}' package: rename it, or run `harness`")
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{name}.{module.name}")
    for entry_point in importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP):
        entry_point.load()
