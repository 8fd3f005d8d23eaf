"""How likely a drafted token is to be accepted, given that those before it were."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from methods.banditspec.drafters.indexes import Guess

_MATCH_CLASSES = (1, 2, 3, 5, 8, 15)
_PRIOR_WEIGHT = 4.0  # observations
_SHARED_WEIGHT = 16.0  # what all requests have shown counts as this many of the row's own observations
_OPTIMISM = 0.3


class _Tally:
    def __init__(self) -> None:
        self.tried: Counter[Hashable] = Counter()
        self._accepted: Counter[Hashable] = Counter()

    def add(self, kind: Hashable, accepted: bool) -> None:
        self.tried[kind] += 1
        self._accepted[kind] += accepted

    def rate(self, kind: Hashable, prior: float, weight: float) -> float:
        return (self._accepted.get(kind, 0) + prior * weight) / (self.tried.get(kind, 0) + weight)


class GuessRates:
    """For a free drafter: by the evidence for the guess, over all requests and then within the row."""

    def __init__(self) -> None:
        self._shared = _Tally()
        self._rows: defaultdict[int, _Tally] = defaultdict(_Tally)

    def begin(self) -> None:
        self._rows.clear()

    def chances(self, row: int, guesses: Sequence[Guess]) -> list[float]:
        own, chances = self._rows[row], []
        for guess in guesses:
            kind = _kind(guess)
            shared = self._shared.rate(kind, _prior(guess), _PRIOR_WEIGHT)
            chances.append(own.rate(kind, shared, _SHARED_WEIGHT))
        return chances

    def learn(self, row: int, guesses: Sequence[Guess], committed: Sequence[int]) -> None:
        """The committed tokens show what would have become of the guesses, whichever arm was played."""
        for guess, token in zip(guesses, committed, strict=False):
            for tally in (self._shared, self._rows[row]):
                tally.add(_kind(guess), guess.token == token)
            if guess.token != token:
                break


def _kind(guess: Guess) -> Hashable:
    return bisect_left(_MATCH_CLASSES, guess.matched), guess.votes > 1, guess.rivals


def _prior(guess: Guess) -> float:
    """Before anything is learnt: a long or repeated match is a good sign, and a disputed one a bad sign."""
    strength = guess.matched + 3 * (guess.votes > 1)
    return 0.2 if guess.rivals else strength / (strength + 2)


class DepthRates:
    """For a drafter that must be played to be known: by depth. A round informs every shorter length too."""

    def __init__(self) -> None:
        self._tally = _Tally()

    def chances(self, length: int, rounds: int) -> list[float]:
        """Upper confidence bounds, so that a drafter which began badly is tried again, ever more seldom."""
        chances, rate = [], 1.0
        for depth in range(length):
            rate = self._tally.rate(depth, rate, 1.0)
            bonus = _OPTIMISM * math.sqrt(math.log(rounds + 1) / (self._tally.tried[depth] + 1))
            chances.append(min(rate + bonus, 1.0))
        return chances

    def learn(self, drafted: int, accepted: int) -> None:
        for depth in range(min(accepted + 1, drafted)):
            self._tally.add(depth, depth < accepted)
