"""`harness fetch`: downloads all that a sweep reads, so that it can then run with HF_HUB_OFFLINE=1."""

from pathlib import Path

from harness.commands.hydra.application import open_source, parse_flags
from harness.core.models import ModelConfig, ModelParts, models_resolved
from harness.core.point import Point
from harness.plan import models
from harness.plan.planner import make_plan
from harness.plan.points import stand_in_labels
from harness.runner.job import Job
from harness.runner.model_cache import ModelCache

_USAGE = """usage: harness fetch [--config-dir DIR] [--config-name NAME] [KEY=VALUE ...]

Downloads the models, adapters, tokenizers and data of the sweep that `harness -m` would run with the same arguments.
It needs no GPU. Afterwards the sweep runs with HF_HUB_OFFLINE=1."""


def fetch(argv: list[str]) -> None:
    _, flags = parse_flags(argv)
    if flags.help:
        print(_USAGE)
        return
    # Planned as a dry run, because a machine with a network often lacks the GPUs that the sweep names.
    flags.overrides.append("dry_run=true")
    with models_resolved() as methods_models:
        plan = make_plan(open_source(flags))
    points = [planned.point for planned in plan.points if stand_in_labels(planned.point.methods) is None]
    _fetch_models(points, methods_models)
    _fetch_data(points)


def _fetch_models(points: list[Point], methods_models: list[ModelConfig]) -> None:
    wanted = [
        (point.model, point.backend.name in models.LOADING_BACKENDS and not point.model.random_weights)
        for point in points
    ]
    wanted += [(model, True) for model in methods_models]
    for model, weights in {repr(each): each for each in wanted}.values():
        parts = ModelParts(model)
        parts.download(weights)
        print(f"model {model.id} at {parts.facts.revision}{'' if weights else ', without weights'}")


def _fetch_data(points: list[Point]) -> None:
    """By loading the samples, which is sure to touch every file that a worker will."""
    for point in {repr((point.dataset, point.workload.limit, point.workload.seed)): point for point in points}.values():
        job = Job(point, ModelCache(), Path())
        keys = "".join(f" dataset.{key}={value}" for key, value in point.dataset.knobs().items())
        print(f"dataset={point.dataset.name}{keys}: {len(job.samples)} samples")
