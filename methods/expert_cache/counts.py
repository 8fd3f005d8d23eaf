"""What a cache counts, and the columns made from it."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.core.dataset import Scalar
from methods.expert_cache.geometry import Geometry

STAGES = ("prefill", "decode")


@dataclass(slots=True)
class Counts:
    """For one stage of one batch. A use is one distinct expert, in one layer and pass."""

    uses: int = 0
    hits: int = 0  # a slot was assigned when the expert was requested
    waits: int = 0  # computation reached the expert before all of it had arrived
    computed: int = 0  # in the slow tier
    guesses: int = 0
    guess_hits: int = 0  # a slot was assigned when the expert was guessed
    predicted_uses: int = 0  # in layers that had guesses
    foreseen: int = 0  # of those, guessed
    foreseen_in_time: int = 0  # and complete when the router decided
    moved_bytes: int = 0
    wasted_bytes: int = 0  # copied on a guess, and evicted unused
    stall_s: float = 0.0


def fresh_counts() -> dict[str, Counts]:
    return {stage: Counts() for stage in STAGES}


def row_ratios(stages: Mapping[str, Counts], rows: int) -> dict[str, tuple[float, float]]:
    """One row's even share of its batch's counts."""
    return {
        f"{stage}_{name}": (top / rows, bottom / rows)
        for stage, counts in stages.items()
        for name, top, bottom in (
            ("hit_rate", counts.hits, counts.uses),
            ("ready_rate", counts.uses - counts.waits - counts.computed, counts.uses),
            ("computed_rate", counts.computed, counts.uses),
            ("guess_hit_rate", counts.guess_hits, counts.guesses),
            ("prediction_accuracy", counts.foreseen, counts.predicted_uses),
            ("good_prediction_rate", counts.foreseen_in_time, counts.predicted_uses),
        )
        if bottom
    }


def row_figures(stages: Mapping[str, Counts], rows: int) -> dict[str, Scalar]:
    return {
        f"{stage}_{name}": total / rows
        for stage, counts in stages.items()
        for name, total in (
            ("moved_bytes", counts.moved_bytes),
            ("wasted_bytes", counts.wasted_bytes),
            ("stall_ms", counts.stall_s * 1e3),
        )
        if counts.uses
    }


def size_figures(geometry: Geometry, cache_rate: float) -> dict[str, Scalar]:
    slots = geometry.slots(cache_rate)
    sizes = {
        "slots": slots,
        "routed_experts": geometry.layers * geometry.experts,
        "cache_bytes": slots * geometry.slot_bytes,
        "expert_bytes": sum(geometry.piece_bytes),
    }
    return {name: size for name, size in sizes.items() if size}
