"""From overrides and sweep files to validated points. Imports no torch."""

from harness.core.point import Point
from harness.plan.config import create_hydra
from harness.plan.planner import make_plan
from harness.plan.request import compose_main

__all__ = ["plan_points"]


def plan_points(overrides: list[str]) -> list[Point]:
    """The points that `harness -m OVERRIDES` would run, baselines included."""
    loader = create_hydra().config_loader
    plan = make_plan(loader, compose_main(loader, "config", overrides), overrides)
    return [planned.point for planned in plan.points]
