"""Prepares overrides for Hydra's own displays, such as --cfg job, so that they show what a run would use."""

from hydra.core.config_loader import ConfigLoader

from harness.core import registry
from harness.core.backend_config import BACKENDS
from harness.core.errors import require
from harness.core.models import ModelConfig
from harness.core.workload import Slo
from harness.plan import overrides
from harness.plan.compose import Composer
from harness.plan.config import TOP_LEVEL, build_top_level, convert
from harness.plan.planner import require_keys_apply
from harness.plan.request import compose_main, read_request


def checked_overrides(loader: ConfigLoader, config_name: str, arguments: list[str]) -> list[str]:
    """Checks keys and types, spells aliases out, and takes in a sweep file. Reads no model and no data."""
    if not arguments:
        return []
    main = compose_main(loader, config_name, arguments)
    request = read_request(loader, main, arguments)
    require(len(request.rows) == 1, "a config is shown for one point: dry_run=true lists the points of a grid")
    row = request.rows[0]
    composed = Composer(loader, main, lambda _: None).compose(row)
    require_keys_apply(request, [composed])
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
        convert(owners[prefix], key, row[f"{prefix}.{key}"], f"{prefix}.")
    dropped = {f"model.{key}": config["model"][key] for key in composed.base.preset_config if key != "overrides"}
    values = (dropped if "model.id" in row else {}) | {key: row[key] for key in composed.applied}
    spelt = [f"++{key}={overrides.spell(value, escape=False)}" for key, value in values.items()]
    return [*main.hydra.overrides.hydra, *composed.base.choices, *spelt]
