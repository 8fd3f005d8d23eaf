"""The drafters' interface, and the free drafters, which need only the text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile

from harness.engine import Batch, Draft, Pass, Row
from methods.banditspec.drafters.indexes import Guess, Index


class Drafter:
    def begin(self, batch: Batch) -> None:
        """Forgets the last batch. Untimed, so it must not read the prompts."""

    def after_pass(self, current: Pass) -> None:
        """Sees each of the model's passes over the batch."""

    def offer(self, row: Row, length: int) -> int:
        """How many of `length` tokens it would draft."""
        return length

    def backlog(self, rows: Sequence[Row]) -> int:
        """Tokens that it must read, at a cost, before it can draft."""
        return 0

    def draft(self, rows: Sequence[Row], lengths: Sequence[int]) -> list[Draft]:
        raise NotImplementedError

    def replay(self, row: Row, longest: int) -> list[int] | None:
        """For a finished row: how many drafts would have been accepted after 1, 2, ... tokens. None if unknowable."""
        raise NotImplementedError

    def retire(self, row: Row) -> None:
        """Under load: frees what it holds for a row that has ended, unless `replay` cannot do without it."""

    def end(self) -> None:
        """Frees what it holds for the batch."""


class FreeDrafter(Drafter):
    """Its guesses cost next to nothing, so a policy may look at them without playing them."""

    def __init__(self, new_index: Callable[[], Index]) -> None:
        self._new_index = new_index
        self._readers: dict[int, _Reader] = {}

    def begin(self, batch: Batch) -> None:
        self._readers = {row.index: _Reader(self._new_index(), row) for row in batch.rows}

    def guesses(self, row: Row, length: int) -> list[Guess]:
        return self._readers[row.index].guesses(length)

    def offer(self, row: Row, length: int) -> int:
        return len(self.guesses(row, length))

    def draft(self, rows: Sequence[Row], lengths: Sequence[int]) -> list[Draft]:
        return [Draft([guess.token for guess in self.guesses(*each)]) for each in zip(rows, lengths, strict=True)]

    def replay(self, row: Row, longest: int) -> list[int]:
        index = self._new_index()
        index.extend(row.request.prompt)
        runs = []
        for done, token in enumerate(row.output[:-1], start=1):
            index.extend([token])
            runs.append(agreeing((guess.token for guess in index.continuation()), row.output[done : done + longest]))
        return runs

    def end(self) -> None:
        self._readers = {}


def agreeing(guessed: Iterator[int], actual: Sequence[int]) -> int:
    """The length of the common start. It asks for no guess beyond the first wrong one."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(actual, guessed, strict=False)))


class _Reader:
    """Keeps an index level with its row, and makes each of a round's guesses once."""

    def __init__(self, index: Index, row: Row) -> None:
        self._index, self._row = index, row
        self._read = 0
        self._guesses: list[Guess] = []
        self._more: Iterator[Guess] = iter(())

    def guesses(self, length: int) -> list[Guess]:
        output = self._row.output
        if self._read < len(output):
            self._index.extend(output[self._read :] if self._read else [*self._row.request.prompt, *output])
            self._read, self._guesses, self._more = len(output), [], self._index.continuation()
        self._guesses += islice(self._more, max(length - len(self._guesses), 0))
        return self._guesses[:length]
