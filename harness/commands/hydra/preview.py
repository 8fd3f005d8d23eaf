"""Prepares overrides for Hydra's own displays, such as --cfg job, so that they show what a run would use."""

from harness.commands.hydra.source import HydraSource
from harness.core import registry
from harness.core.backend_config import BACKENDS
from harness.core.errors import require
from harness.core.models import ModelConfig
from harness.core.workload import Slo
from harness.plan.compose import Composer
from harness.plan.config import TOP_LEVEL, build_top_level, convert
from harness.plan.expansion import expand_sweep
from harness.plan.planner import require_keys_apply
from harness.plan.spelling import spell


def checked_overrides(source: HydraSource) -> list[str]:
    """Checks keys and types, spells aliases out, and takes in a sweep file. Reads no model and no data."""
    if not source.arguments:
        return []
    expansion = expand_sweep(source)
    given, *others = expansion.assignments
    require(not others, "a config is shown for one point: dry_run=true lists the points of a grid")
    composed = Composer(source, lambda _: None).compose(given)
    require_keys_apply(expansion, [composed])
    config = composed.config
    for section in TOP_LEVEL:
        build_top_level(section, config)
    owners: dict[str, type] = {
        "model": ModelConfig,
        "dataset": registry.datasets()[config["dataset"]["name"]],
        "backend": BACKENDS[config["backend"]["name"]],
        "slo": Slo,
        **registry.methods(),
    }
    for prefix, _, key in (key.partition(".") for key in composed.applied if key.count(".") == 1):
        convert(owners[prefix], key, given[f"{prefix}.{key}"], f"{prefix}.")
    dropped = {f"model.{key}": config["model"][key] for key in composed.base.preset_config if key != "overrides"}
    values = (dropped if "model.id" in given else {}) | {key: given[key] for key in composed.applied}
    spelt = [f"++{key}={spell(value, escape=False)}" for key, value in values.items()]
    return [*source.main.hydra.overrides.hydra, *composed.base.choices, *spelt]
