"""A documented import path."""

from harness.core.models import ModelConfig

__all__ = ["ModelConfig"]
