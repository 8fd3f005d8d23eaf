"""What planning needs of the command line and the config files. harness/commands/hydra provides it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from omegaconf import DictConfig

Config = dict[str, Any]


@dataclass(frozen=True)
class GroupChoice:
    """The config files merged under one choice of groups, such as a model and a data set."""

    config: Config
    overrides: list[str]  # those that chose the groups
    preset: str  # the name of the model's preset


class ConfigSource(Protocol):
    main: DictConfig  # the config that holds for the whole sweep
    launcher: DictConfig
    groups: list[str]  # the keys that choose a config file, such as `model`
    user_folders: list[Path]  # what --config-dir names
    flags: list[str]  # the options that found the config

    def overrides(self, only: str | None = None) -> list[tuple[str, list[Any]]]:
        """The command line's keys in order, each with its values; with `only`, just that key."""

    def sweep_values(self, key: str, text: str) -> list[Any]:
        """The values of a sweep function, such as range(1,4)."""

    def choose(self, options: dict[str, Any]) -> GroupChoice:
        """Composes the config, given an option for some of the groups."""

    def preset(self, name: str) -> Config:
        """What a model preset's own file sets."""

    def offer_registered(self) -> None:
        """Makes the methods and data sets of plugins that were just loaded available."""
