"""BanditSpec's default, with no draft model, against plain decoding: SmolLM2-360M on Spec-Bench, by subtask."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.speculation import by_subtask, load_target, race, requests_of
from methods.banditspec import BanditSpec


def run(data: Path) -> Iterator[Comparison]:
    engine = load_target()
    heats = list(race(engine, requests_of(engine, data, 10), {"plain": None, "default": BanditSpec()}))
    yield from by_subtask(heats, overall=1.5, each=1.15)
