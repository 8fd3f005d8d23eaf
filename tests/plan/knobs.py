"""Plugin methods and a data set, so that the tests of planning do not depend on the shipped ones."""

from dataclasses import dataclass, field

from harness import Dataset, Method, Seam, UserError, register


@register
@dataclass
class Trim(Method):
    """Keeps less."""

    name = "trim"
    seams = frozenset({Seam.KEEP})
    aliases = ("rate",)
    rate: float = 0.5  # This share stays.
    window: int = 8  # This many tokens vote.
    layers: list[int] = field(default_factory=list)
    note: str | None = None

    def validate(self, workload, model, others):
        if not 0 < self.rate <= 1:
            raise UserError(f"rate must be above 0 and at most 1, not {self.rate}")


@register
@dataclass
class Prune(Method):
    name = "prune"
    seams = frozenset({Seam.KEEP})


@register
@dataclass
class Offload(Method):
    name = "offload"
    seams = frozenset({Seam.WEIGHTS})
    slots: int = 1
    trace: str | None = None

    timing = "emulated"
    lossless = True

    def validate(self, workload, model, others):
        if model is not None and not model.experts:
            raise UserError("offload needs experts")

    def stand_in_labels(self):
        return {"model": "traced", "dataset": self.trace} if self.trace else None


@register
@dataclass
class Tasks(Dataset):
    name = "tasks"
    task: str = "first"
