"""From the command line and its sweep files to rows: for each point, the keys that differ from the config."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from harness.core import registry
from harness.core.errors import require, require_choice
from harness.plan import keys, overrides
from harness.plan.config import Settings, build, one_line_errors, plain, store_defaults
from harness.plan.grid import Grid, Product, Row, expand, override
from harness.plan.sweep_file import read_sweep

# What a sweep file says about its own model does not hold for another.
_DISPLACED = {"model": {"model.id", "model.revision"}, "model.id": {"model", "model.revision"}}


@dataclass
class Request:
    rows: list[Row]
    typed: set[str] = field(default_factory=set)  # the keys that the command line gave


def config_groups(loader: ConfigLoader) -> list[str]:
    """To Hydra every folder on the search path is a group, even one that is named like a key."""
    return [group for group in loader.list_groups("") if group not in ("hydra", "sweeps", *keys.field_types())]


def require_option(loader: ConfigLoader, group: str, option: Any) -> None:
    options = loader.get_group_options(group, ObjectType.CONFIG)
    if group == "model" and option not in options:
        require(
            "/" not in str(option), f"'{option}' is not a preset: for a hub id or a folder, write model.id={option}"
        )
    require_choice(group, option, options)


def compose_main(loader: ConfigLoader, config_name: str, arguments: list[str]) -> DictConfig:
    """The config that holds for the whole sweep: Hydra's own overrides, and groups such as `+experiment=`."""
    groups, shared = config_groups(loader), []
    for each in overrides.parse(arguments, loader):
        key, fixed = each.key_or_group, not each.is_sweep_override()
        if each.is_hydra_override() or (key in groups and key not in keys.sections() and fixed):
            if fixed and not each.is_delete() and "." not in key:
                require_option(loader, key, each.value())
            shared.append(str(each.input_line))
    with one_line_errors():
        return loader.load_configuration(config_name, shared, RunMode.MULTIRUN)


def read_request(loader: ConfigLoader, main: DictConfig, arguments: list[str]) -> Request:
    params = [f"{key}={value}" for key, value in (main.hydra.sweeper.get("params") or {}).items()]
    given = [each for each in overrides.parse([*params, *arguments], loader) if not each.is_hydra_override()]
    groups, configured = config_groups(loader), plain(main)

    def setting(key: str) -> list[Any]:
        found = [overrides.values_of(each) for each in given if each.key_or_group == key] or [[configured.get(key)]]
        return [getattr(build(Settings, {key: value}), key) for value in found[-1]]

    registry.load_plugins(plugin for plugins in setting("plugins") for plugin in plugins)
    names, sizes = [name for name in setting("sweep") if name], setting("size")
    require(names or sizes == [None], "size= chooses among a sweep file's sizes: add sweep=NAME")
    grid = [product for name in names for size in sizes for product in read_sweep(name, size, loader, groups)]
    store_defaults()
    columns = _columns(given, groups)
    return Request(expand(_narrowed(grid or [Product()], columns)), set(columns))


def _columns(given: list[Override], groups: list[str]) -> dict[str, list[Any]]:
    columns = {}
    for each in given:
        require(each.package is None, f"{each.input_line}: a group cannot be moved to another package")
        key = keys.canonical(each.key_or_group, groups)
        columns[key] = keys.normalised(key, overrides.values_of(each))
    return {key: values for key, values in columns.items() if key not in ("sweep", "size")}


def _narrowed(grid: Grid, columns: dict[str, list[Any]]) -> Grid:
    for key, values in columns.items():
        grid = override(grid, key, values)
    displaced = {other for key in columns for other in _DISPLACED.get(key, ())} - set(columns)
    return [product.without(displaced) for product in grid]
