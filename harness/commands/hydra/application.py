"""The Hydra application: its flags, and the one path by which a point runs, with or without -m."""

import argparse
import sys

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode

from harness.commands.hydra.jobs import run_job
from harness.commands.hydra.preview import checked_overrides
from harness.core.errors import require
from harness.launch.sweep import Swept
from harness.plan import overrides
from harness.plan.config import create_hydra, one_line_errors
from harness.plan.request import compose_main
from harness.results import summary


def parse_flags(argv: list[str]) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = get_args_parser()
    parser.prog = "harness"
    parser.set_defaults(config_name="config")
    flags, unknown = parser.parse_known_intermixed_args(argv)
    require(not unknown, f"unknown option {' '.join(unknown)}: keys are written key=value; see `harness --help`")
    require(flags.experimental_rerun is None, "--experimental-rerun is not supported: force=true runs points again")
    return parser, flags


def main(argv: list[str]) -> int:
    parser, flags = parse_flags(argv)
    hydra = create_hydra(flags.config_dir, flags.config_path)
    if flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion:
        _show(hydra, parser, flags)
        return 0
    swept = sweep(hydra, flags)
    if swept.plan.settings.dry_run:
        return 0
    print(summary(swept.store.root, [planned.point.id for planned in swept.plan.points]))
    if swept.unfinished:
        print(f"{len(swept.unfinished)} of the points did not finish: the same command retries them", file=sys.stderr)
    return 1 if swept.unfinished else 0


def sweep(hydra: Hydra, flags: argparse.Namespace) -> Swept:
    config = compose_main(hydra.config_loader, flags.config_name, flags.overrides)
    if not flags.multirun and config.hydra.mode is not RunMode.MULTIRUN:
        for each in overrides.parse(flags.overrides):
            hint = "add -m to sweep, or write [a,b] for a list and \"'a,b'\" for text"
            require(not each.is_sweep_override(), f"{each.input_line} has several values: {hint}")
    ours = config.hydra.sweeper._target_.endswith(".HarnessSweeper")
    require(ours, "points need harness's own sweeper: leave hydra/sweeper alone, and have your config extend `config`")
    if any(line.startswith(("hydra.run.dir=", "hydra.sweep.dir=")) for line in config.hydra.overrides.hydra):
        print("note: results go to the folder that output= names, not to Hydra's", file=sys.stderr)
    if not HydraConfig.initialized():  # for ${hydra:...}; a calling Hydra program keeps its own
        HydraConfig.instance().set_config(config)
    callbacks = Callbacks(config)
    context = HydraContext(hydra.config_loader, callbacks)
    callbacks.on_multirun_start(config=config, config_name=flags.config_name)
    with one_line_errors():
        sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=run_job, config=config)
    swept: Swept = sweeper.sweep(flags.overrides)
    callbacks.on_multirun_end(config=config, config_name=flags.config_name)
    return swept


def _show(hydra: Hydra, parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    """Hydra's own displays."""
    name = flags.config_name
    if not flags.shell_completion:
        flags.overrides = checked_overrides(hydra.config_loader, name, flags.overrides)
    with one_line_errors():
        if flags.help:
            hydra.app_help(name, parser, flags)
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, flags)
        elif flags.cfg:
            hydra.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, name, flags.overrides)
        else:
            hydra.shell_completion(name, flags.overrides)
