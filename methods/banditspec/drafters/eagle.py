"""Drafts a chain with an EAGLE head, which predicts the model's next hidden state and borrows its output layer."""

from collections.abc import Iterator, Sequence

import torch
from transformers import PreTrainedModel

from harness.engine import Batch, Device, Engine, Feed, ModelSource, Pass, Row
from methods.banditspec.drafters.base import agreeing
from methods.banditspec.drafters.head import Head, load_network
from methods.banditspec.drafters.networks import NetworkDrafter


class HiddenStates:
    """One row's final hidden states, each beside the token that came next."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self._prefilled: list[int] = []  # less than the prompt, where a context's KV came from elsewhere
        self._states: list[torch.Tensor] = []

    @property
    def lead(self) -> list[int]:
        """The tokens before the output that have a hidden state before them."""
        return self._prefilled[1:]

    def add(self, current: Pass, feed: Feed, span: slice) -> None:
        if feed.decodes:
            del self._states[len(self._prefilled) + len(self._row.output) - 1 :]  # those of rejected drafts
        else:
            self._prefilled += feed.tokens
        self._states += current.hidden[span].clone().unbind()

    def before(self, start: int, count: int) -> torch.Tensor:
        """For these tokens of the lead and the output."""
        return torch.stack(self._states[start : start + count])


def record(current: Pass, states: Sequence[HiddenStates]) -> None:
    for feed, span in zip(current.feeds, current.spans, strict=True):
        states[feed.row].add(current, feed, span)


def logit_divisor(config: object) -> float:
    """Granite divides its logits after the output layer."""
    return getattr(config, "logits_scaling", 1.0)


class EagleDrafter(NetworkDrafter):
    def __init__(self, head: Head, target: Engine) -> None:
        def load(source: ModelSource, device: Device) -> PreTrainedModel:
            network = load_network(head, target.model.get_input_embeddings().weight)
            for part in (network.model.embed_tokens, network.model.layers):
                part.to(device.torch, source.dtype)
            network.model.rotary_emb.to(device.torch)  # its frequencies stay in float32
            network.lm_head = target.model.get_output_embeddings()
            self._fusion = network.model.embed_tokens
            return network

        super().__init__(Engine(target.source, target.device, load), target)
        self._divisor = logit_divisor(target.config)

    def begin(self, batch: Batch) -> None:
        super().begin(batch)
        self._states = [HiddenStates(row) for row in batch.rows]

    def end(self) -> None:
        super().end()
        self._states, self._fusion.hidden = [], None

    def after_pass(self, current: Pass) -> None:
        record(current, self._states)

    def _logits(self, current: Pass) -> torch.Tensor:
        return current.logits / self._divisor

    def _lead(self, row: Row) -> Sequence[int]:
        return self._states[row.index].lead

    def _read(self, feeds: Sequence[Feed]) -> Pass:
        hidden = [self._states[feed.row].before(self._store.length(feed.row), len(feed.tokens)) for feed in feeds]
        return self._run(feeds, torch.cat(hidden))

    def _go_on(self, feeds: Sequence[Feed], previous: Pass) -> Pass:
        last = {feed.row: span.stop - 1 for feed, span in zip(previous.feeds, previous.spans, strict=True)}
        return self._run(feeds, previous.hidden[[last[feed.row] for feed in feeds]])

    def _run(self, feeds: Sequence[Feed], hidden: torch.Tensor) -> Pass:
        self._fusion.hidden = hidden
        return self._engine.forward(self._store, feeds)

    def _replay(self, row: Row, longest: int) -> list[int]:
        """A chain feeds on its own predictions, so each start needs a chain of its own."""
        runs = []
        for done in range(1, len(row.output)):
            current = self._read([self._last_unread(row, done)])
            held = self._store.length(row.index)
            runs.append(agreeing(self._chain(current), row.output[done : done + longest]))
            self._store.rollback(row.index, self._store.length(row.index) - held)
        return runs

    def _chain(self, current: Pass) -> Iterator[int]:
        while True:
            token = int(current.logits.argmax())
            yield token
            current = self._go_on([Feed(current.feeds[0].row, [token])], current)
