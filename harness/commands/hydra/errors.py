"""Hydra's complaints about bad input, as one line."""

from contextlib import AbstractContextManager

from hydra.errors import HydraException

from harness.plan.config import one_line_errors


def hydra_errors(where: str = "") -> AbstractContextManager[None]:
    return one_line_errors(where, HydraException)
