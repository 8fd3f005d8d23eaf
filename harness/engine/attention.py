"""The attention interface, and the torch reference that the kernels are tested against."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch

from harness.core.paging import PAGE
from harness.engine.kv import contents
from harness.engine.kv.block import Entries
from harness.engine.kv.copier import Copier
from harness.engine.kv.layout import FeedLayout, PassLayout
from harness.engine.kv.store import KVFormat
from harness.engine.kv.tables import PageTables

QUERY_BLOCK = 256  # queries whose weights are held at once


@dataclass(frozen=True, eq=False)
class AttentionRule:
    """A layer's attention settings: softmax scale, sliding window, ALiBi, soft cap and sinks."""

    scale: float
    window: int | None = None
    slopes: torch.Tensor | None = None  # ALiBi, one for each query head
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # a learned logit for each query head, which takes weight and gives no value

    def bias(self, query_positions: torch.Tensor, key_positions: torch.Tensor, query_heads: int) -> torch.Tensor:
        """What to add to the logits, [query heads, queries, entries], for ALiBi, the window and padding."""
        key_positions = key_positions.repeat_interleave(query_heads // len(key_positions), dim=0)[:, None]
        distance = query_positions[..., None] - key_positions
        if self.slopes is None:
            bias = torch.zeros(distance.shape, device=distance.device)
        else:
            bias = distance.abs() * -self.slopes.to(distance.device).float().view(-1, 1, 1)
        if self.window is not None:
            bias.masked_fill_(distance >= self.window, -torch.inf)
        return bias.masked_fill_(key_positions < 0, -torch.inf)

    def weights(
        self, queries: torch.Tensor, keys: torch.Tensor, bias: torch.Tensor | None, masked: torch.Tensor
    ) -> torch.Tensor:
        """Softmax weights, [query heads, queries, entries], in float32. `masked` covers only the last entries."""
        heads, count, size = queries.shape
        logits = (queries.float().reshape(len(keys), -1, size) * self.scale @ keys.float().mT).view(heads, count, -1)
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        if bias is not None:
            logits += bias
        logits[..., -masked.shape[-1] :].masked_fill_(masked, -torch.inf)
        if self.sinks is None:
            return logits.softmax(dim=-1)
        sinks = self.sinks.to(logits).view(-1, 1, 1).expand(-1, count, 1)
        return torch.cat([logits, sinks], dim=-1).softmax(dim=-1)[..., :-1]


class AttendLayer(Protocol):
    def __call__(
        self,
        layer: int,
        rule: AttentionRule,
        queries: torch.Tensor,
        keys: torch.Tensor | None,
        values: torch.Tensor | None,
        pages: torch.Tensor | None = None,
        /,
    ) -> torch.Tensor:
        """Stores a layer's new keys and values, for which the block tables already have room, and attends.

        Takes [1, heads, tokens, size], and returns [1, tokens, query heads, v_head_dim]. A layer that reads an earlier
        layer's KV gives no keys or values. `pages`, [feeds, KV heads, count], has the pages that a feed marked
        `selects` reads besides its newest. A row with no more pages than that reads them all.
        """


class Attention:
    """An attention back end, chosen at load and the same for all methods. This base class is the torch reference."""

    name = "torch"
    compact_path = staticmethod(contents.compact_path)  # moves a draft tree's accepted KV into place
    copier = Copier()  # gathers and scatters entries in many layers at once

    def prepare(self, format: KVFormat) -> None:
        """Does any one-off work for stores of this format, before a clock starts."""

    def bind(self, tables: PageTables, layout: PassLayout) -> AttendLayer:
        """Builds the metadata that all layers of a pass share. Called again if the block tables change mid-pass."""
        positions = torch.from_numpy(layout.positions)

        def attend(
            layer: int,
            rule: AttentionRule,
            queries: torch.Tensor,
            keys: torch.Tensor | None,
            values: torch.Tensor | None,
            pages: torch.Tensor | None = None,
        ) -> torch.Tensor:
            shape = tables.shapes[layer]
            outputs = []
            for index, feed in enumerate(layout.feeds):
                span = slice(feed.first_token, feed.first_token + feed.tokens)
                placed = positions[span].to(queries.device)
                if keys is not None and values is not None:
                    new = Entries(keys[0, :, span], values[0, :, span], placed.expand(keys.shape[1], -1))
                    contents.write_last(tables, layer, feed.req_index, shape.encode(new))
                entries = shape.decode(contents.read(tables, layer, feed.req_index))
                if shape.latent_size:
                    entries = replace(entries, values=entries.keys[..., : shape.latent_size])
                if pages is not None and feed.selects:
                    entries = _selected(entries, pages[index])
                for start in range(0, feed.tokens, QUERY_BLOCK):
                    block = slice(start, start + QUERY_BLOCK)
                    masked = _causal_mask(layout, feed, block, placed.device)
                    outputs.append(
                        _attend_block(rule, feed, queries[0, :, span][:, block], placed[block], entries, masked)
                    )
            return torch.cat(outputs, dim=1).transpose(0, 1).contiguous()[None].to(queries.dtype)

        return attend


def _selected(entries: Entries, pages: torch.Tensor) -> Entries:
    length = entries.positions.shape[1]
    older_pages = (length - 1) // PAGE
    if older_pages <= pages.shape[1]:
        return entries
    older = (pages[..., None] * PAGE + torch.arange(PAGE, device=pages.device)).flatten(1)
    newest = torch.arange(older_pages * PAGE, length, device=pages.device).expand(len(pages), -1)
    chosen = torch.arange(len(pages), device=pages.device)[:, None], torch.cat([older, newest], dim=1)
    return Entries(entries.keys[chosen], entries.values[chosen], entries.positions[chosen])


def _causal_mask(layout: PassLayout, feed: FeedLayout, block: slice, device: torch.device) -> torch.Tensor:
    """[queries, the row's last entries]: True for later tokens and, in a tree, for nodes that are not ancestors."""
    if not feed.nodes:
        tokens = torch.arange(feed.tokens, device=device)
        return tokens > tokens[block, None]
    places, stops = torch.from_numpy(layout.nodes[feed.first_node : feed.first_node + feed.nodes]).to(device).T
    own = places[-feed.tokens :][block, None]
    return (own < places) | (own >= stops)


def _attend_block(
    rule: AttentionRule,
    feed: FeedLayout,
    queries: torch.Tensor,
    positions: torch.Tensor,
    entries: Entries,
    masked: torch.Tensor,
) -> torch.Tensor:
    heads = len(queries)
    kv_heads = len(entries.keys)
    bias = rule.bias(positions, entries.positions, heads)
    if feed.by_position:
        later = entries.positions[:, None] > positions[:, None]
        bias.masked_fill_(later.repeat_interleave(heads // kv_heads, dim=0), -torch.inf)
    weights = rule.weights(queries, entries.keys, bias, masked)
    return (weights.reshape(kv_heads, -1, weights.shape[2]) @ entries.values.float()).view(heads, len(positions), -1)
