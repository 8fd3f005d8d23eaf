"""Which expert leaves a full pool. An expert's key is its layer times the experts in a layer, plus its id."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf

Future = Mapping[int, Sequence[int]]  # for each key, the ascending places of its uses among all uses


class Policy:
    """First in, first out. Each pool of slots has its own."""

    def __init__(self) -> None:
        self.members: dict[int, None] = {}  # an ordered set

    def admit(self, key: int) -> None:
        self.members[key] = None

    def evict(self, key: int) -> None:
        del self.members[key]

    def used(self, key: int) -> None:
        """The router chose this member."""

    def promoted(self, key: int) -> None:
        """The predictor guessed this member."""

    def scored(self, first_key: int, scores: Sequence[float]) -> None:
        """The predictor scored a whole layer."""

    def victims(self) -> Iterable[int]:
        """The members that may leave, the best to evict first."""
        return self.members


class LeastRecent(Policy):
    def promoted(self, key: int) -> None:
        self.members[key] = self.members.pop(key)

    used = promoted


class LeastFrequent(LeastRecent):
    """Counts outlive eviction. Of equal counts, the least recent leaves."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: defaultdict[int, int] = defaultdict(int)

    def used(self, key: int) -> None:
        self._uses[key] += 1
        self.promoted(key)

    def victims(self) -> Iterable[int]:
        return sorted(self.members, key=self._uses.__getitem__)


class LowestScore(Policy):
    def __init__(self) -> None:
        super().__init__()
        self._scores: defaultdict[int, float] = defaultdict(float)
        self._highest = 0.0

    def used(self, key: int) -> None:
        self._scores[key] = self._highest = self._highest + 1

    def scored(self, first_key: int, scores: Sequence[float]) -> None:
        self._scores.update(enumerate(scores, start=first_key))
        self._highest = max(self._highest, *scores)

    def victims(self) -> Iterable[int]:
        return sorted(self.members, key=self._scores.__getitem__)


class Belady(Policy):
    def __init__(self, future: Future) -> None:
        super().__init__()
        self._future = future
        self._later: dict[int, Iterator[int]] = {}
        self._next: dict[int, float] = {}

    def admit(self, key: int) -> None:
        super().admit(key)
        if key not in self._later:
            self._later[key] = iter(self._future.get(key, ()))
            self.used(key)

    def used(self, key: int) -> None:
        self._next[key] = next(self._later[key], inf)

    def victims(self) -> Iterable[int]:
        return sorted(self.members, key=self._next.__getitem__, reverse=True)


class Static(Policy):
    """The first experts to be loaded stay for ever; only the last few slots rotate."""

    def __init__(self, capacity: int, rotating: int) -> None:
        super().__init__()
        self._permanent_room = capacity - rotating

    def admit(self, key: int) -> None:
        if self._permanent_room > 0:
            self._permanent_room -= 1
        else:
            super().admit(key)


# Each is built from its pool's capacity and the recorded future, which only `min` reads.
POLICIES: dict[str, Callable[[int, Future], Policy]] = {
    "lru": lambda capacity, future: LeastRecent(),
    "fifo": lambda capacity, future: Policy(),
    "lfu": lambda capacity, future: LeastFrequent(),
    "nn": lambda capacity, future: LowestScore(),
    "min": lambda capacity, future: Belady(future),
    "static-1": lambda capacity, future: Static(capacity, 1),
    "static-2": lambda capacity, future: Static(capacity, 2),
}
