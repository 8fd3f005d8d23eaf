"""What an eviction method sees of one row in one layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from harness.engine.attention import QUERY_BLOCK, AttentionRule
from harness.engine.batch import Row
from harness.engine.kv.block import Entries
from harness.engine.rotation import Rotation


@dataclass(frozen=True)
class LayerView:
    """Entries are oldest first, and the queries belong to the last of them. Both are after rotary encoding.

    Once heads have kept unequal numbers of entries, the shorter ones are padded in front with zeros. `held` marks the
    real entries, and padding is never kept.
    """

    row: Row
    layer: int
    queries: torch.Tensor  # [query heads, tokens, size]: those computed since `keep` was last called
    query_positions: torch.Tensor  # [tokens]
    entries: Entries
    rule: AttentionRule
    observed: int = 0
    attention: torch.Tensor | None = None  # [KV heads, entries], with `Keeper.tracks_attention`
    rotation: Rotation | None = None  # the layer's rotary encoding, with `Keeper.needs_rotation`
    length: int = 0  # the tokens of the row's text so far, evicted ones included

    @property
    def keys(self) -> torch.Tensor:
        """[KV heads, entries, size]."""
        return self.entries.keys

    @property
    def values(self) -> torch.Tensor:
        """[KV heads, entries, size]."""
        return self.entries.values

    @property
    def positions(self) -> torch.Tensor:
        """[KV heads, entries]: each entry's place in the text."""
        return self.entries.positions

    @property
    def held(self) -> torch.Tensor:
        """[KV heads, entries]: False for padding."""
        return self.entries.held

    @property
    def scale(self) -> float:
        """What the layer multiplies the product of a query and a key by."""
        return self.rule.scale

    @cached_property
    def bias(self) -> torch.Tensor | None:
        """[query heads, observed, entries]: what a window, ALiBi or padding adds to the last queries' logits."""
        return self._bias(self.query_positions[-self.observed :], self.keys.shape[1]) if self.observed else None

    def weights(self, last: int) -> torch.Tensor:
        """[query heads, last, entries]: the attention that the last queries pay to each entry, as the layer has it."""
        count = self.queries.shape[1]
        return self._weights(max(count - last, 0), count)

    def votes(self, window: int, kernel_size: int = 1, pooling: str = "avgpool") -> torch.Tensor:
        """[query heads, entries]: SnapKV's score, the attention that the last `window` queries pay to earlier entries.

        It is smoothed along the entries by an `avgpool` or `maxpool` of an odd `kernel_size`. The window gets zeros.
        """
        votes = self.weights(window).sum(dim=1)
        if votes.shape[1] <= window:
            return torch.zeros_like(votes)
        pool = F.max_pool1d if pooling == "maxpool" else F.avg_pool1d
        return F.pad(pool(votes[:, :-window], kernel_size, stride=1, padding=kernel_size // 2), (0, window))

    def by_kv_head(self, scores: torch.Tensor) -> torch.Tensor:
        """Averages [query heads, entries] over the query heads that share each KV head."""
        return scores.unflatten(0, (len(self.keys), -1)).mean(dim=1)

    def weight_blocks(self) -> Iterator[torch.Tensor]:
        """The weights of all the queries, a few at a time. Each block stops at the last entry that it can see."""
        count = self.queries.shape[1]
        return (self._weights(start, min(start + QUERY_BLOCK, count)) for start in range(0, count, QUERY_BLOCK))

    def _weights(self, start: int, stop: int) -> torch.Tensor:
        seen = self.keys.shape[1] - (self.queries.shape[1] - stop)
        later = torch.ones(stop - start, stop - start, dtype=torch.bool, device=self.keys.device).triu_(1)
        bias = self._bias(self.query_positions[start:stop], seen)
        return self.rule.weights(self.queries[:, start:stop], self.keys[:, :seen], bias, later)

    def _bias(self, query_positions: torch.Tensor, seen: int) -> torch.Tensor | None:
        if self.rule.slopes is None and self.rule.window is None and not self._is_padded:
            return None
        return self.rule.bias(query_positions, self.positions[:, :seen], len(self.queries))

    @cached_property
    def _is_padded(self) -> bool:
        return not bool(self.held[:, 0].all())
