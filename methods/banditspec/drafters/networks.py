"""Drafters that run a network in an engine of their own. They read what they missed only when next played."""

from collections.abc import Sequence
from random import Random

import torch
import torch.nn.functional as F

from harness.core.digest import derived_seed
from harness.engine import Batch, Draft, Engine, Feed, Pass, Row
from methods.banditspec.drafters.base import Drafter

_MOST_PACKED = 64  # a row with more to read does so alone
_CHUNK = 2048
_REPLAY_CHUNK = 128  # tokens whose logits are held at once


class NetworkDrafter(Drafter):
    """Between rounds its store holds only committed tokens."""

    def __init__(self, engine: Engine, target: Engine) -> None:
        self._engine = engine
        self._vocabulary = target.config.vocab_size

    def begin(self, batch: Batch) -> None:
        self._sampling = batch.sampling
        self._store = self._engine.new_store([len(r.request.prompt) + r.request.max_new_tokens for r in batch.rows])
        self._randoms = [Random(derived_seed("drafter", row.request.seed)) for row in batch.rows]

    def retire(self, row: Row) -> None:
        self._store.release(row.index)

    def end(self) -> None:
        del self._store

    def backlog(self, rows: Sequence[Row]) -> int:
        return sum(len(self._lead(row)) + len(row.output) - self._store.length(row.index) for row in rows)

    def draft(self, rows: Sequence[Row], lengths: Sequence[int]) -> list[Draft]:
        wanted = {row.index: length for row, length in zip(rows, lengths, strict=True)}
        tokens: dict[int, list[int]] = {index: [] for index in wanted}
        offered: dict[int, list[torch.Tensor]] = {index: [] for index in wanted}
        current = self._read([self._last_unread(row, len(row.output)) for row in rows])
        while True:
            logits = self._logits(current)
            if self._sampling.greedy:
                for feed, token in zip(current.feeds, logits.argmax(dim=-1).tolist(), strict=True):
                    tokens[feed.row].append(token)
            else:
                for feed, weights in zip(current.feeds, self._sampling.probabilities(logits), strict=True):
                    tokens[feed.row].append(self._sampling.draw(weights, self._randoms[feed.row]))
                    offered[feed.row].append(weights)
            feeds = [Feed(index, drafted[-1:]) for index, drafted in tokens.items() if len(drafted) < wanted[index]]
            if not feeds:
                break
            current = self._go_on(feeds, current)
        for index, length in wanted.items():
            self._store.rollback(index, length - 1)
        return [Draft(tokens[index], torch.stack(offered[index]) if offered[index] else None) for index in wanted]

    def replay(self, row: Row, longest: int) -> list[int] | None:
        if not self._sampling.greedy:
            return None  # the output does not show what would have become of drafts drawn at random
        self._store.rollback(row.index, self._store.length(row.index) - len(self._lead(row)))
        return self._replay(row, longest)

    def _last_unread(self, row: Row, done: int) -> Feed:
        """Reads on towards the `done`-th token of the output, and returns the last stretch, still to be read."""
        unread = [*self._lead(row), *row.output[:done]][self._store.length(row.index) :]
        while len(unread) > _MOST_PACKED:
            count = min(len(unread) - 1, _CHUNK)
            self._read([Feed(row.index, unread[:count])])
            unread = unread[count:]
        return Feed(row.index, unread)

    def _logits(self, current: Pass) -> torch.Tensor:
        """Over the model's vocabulary, which may be padded differently."""
        missing = self._vocabulary - current.logits.shape[-1]
        return F.pad(current.logits, (0, missing), value=-torch.inf) if missing else current.logits

    def _lead(self, row: Row) -> Sequence[int]:
        """What it reads before the row's output."""
        raise NotImplementedError

    def _read(self, feeds: Sequence[Feed]) -> Pass:
        """A pass over committed tokens."""
        raise NotImplementedError

    def _go_on(self, feeds: Sequence[Feed], previous: Pass) -> Pass:
        """A pass over the tokens just drafted from `previous`."""
        raise NotImplementedError

    def _replay(self, row: Row, longest: int) -> list[int]:
        raise NotImplementedError


class ModelDrafter(NetworkDrafter):
    """A smaller model with the same tokenizer."""

    def _lead(self, row: Row) -> Sequence[int]:
        return row.request.prompt

    def _read(self, feeds: Sequence[Feed]) -> Pass:
        return self._engine.forward(self._store, [self._known(feed) for feed in feeds])

    def _go_on(self, feeds: Sequence[Feed], previous: Pass) -> Pass:
        return self._engine.forward(self._store, feeds)

    def _replay(self, row: Row, longest: int) -> list[int]:
        """Accepted drafts equal the output, so one pass over the output shows them all."""
        guessed = self._logits(self._read([self._last_unread(row, 1)])).argmax(dim=-1).tolist()
        followed = row.output[1:-1]
        for start in range(0, len(followed), _REPLAY_CHUNK):
            feed = self._known(Feed(row.index, followed[start : start + _REPLAY_CHUNK]))
            guessed += self._logits(self._engine.forward(self._store, [feed], logits="all")).argmax(dim=-1).tolist()
        runs = [0]
        for guess, token in zip(reversed(guessed), reversed(row.output[1:]), strict=True):
            runs.append(min(runs[-1] + 1, longest) if guess == token else 0)
        return runs[:0:-1]

    def _known(self, feed: Feed) -> Feed:
        """The larger model may emit one of its padding rows, which this one lacks."""
        last = self._engine.config.vocab_size - 1
        return Feed(feed.row, [min(token, last) for token in feed.tokens])
