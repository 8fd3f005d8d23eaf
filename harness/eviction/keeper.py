"""The live side of every `Eviction`: it turns scores and a budget into what each head keeps."""

from collections import defaultdict
from fractions import Fraction
from typing import ClassVar, Protocol

import torch

from harness.core.workload import Workload
from harness.engine import Batch, Keeper, LayerView, Row
from harness.engine.blame import broken_rule, describe, label


class Policy(Protocol):
    """What a keeper knows of its `Eviction`."""

    name: ClassVar[str]
    follows_windows: ClassVar[bool]
    sees_question: bool
    every: int | None
    precompute: bool

    @property
    def observed(self) -> int: ...

    @property
    def tracks_attention(self) -> bool: ...

    @property
    def needs_rotation(self) -> bool: ...

    def score(self, view: LayerView) -> torch.Tensor: ...

    def always_kept(self, layer: int, budget: int) -> tuple[int, int]: ...

    def allowance(self, workload: Workload, layer: int, length: int) -> Fraction: ...

    def layer_budget(self, allowance: Fraction, length: int, layer: int, layers: int) -> int: ...

    def choose(self, scores: torch.Tensor, budget: int) -> torch.Tensor: ...


class ScoreKeeper(Keeper):
    def __init__(self, policy: Policy, workload: Workload) -> None:
        self.policy, self.workload = policy, workload
        label(self, policy.name)
        self.observed, self.every = policy.observed, policy.every
        self.tracks_attention, self.needs_rotation = policy.tracks_attention, policy.needs_rotation
        # By row: the entries that a head lost, averaged over the heads and summed over the layers.
        self.lost_at_cut: defaultdict[Row, float] = defaultdict(float)
        self._lost_later: defaultdict[Row, float] = defaultdict(float)

    def prepare(self, batch: Batch) -> None:
        self._layers = batch.engine.layers
        self.lost_at_cut.clear()
        self._lost_later.clear()

    def cut(self, row: Row) -> int:
        context_length = row.request.context_length
        return super().cut(row) if self.policy.sees_question or not context_length else context_length

    def compresses_prompt(self, row: Row) -> bool:
        """With the question hidden, a prompt that is all question is left whole."""
        return self.policy.sees_question or row.request.context_length > 0

    def keep(self, view: LayerView) -> torch.Tensor | None:
        if not (view.row.output or self.compresses_prompt(view.row)):
            return None
        allowance = self.policy.allowance(self.workload, view.layer, view.length)
        budget = self.policy.layer_budget(allowance, view.length, view.layer, self._layers)
        held = view.held
        if view.keys.shape[1] <= budget or (before := mean_entries(held)) <= budget:
            return None
        scores = self._checked_scores(view)
        held = held.repeat_interleave(len(scores) // len(held), dim=0)
        kept = self.policy.choose(self._with_rules(view, scores, held, budget), budget) & held
        self.count_lost(view.row, before - mean_entries(kept))
        return kept

    def count_lost(self, row: Row, entries: float) -> None:
        """Notes that the heads of one layer lost this many entries on average."""
        lost = self._lost_later if row.output else self.lost_at_cut
        lost[row] += entries

    def finish(self, batch: Batch) -> None:
        for row in batch.rows:
            kept = len(row.prefilled) - self.lost_at_cut[row] / self._layers
            row.mark_active(self.lost_at_cut[row] + self._lost_later[row] > 0)
            row.figures["kept_tokens"] = kept
            row.ratios["kept_rate"] = (kept, len(row.request.prompt))
            if self.every:
                row.figures["decode_evicted_tokens"] = self._lost_later[row] / self._layers

    def _checked_scores(self, view: LayerView) -> torch.Tensor:
        scores, (heads, entries) = self.policy.score(view), view.positions.shape
        if not isinstance(scores, torch.Tensor) or scores.shape not in ((heads, entries), (len(view.queries), entries)):
            raise broken_rule(self, f"score must return the shape {[heads, entries]}, not {describe(scores)}")
        return scores.to(view.keys.device, torch.float32)

    def _with_rules(self, view: LayerView, scores: torch.Tensor, held: torch.Tensor, budget: int) -> torch.Tensor:
        """Puts the entries that always stay above all others, and below all those that no query can read again."""
        if (scores.isnan() & held).any():
            raise broken_rule(self, f"score returned NaN in layer {view.layer}")
        first, last = self.policy.always_kept(view.layer, budget)
        last = min(last, budget)
        protected = held.cumsum(dim=1) <= min(first, budget - last)
        protected[:, max(protected.shape[1] - last, 0) :] = True
        limits = torch.finfo(torch.float32)
        scores = scores.clamp(limits.min, limits.max).masked_fill_(protected, torch.inf)
        if view.rule.window is not None and not self.policy.follows_windows:
            passed = view.positions <= view.query_positions[-1] + 1 - view.rule.window
            scores.masked_fill_(passed.repeat_interleave(len(scores) // len(passed), dim=0), limits.min)
        return scores.masked_fill_(~held, -torch.inf)


def mean_entries(mask: torch.Tensor) -> float:
    """How many entries a head has on average, in a mask of [heads, entries]."""
    return int(mask.sum()) / len(mask)
