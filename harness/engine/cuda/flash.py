"""Prefill through torch's FlashAttention kernel."""

import torch

from harness.core.paging import PAGE
from harness.engine.attention import AttentionRule
from harness.engine.cuda.pass_table import PassTable
from harness.engine.kv.layout import FeedLayout

_LARGEST_HEAD = 256


def serves(table: PassTable, layer: int, rule: AttentionRule, feed: FeedLayout) -> bool:
    """Whether flash can run this feed: plain causal attention, no quantised pages, and heads of equal length."""
    tables = table.tables
    shape = table.tables.shapes[layer]
    lengths = tables.lengths[layer, feed.req_index, : tables.heads[layer, feed.req_index]]
    positions = table.layout.positions[feed.first_token : feed.first_token + feed.tokens]
    return bool(
        tables.dtype in (torch.float16, torch.bfloat16)
        and shape.head_dim == shape.v_head_dim <= _LARGEST_HEAD
        and shape.head_dim % 8 == 0
        and (rule.slopes is None and rule.sinks is None and rule.softcap is None)
        and (rule.window is None or positions.max() < rule.window)
        and not (feed.nodes or feed.by_position)
        and lengths.min() == lengths.max()
        and not tables.num_quantised[layer, feed.req_index].any()
    )


def attend(
    table: PassTable, layer: int, scale: float, feed: FeedLayout, queries: torch.Tensor, new: list[torch.Tensor]
) -> torch.Tensor:
    """Takes and returns [tokens, heads, size]. `new` is the pass's keys and values, which are already stored."""
    tables = table.tables
    span = slice(feed.first_token, feed.first_token + feed.tokens)
    heads = int(tables.heads[layer, feed.req_index])
    length = int(tables.lengths[layer, feed.req_index, 0])
    codecs = tables.shapes[layer].codecs
    if new and length == feed.tokens and not codecs:
        keys, values = (part[span].transpose(0, 1) for part in new)
    else:
        pages = table.page_tables[queries.device][layer, feed.req_index, :heads, : -(-length // PAGE)].flatten()
        gathered = (buffer.index_select(0, pages) for buffer in tables.main_pools[layer].buffers[:2])
        keys, values = (part.view(heads, -1, part.shape[2])[:, :length] for part in gathered)
        if codecs:
            keys = codecs[0].decode_rotated(keys).to(queries.dtype)
            values = codecs[1].decode_rotated(values).to(queries.dtype)
    # This is the call that torch's `causal_lower_right` makes: here `is_causal` aligns the last query with the last
    # key. That wrapper allocates host memory for queries × keys, and builds a mask where it cannot use flash.
    attended, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        queries[span].transpose(0, 1)[None], keys[None], values[None], is_causal=True, scale=scale
    )
    return attended[0].transpose(0, 1)
