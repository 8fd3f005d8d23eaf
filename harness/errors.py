"""A documented import path."""

from harness.core.errors import UserError

__all__ = ["UserError"]
