"""Runs an eviction method on the engine, and keeps what it chose and computed."""

from types import SimpleNamespace

import torch

from harness.core import registry
from harness.core.workload import Workload
from harness.engine import Prompter, Runtime, generate


class Logits(Runtime):
    """The logits from which each token of a lone row is chosen."""

    needs_whole_rows = False
    _batch = None

    def prepare(self, batch):
        self._batch, self._by_token = batch, {}

    def after_pass(self, current):
        if self._batch is None or current.store is not self._batch.store:
            return
        row = self._batch.rows[0]
        if current.last_position == len(row.prefilled) + len(row.output) - 1:
            self._by_token[len(row.output)] = current.logits[-1].clone()

    @property
    def stacked(self):
        return torch.stack(list(self._by_token.values()))


def started(engine, name, knobs=None, **workload):
    """The method's runtime, after its checks."""
    method, workload = registry.methods()[name](**knobs or {}), Workload(**workload)
    method.validate(workload, None, ())
    prompter = Prompter(engine.source, workload)
    point = SimpleNamespace(workload=workload, methods=(method,))
    return method.start(SimpleNamespace(engine=engine, source=engine.source, prompter=prompter, point=point))


def run_alone(engine, request, *runtimes):
    """The batch, and the logits of its one row."""
    logits = Logits()
    return generate(engine, [request], [*runtimes, logits]), logits.stacked


def kept_positions(batch, row=0):
    """For each layer and head, the positions that the row holds."""
    layers = (batch.store.read(row, layer).positions.tolist() for layer in range(batch.engine.layers))
    return [[[position for position in head if position >= 0] for head in layer] for layer in layers]
