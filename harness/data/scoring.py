"""Scores that can be worked out again from a stored record, with neither the model nor the data set."""

from dataclasses import dataclass
from typing import Any

from harness.core import registry
from harness.core.dataset import Dataset, Sample, Scalar, Scored
from harness.core.errors import UserError, require_choice


def run_scorer(name: str, output: str, answers: tuple[str, ...]) -> float:
    scorers = registry.scorers()
    require_choice("scorer", name, scorers)
    return scorers[name]()(output, answers)


@dataclass
class Rescorable(Dataset):
    """Its scores depend on a sample's `answers` and `meta` alone, which every record keeps."""

    def measure(self, sample: Sample, output: str) -> tuple[float, dict[str, Scalar]]:
        """A score from 0 to 1, and any further figures."""
        return run_scorer(sample.meta["scorer"], output, sample.answers), {}

    def score(self, sample: Sample, output: str) -> Scored:
        if not sample.answers:
            return Scored()
        share, figures = self.measure(sample, output)
        meta = {key: value for key, value in sample.meta.items() if key != "prompt_limits"}  # that is the engine's
        return Scored(100 * share, figures, {"dataset": self.name, "answers": list(sample.answers), **meta})


def rescore(reference: dict[str, Any], output: str) -> float:
    """Scores `output` against the `reference` of a `Rescorable` data set's record."""
    meta = dict(reference)
    name, answers = meta.pop("dataset"), tuple(meta.pop("answers"))
    require_choice("data set", name, registry.datasets())
    score = registry.datasets()[name]().score(Sample("", "", answers=answers, meta=meta), output).score
    if score is None:
        raise UserError(f"dataset={name} gives no score from what its records keep")
    return score
