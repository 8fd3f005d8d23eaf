"""One measured figure beside its peer, and a fair way to time the two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

Key = TypeVar("Key")


@dataclass(frozen=True)
class Comparison:
    what: str
    unit: str
    ours: float
    peer_name: str | None = None
    peer: float | None = None
    higher_is_better: bool = False
    target: float | None = None  # for the gain over the peer or, without one, for the figure itself

    @property
    def gain(self) -> float | None:
        if self.peer is None:
            return None
        return self.ours / self.peer if self.higher_is_better else self.peer / self.ours

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.gain is not None:
            return self.gain >= self.target
        return self.ours >= self.target if self.higher_is_better else self.ours <= self.target

    def __str__(self) -> str:
        line = f"{self.what}: {self.ours:.4g} {self.unit}".rstrip()
        if self.peer is not None:
            line += f" against {self.peer:.4g} for {self.peer_name}, {self.gain:.2f}x"
        if self.target is not None:
            line += f" (target {self.target:g}: {'met' if self.met else 'MISSED'})"
        return line


def alternate(arms: Mapping[Key, Callable[[], Mapping[str, float]]], rounds: int = 3) -> dict[Key, dict[str, float]]:
    """Runs the arms in turn, reversing the order each round so that drift hits all alike; returns medians."""
    taken: dict[Key, list[Mapping[str, float]]] = {name: [] for name in arms}
    for turn in range(rounds):
        for name in list(arms)[:: -1 if turn % 2 else 1]:
            taken[name].append(arms[name]())
    return {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in taken.items()}
