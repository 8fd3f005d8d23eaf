"""Computes the prompts' KV, in passes of bounded size."""

from collections.abc import Iterator, Sequence

import torch

from harness.engine.batch import Batch, Row
from harness.engine.passes import Feed, Selection
from harness.engine.seams import ContextSource, Keeper, Transport


class ShippedContext(ContextSource):
    """Serves a transport that has no store behind it: a sender packs each context before the request arrives."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._payloads: dict[tuple[int, ...], bytes] = {}

    def prepare(self, batch: Batch) -> None:
        contexts = {_context(row) for row in batch.rows if row.reusable}
        self._payloads = {tokens: self._transport.pack(batch.engine.encode(tokens), tokens) for tokens in contexts}

    def load_context(self, batch: Batch, row: Row) -> None:
        if row.reusable:
            self._transport.deliver(self._payloads[_context(row)], batch, row)
            row.skip(row.reusable)


def _context(row: Row) -> tuple[int, ...]:
    return tuple(row.request.prompt[: row.reusable])


def prefill(batch: Batch, keeper: Keeper | None, room: Sequence[int], chunk: int) -> torch.Tensor:
    """The logits that follow each row's prompt. `room` is the most entries that each row gains in decoding."""
    feeds = [Feed(row.index, row.pending, row.pending_positions) for row in batch.rows]
    logits: dict[int, torch.Tensor] = {}

    def run(pieces: list[Feed], selection: Selection | None = None) -> None:
        for group in _groups(pieces, chunk):
            done = batch.engine.forward(batch.store, group, "prefill", selection=selection)
            logits.update(zip((feed.row for feed in group), done.logits, strict=True))

    if keeper is not None:
        # Up to the cut a row goes in one pass, so that each layer's full KV is dropped before the next is computed.
        cuts = [max(len(row.pending) - len(row.request.prompt) + keeper.cut(row), 1) for row in batch.rows]
        heads = [_part(feed, slice(cut)) for feed, cut in zip(feeds, cuts, strict=True)]
        feeds = [_part(feed, slice(cut, None)) for feed, cut in zip(feeds, cuts, strict=True)]
        run(heads, Selection(keeper, batch.rows, {feed.row: len(feed.tokens) + room[feed.row] for feed in feeds}))
    run([_part(feed, slice(start, start + chunk)) for feed in feeds for start in range(0, len(feed.tokens), chunk)])
    return torch.stack([logits[row.index] for row in batch.rows])


def _part(feed: Feed, tokens: slice) -> Feed:
    return Feed(feed.row, feed.tokens[tokens], None if feed.positions is None else feed.positions[tokens])


def _groups(feeds: list[Feed], chunk: int) -> Iterator[list[Feed]]:
    group: list[Feed] = []
    size = 0
    for feed in feeds:
        if group and size + len(feed.tokens) > chunk:
            yield group
            group, size = [], 0
        group.append(feed)
        size += len(feed.tokens)
    if group:
        yield group
