"""Runs the model on one token outside any store: to learn its attention layers, or to use its output layer alone."""

from collections.abc import Callable

import torch

from harness.engine.attention import AttentionRule
from harness.engine.kv.block import KVShape
from harness.engine.passes import AttentionLayer, ModelCall


class HeadCall(ModelCall):
    """Attention gives zeros, and the output layer reads the given hidden states in place of the token's."""

    def __init__(self, hidden: torch.Tensor | None = None) -> None:
        self._hidden = hidden

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: Callable[[], AttentionRule]
    ) -> torch.Tensor:
        return values.new_zeros(1, queries.shape[2], queries.shape[1], values.shape[3])

    def for_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden if self._hidden is None else self._hidden[None]


class Probe(HeadCall):
    def __init__(self) -> None:
        super().__init__()
        self.saw_hidden = False
        self._calls: list[tuple[AttentionRule, int, int]] = []  # a rule, the query heads and a layer of the store
        self._stored: list[tuple[torch.Tensor, torch.Tensor]] = []

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: Callable[[], AttentionRule]
    ) -> torch.Tensor:
        # A layer that shares an earlier layer's KV is handed that layer's very tensors.
        same = (index for index, stored in enumerate(self._stored) if stored[0] is keys and stored[1] is values)
        store_layer = next(same, len(self._stored))
        if store_layer == len(self._stored):
            self._stored.append((keys, values))
        self._calls.append((rule(), queries.shape[1], store_layer))
        return super().attend(queries, keys, values, rule)

    def for_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        self.saw_hidden = True
        return hidden

    def layers(self) -> list[AttentionLayer]:
        read = [store_layer for _, _, store_layer in self._calls]
        return [
            AttentionLayer(rule, heads, layer, layer not in read[:index], layer not in read[index + 1 :])
            for index, (rule, heads, layer) in enumerate(self._calls)
        ]

    def shapes(self) -> list[KVShape]:
        shapes = []
        for layer, (keys, values) in enumerate(self._stored):
            windows = [rule.window or 0 for rule, _, read in self._calls if read == layer]
            window = max(windows) if all(windows) else None
            shapes.append(KVShape(keys.shape[1], keys.shape[3], values.shape[3], keys.device, window))
        return shapes
