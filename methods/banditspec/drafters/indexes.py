"""Indexes over one row's prompt and output, which guess how it goes on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

_COUNTED_SUFFIXES = 16  # bounds the work for each token of a text that repeats itself endlessly


class Guess(NamedTuple):
    token: int
    matched: int  # how many tokens before it matched
    votes: int = 1  # how often it followed that match
    rivals: bool = False  # whether another token did too


class Index(Protocol):
    def extend(self, tokens: Sequence[int]) -> None: ...

    def continuation(self) -> Iterator[Guess]:
        """Guesses, each made as if those before it were right. It may never end."""


class LookupIndex:
    """Prompt lookup (Saxena, 2023): copies what followed the latest earlier occurrence of the last n-gram."""

    def __init__(self, max_ngram: int) -> None:
        self._max_ngram = max_ngram
        self._text: list[int] = []
        self._followed_at: dict[tuple[int, ...], int] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for ngram in self._last_ngrams():
                self._followed_at[ngram] = len(self._text)
            self._text.append(token)

    def continuation(self) -> Iterator[Guess]:
        text = self._text
        ngram = next((ngram for ngram in self._last_ngrams() if ngram in self._followed_at), None)
        if ngram is None:
            return
        start, matched = self._followed_at[ngram], len(ngram)
        while True:  # a copy that reaches the text's end goes on through its own tokens
            for position in range(start, len(text)):
                yield Guess(text[position], matched)
                matched += 1

    def _last_ngrams(self) -> list[tuple[int, ...]]:
        tail = tuple(self._text[-self._max_ngram :])
        return [tail[start:] for start in range(len(tail))]


class SuffixIndex:
    """A suffix automaton. Each guess is the commonest, then latest, follower of the longest suffix seen before."""

    def __init__(self) -> None:
        # A state is the set of substrings that end at the same places.
        self._next: list[dict[int, int]] = [{}]
        self._shorter = [-1]  # the state of the longest suffix that ends at more places
        self._length = [0]  # of the longest substring
        self._seen = [(0, 0)]  # how often, and where last
        self._whole = 0

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._append(token)

    def continuation(self) -> Iterator[Guess]:
        state, matched = self._whole, self._length[self._whole]
        while state:
            followers = self._next[state]
            if not followers:
                state = self._shorter[state]
                matched = self._length[state]
                continue
            token = max(followers, key=lambda token: self._seen[followers[token]])
            state = followers[token]
            yield Guess(token, matched, self._seen[state][0], len(followers) > 1)
            matched += 1

    def _append(self, token: int) -> None:
        following, shorter, length = self._next, self._shorter, self._length
        state = self._whole
        self._whole = whole = self._add_state({}, 0, length[state] + 1, (0, 0))
        while state >= 0 and token not in following[state]:
            following[state][token] = whole
            state = shorter[state]
        if state >= 0:
            shorter[whole] = known = following[state][token]
            if length[known] > length[state] + 1:
                split = self._add_state(dict(following[known]), shorter[known], length[state] + 1, self._seen[known])
                shorter[known] = shorter[whole] = split
                while state >= 0 and following[state][token] == known:
                    following[state][token] = split
                    state = shorter[state]
        state = whole
        for _ in range(_COUNTED_SUFFIXES):
            self._seen[state] = self._seen[state][0] + 1, length[whole]
            if not (state := shorter[state]):
                break

    def _add_state(self, following: dict[int, int], shorter: int, length: int, seen: tuple[int, int]) -> int:
        self._next.append(following)
        self._shorter.append(shorter)
        self._length.append(length)
        self._seen.append(seen)
        return len(self._next) - 1
