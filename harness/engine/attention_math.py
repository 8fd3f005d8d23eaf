"""Attention that never copies a grouped-query model's keys. Tensors are [rows, heads, tokens, size]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Scoring:
    """How a layer turns query-key products into weights."""

    scale: float
    window: int | None = None
    slopes: torch.Tensor | None = None  # ALiBi, one for each query head
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # a learned logit for each query head, which takes weight and gives no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def needs_bias(self, last_position: int) -> bool:
        return self.slopes is not None or (self.window is not None and last_position >= self.window)

    def bias(self, query_positions: torch.Tensor, key_positions: torch.Tensor, heads: int) -> torch.Tensor:
        """[rows, heads, queries, keys], from [rows, queries] and [rows, KV heads, keys, 1] positions."""
        distance = query_positions[:, None, :, None] - key_positions.transpose(2, 3)
        distance = distance.repeat_interleave(heads // distance.shape[1], dim=1)
        if self.slopes is None:
            bias = torch.zeros(distance.shape, device=distance.device)
        else:
            bias = distance.abs() * -self.slopes.to(distance.device).view(1, -1, 1, 1)
        return bias if self.window is None else bias.masked_fill_(distance >= self.window, -torch.inf)


# Takes a layer's index, then its queries, keys and values.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, Scoring], torch.Tensor]


def attend_causally(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    """As many queries as keys. Shaped so that torch picks a fused kernel: its fallback builds the whole matrix."""
    size = values.shape[-1]
    if size < keys.shape[-1]:
        values = F.pad(values, (0, keys.shape[-1] - size))
    if queries.is_cuda and queries.dtype == torch.float32:
        keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], dim=1) for part in (keys, values))
    grouped = keys.shape[1] != queries.shape[1]
    mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=grouped)
    return mixed[..., :size]


def attend_masked(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, scoring: Scoring
) -> torch.Tensor:
    """Each group of query heads is folded into its KV head's queries; `mask` is additive and folded alike."""
    rows, heads, count, size = queries.shape
    folded = queries.reshape(rows, keys.shape[1], -1, size)
    if scoring.is_plain:
        mixed = F.scaled_dot_product_attention(folded, keys, values, attn_mask=mask, scale=scoring.scale)
        return mixed.reshape(rows, heads, count, -1)
    logits = (folded @ keys.mT).float() * scoring.scale
    if scoring.softcap is not None:
        logits = torch.tanh(logits / scoring.softcap) * scoring.softcap
    if mask is not None:
        logits += mask
    total = logits.logsumexp(dim=-1, keepdim=True)
    if scoring.sinks is not None:
        total = torch.logaddexp(total, scoring.sinks.float().repeat_interleave(count).view(1, keys.shape[1], -1, 1))
    return ((logits - total).exp().to(values.dtype) @ values).reshape(rows, heads, count, -1)


def causal_mask(held: torch.Tensor, count: int, slots: int, group: int, dtype: torch.dtype) -> torch.Tensor:
    """[rows, 1, group * count, slots]: a row's query i sees the `held` earlier slots and i + 1 more."""
    last_seen = held.view(-1, 1, 1, 1) + torch.arange(count, device=held.device).repeat(group).view(1, 1, -1, 1)
    hidden = torch.arange(slots, device=held.device) > last_seen
    return torch.zeros(hidden.shape, dtype=dtype, device=held.device).masked_fill_(hidden, -torch.inf)


def add_bias(mask: torch.Tensor | None, bias: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    folded = bias.reshape(len(bias), keys.shape[1], -1, bias.shape[-1]).to(keys.dtype)
    return folded if mask is None else folded + mask
