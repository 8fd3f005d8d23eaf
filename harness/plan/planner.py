"""From a command line to every point of its sweep, each validated and each there once."""

import sys
from dataclasses import dataclass
from functools import cache, cached_property

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig

from harness.core.errors import UserError, require
from harness.core.point import Point
from harness.core.records import PointRecord
from harness.plan import describe, keys
from harness.plan.backends import WrongBackend
from harness.plan.compose import Composed, Composer
from harness.plan.config import USER_PROVIDER, Selection, Settings, build_top_level
from harness.plan.devices import Site, gpu_groups, worker_gpus
from harness.plan.grid import require_within_limit
from harness.plan.points import Resolver, WrongModel, point_config
from harness.plan.request import Request, read_request

_GROUPS = ("dataset", "backend")  # which dotted keys they have depends on the option that is chosen


@dataclass
class Planned:
    point: Point
    composed: Composed

    @cached_property
    def columns(self) -> describe.Columns:
        return describe.columns(self.point, self.composed.base)


@dataclass
class Plan:
    points: list[Planned]  # each baseline before the first point that needs it
    settings: Settings
    flags: list[str]  # Hydra's flags that found the config

    def record(self, planned: Planned) -> PointRecord:
        point = planned.point
        config = point_config(point, self.settings.plugins)
        command = describe.command(planned.composed, config, self.flags)
        return PointRecord(point.id, point.baseline_id or None, planned.columns, config, command)


def make_plan(loader: ConfigLoader, main: DictConfig, arguments: list[str]) -> Plan:
    note = cache(lambda text: print(f"note: {text}", file=sys.stderr))
    request = read_request(loader, main, arguments)
    composer = Composer(loader, main, note)
    rows = [composer.compose(row) for row in request.rows]
    require_keys_apply(request, rows)
    settings = _settings(rows)
    site = Site.of(main.hydra.launcher, settings.devices, settings.dry_run)
    resolver = Resolver(site, (lambda reason: note(f"not checked: {reason}")) if settings.dry_run else None)
    points, skipped = _resolve(rows, resolver)
    for reason in skipped:
        note(reason)
    require_within_limit(len(points))
    on_gpu = any(planned.point.workload.device == "cuda" for planned in points)
    require(on_gpu or settings.devices is None, "devices names GPUs, but no point runs on one")
    if on_gpu and not site.elsewhere:
        worker_gpus(settings.devices)
    return Plan(points, settings, _flags(loader, main))


def _resolve(rows: list[Composed], resolver: Resolver) -> tuple[list[Planned], list[str]]:
    """The points, and why others are left out: a method is skipped on a model only if it suits another of the grid."""
    points: dict[str, Planned] = {}
    suited: set[str] = set()
    unsuited: list[tuple[Composed, WrongModel]] = []
    lacking: list[tuple[Composed, WrongBackend]] = []
    for row in rows:
        point = None
        try:
            point = resolver.point(row.config)
            suited.add(_method_settings(row))
        except WrongModel as error:
            unsuited.append((row, error))
        except WrongBackend as error:
            lacking.append((row, error))
            continue
        needs_baseline = point is None or (point.baseline_id and point.baseline_id not in points)
        if needs_baseline and build_top_level(Selection, row.config).baseline:
            baseline = resolver.baseline(row.config)
            points.setdefault(baseline.id, Planned(baseline, row))
        if point is not None:
            points.setdefault(point.id, Planned(point, row))
    for row, problem in unsuited:
        if _method_settings(row) not in suited:
            raise UserError(f"{row.config['model']['id']}: {problem}")
    for row, lack in lacking:
        if _method_settings(row) not in suited:
            raise lack
    skipped = [f"{row.config['method']} is skipped on {row.config['model']['id']}: {why}" for row, why in unsuited]
    return list(points.values()), skipped + [f"skipped: {why}" for _, why in lacking]


def _method_settings(row: Composed) -> str:
    return repr({key: value for key, value in row.config.items() if key not in ("model", "backend")})


def require_keys_apply(request: Request, rows: list[Composed]) -> None:
    """A file's keys may lose their owner when the command line narrows it; the command line's may not."""
    applied = {key for row in rows for key in row.applied}
    for key in dict.fromkeys(key for row in request.rows for key in row):
        owner = key.split(".")[0]
        narrowed = key not in request.typed and (owner if owner in _GROUPS else "method") in request.typed
        if "." in key and key not in applied and not narrowed:
            if owner in _GROUPS:
                names = " or ".join(dict.fromkeys(row.config[owner]["name"] for row in rows))
                raise UserError(f"{key} is not a key of {owner}={names}: see `harness list`")
            raise UserError(f"{key} is given, but no point selects {owner}: add method={owner}")


def _settings(rows: list[Composed]) -> Settings:
    first = rows[0].config
    for key in keys.SETTINGS:
        same = all(row.config[key] == first[key] for row in rows)
        require(same, f"{key} holds for the whole sweep, so it cannot vary; a list is written {key}=[a,b]")
    settings = build_top_level(Settings, first)
    require(settings.timeout is None or settings.timeout > 0, f"timeout must be above 0, not {settings.timeout}")
    require(not (settings.force and settings.only_failed), "give force=true or only_failed=true, not both")
    require(settings.output, "output must name a folder")
    gpu_groups(settings.devices)
    return settings


def _flags(loader: ConfigLoader, main: DictConfig) -> list[str]:
    flags = [f"--config-dir={source.path}" for source in loader.get_sources() if source.provider == USER_PROVIDER]
    name = main.hydra.job.config_name
    return flags if name == "config" else [*flags, f"--config-name={name}"]
