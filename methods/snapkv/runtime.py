"""SnapKV on the engine's KEEP seam."""

from collections import Counter

import torch

from harness.core.digest import derived_seed
from harness.engine import Batch, Keeper, LayerView, Row
from methods.snapkv.knobs import SnapKV, at_layer
from methods.snapkv.selection import sinks_and_recent, smoothed, window_votes, winners_and_window


class SnapKVKeeper(Keeper):
    def __init__(self, knobs: SnapKV, layers: int) -> None:
        self._knobs = knobs
        self._dropped: Counter[int] = Counter()  # by row: entries per head, summed over the layers
        if knobs.policy == "vote":
            self.observed = max(at_layer(knobs.window_size, layer) for layer in range(layers))

    def prepare(self, batch: Batch) -> None:
        self._dropped.clear()

    def cut(self, row: Row) -> int:
        context_length = row.request.context_length
        return super().cut(row) if self._knobs.sees_question or not context_length else context_length

    def keep(self, view: LayerView) -> torch.Tensor | None:
        length = view.keys.shape[1]
        budget = self._knobs.budget(view.layer, length)
        all_question = not (self._knobs.sees_question or view.row.request.context_length)
        if length <= budget or all_question:
            return None
        self._dropped[view.row.index] += length - budget
        if self._knobs.policy == "recent":
            return sinks_and_recent(view, budget, min(self._knobs.sinks, budget - 1))
        # A kept fraction of a short prompt can be less than the window.
        window = min(at_layer(self._knobs.window_size, view.layer), budget)
        return winners_and_window(self._votes(view, window), budget, window)

    def _votes(self, view: LayerView, window: int) -> torch.Tensor:
        knobs = self._knobs
        heads = len(view.keys if knobs.selection == "kv_head" else view.queries)
        if knobs.policy == "random":
            generator = torch.Generator().manual_seed(derived_seed(knobs.name, view.row.request.seed, view.layer))
            return torch.rand(heads, view.keys.shape[1] - window, generator=generator).to(view.keys.device)
        votes = smoothed(window_votes(view, window), at_layer(knobs.kernel_size, view.layer), knobs.pooling)
        return votes.unflatten(0, (heads, -1)).mean(dim=1)

    def finish(self, batch: Batch) -> None:
        for row in batch.rows:
            length = len(row.request.prompt)
            kept = length - self._dropped[row.index] / batch.engine.layers
            row.mark_active(kept < length)
            row.figures["kept_tokens"] = kept
            row.ratios["kept_rate"] = (kept, length)
