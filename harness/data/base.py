"""A documented import path."""

from harness.core.dataset import Dataset, Loaded, Sample, Scored, Scorer

__all__ = ["Dataset", "Loaded", "Sample", "Scored", "Scorer"]
