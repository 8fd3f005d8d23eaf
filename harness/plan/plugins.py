"""Users' own code in a point: its part in the identity, and how a worker finds it."""

import sys
from pathlib import Path

from harness.core import registry
from harness.core.dataset import Dataset
from harness.core.digest import file_digest
from harness.core.errors import UserError


def dataset_classes(dataset: Dataset) -> list[type]:
    scorer = registry.scorers().get(getattr(dataset, "scorer", None) or "")
    return [type(dataset), scorer] if scorer else [type(dataset)]


def code_digests(classes: list[type]) -> list[str]:
    """The content of the users' files that define these classes or their bases."""
    return [file_digest(_file(base)) for cls in classes for base in cls.__mro__ if _is_foreign(base)]


def plugins_for(classes: list[type], given: list[str]) -> list[str]:
    """What a worker must load. Besides what was given, a calling program may have imported a class itself."""
    plugins = [str(Path(plugin).expanduser().resolve()) if plugin.endswith(".py") else plugin for plugin in given]
    for cls in filter(_is_foreign, classes):
        plugins.append(str(_file(cls)) if cls.__module__.startswith("harness_plugin_") else cls.__module__)
    return list(dict.fromkeys(plugins))


def _is_foreign(cls: type) -> bool:
    package = cls.__module__.split(".")[0]
    return package not in ("harness", "methods") and package not in sys.stdlib_module_names


def _file(cls: type) -> Path:
    file = None if cls.__module__ == "__main__" else getattr(sys.modules[cls.__module__], "__file__", None)
    if file is None:
        raise UserError(f"workers cannot import {cls.__name__}: put it in a file of its own, and give plugins=[FILE]")
    return Path(file)
