"""Calls a keeper at the right moments, and frees what it does not keep."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from harness.engine.batch import Batch, Row
from harness.engine.checks import kept_mask
from harness.engine.rotation import rotations
from harness.engine.seams import Keeper
from harness.engine.views import LayerView


@dataclass
class _History:
    """What one row has done since the keeper last saw it."""

    queries: defaultdict[int, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))  # by layer
    positions: list[torch.Tensor] = field(default_factory=list)
    decoded: int = 0


class Evictor:
    def __init__(self, keeper: Keeper, batch: Batch) -> None:
        self.keeper, self._batch = keeper, batch
        self._rules = {layer.store_layer: layer.rule for layer in batch.engine.attention_layers}
        self._histories: defaultdict[int, _History] = defaultdict(_History)
        regimes = {batch.engine.rotary_regime(row.text_length) for row in batch.rows if keeper.needs_rotation}
        self._rotations = {regime: rotations(batch.engine, regime) for regime in regimes}

    def select(self, row: Row, layer: int, queries: torch.Tensor, positions: torch.Tensor) -> None:
        """One call of `keep`. The queries belong to the row's last entries."""
        store = self._batch.store
        entries = store.read(row.index, layer)
        rule, length = self._rules[layer], len(store.positions[row.index])
        view = LayerView(
            row, layer, queries, positions.to(queries.device), entries, rule, self.keeper.observed, length=length
        )
        if self.keeper.needs_rotation:
            view = replace(view, rotation=self._rotations[self._batch.engine.rotary_regime(row.text_length)][layer])
        if self.keeper.tracks_attention:
            view = replace(view, attention=_attention_so_far(view, row.attention.get(layer)))
        kept = kept_mask(self.keeper, view)
        if kept is not None:
            store.write(row.index, layer, entries, kept)
        if view.attention is not None and self.keeper.every:
            row.attention[layer] = view.attention if kept is None else _of_kept(view.attention, view.held, kept)

    def remember(
        self, row: Row, queries: dict[int, torch.Tensor], positions: torch.Tensor, tokens: Sequence[int]
    ) -> None:
        """Keeps the queries of these packed tokens, which the row's KV now ends with, for the next call of `keep`."""
        history = self._histories[row.index]
        chosen: slice | torch.Tensor = slice(tokens[0], tokens[-1] + 1)
        if tokens[-1] + 1 - tokens[0] > len(tokens):  # a path through a tree
            chosen = torch.tensor(tokens)
        history.positions.append(positions[chosen].clone())
        for layer, packed in queries.items():
            history.queries[layer].append(packed[:, chosen].clone())

    def tokens_until_due(self, row: Row) -> int:
        assert self.keeper.every
        return self.keeper.every - self._histories[row.index].decoded

    def after_decoding(self, row: Row, count: int) -> None:
        history = self._histories[row.index]
        history.decoded += count
        if self.tokens_until_due(row) <= 0:
            positions = torch.cat(history.positions)
            for layer, queries in history.queries.items():
                self.select(row, layer, torch.cat(queries, dim=1), positions)
            del self._histories[row.index]

    def forget(self, row: Row) -> None:
        self._histories.pop(row.index, None)
        row.attention.clear()


def _attention_so_far(view: LayerView, earlier: torch.Tensor | None) -> torch.Tensor:
    """Each entry's weights, summed over the queries and averaged over the query heads that share it."""
    heads, entries = view.positions.shape
    total = torch.zeros(heads, entries, device=view.keys.device)
    for weights in view.weight_blocks():
        total[:, : weights.shape[2]] += weights.sum(dim=1).unflatten(0, (heads, -1)).mean(dim=1)
    if earlier is not None:
        older = entries - view.queries.shape[1]
        total[:, :older] += F.pad(earlier, (older - earlier.shape[1], 0))
    return total


def _of_kept(attention: torch.Tensor, held: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """The kept entries' attention, padded in front as the store will give those entries."""
    attention, held = (part.repeat_interleave(len(kept) // len(held), dim=0) for part in (attention, held))
    kept = kept & held
    kept_last = kept.to(torch.uint8).argsort(dim=1, stable=True)
    return (attention * kept).gather(1, kept_last)
