# mypy: disable-error-code="no-untyped-def"
"""Triton kernels that store KV in pages and attend over them. pass_table.py describes their `table`.

Queries, keys, values and output are contiguous, as [tokens, heads, size]. A name that ends in _BLOCK is a size
padded to a power of two. Integer arguments are not specialised, so that nothing is compiled again in a timed pass.
"""

import triton
import triton.language as tl

from harness.core import paging
from harness.engine.cuda import pass_table as at
from harness.engine.cuda import token_codes
from harness.engine.cuda.token_codes import load_entries, load_part, load_rows, store_rows

PAGE = tl.constexpr(paging.PAGE)
INITIAL_MAX = tl.constexpr(-1e30)  # finite, so that a fully masked split gets weight 0 and not NaN


@triton.jit
def _load_int(place):
    return tl.load(place).to(tl.int32)


@triton.jit
def _section(table, NAME: tl.constexpr):
    return table + tl.load(table + NAME)


@triton.jit
def _buffer(place, DTYPE: tl.constexpr):
    """The pool buffer whose address is at `place`. Without the alignment hint, Triton does not vectorise loads."""
    return tl.multiple_of(tl.load(place).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _head_lengths(table, layer, feed):
    width = 1 + 2 * _load_int(table + at.TABLE_HEADS)
    return _section(table, at.HEAD_LENGTHS) + (layer * _load_int(table + at.FEED_COUNT) + feed) * width


@triton.jit
def _block_table(table, pools, req_index, head):
    row = req_index * tl.load(table + at.TABLE_HEADS) + head
    return tl.load(pools + at.PAGE_TABLE).to(tl.pointer_type(tl.int32)) + row * tl.load(table + at.TABLE_PAGES)


@triton.jit(do_not_specialize=["layer"])
def store_entries(
    table,
    keys,
    values,
    layer,
    key_scale,
    value_scale,
    FORMAT: tl.constexpr,
    LATENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program stores one KV head of a tile of tokens, in every copy of that head that their rows have."""
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    source = tl.program_id(1)
    is_token = tokens < _load_int(table + at.TOKEN_COUNT)
    new_keys = load_rows(keys, tokens * KV_HEADS + source, is_token, HEAD_DIM, KEY_BLOCK)
    if not LATENT:
        new_values = load_rows(values, tokens * KV_HEADS + source, is_token, V_HEAD_DIM, VALUE_BLOCK)
    positions = tl.load(_section(table, at.POSITIONS) + tokens, is_token, 0).to(tl.int32)
    feeds = tl.load(_section(table, at.TOKEN_FEEDS) + tokens, is_token, 0)
    feed_rows = _section(table, at.FEEDS) + feeds * at.FEED_WIDTH
    head_lengths = _head_lengths(table, layer, feeds)
    from_end = _load_int(feed_rows + at.FIRST_TOKEN) + _load_int(feed_rows + at.TOKENS) - tokens
    copies = _load_int(head_lengths) // KV_HEADS

    pools = table + at.HEADER_WIDTH + layer * at.LAYER_WIDTH
    STORED: tl.constexpr = tl.uint8 if FORMAT > 0 else keys.dtype.element_ty
    key_pool = _buffer(pools + at.MAIN_POOL, STORED)
    value_pool = _buffer(pools + at.MAIN_POOL + 1, STORED)
    position_pool = _buffer(pools + at.MAIN_POOL + 2, tl.int32)
    for copy in range(_load_int(pools + at.MAX_HEADS) // KV_HEADS):
        heads = source * copies + copy
        mask = is_token & (copy < copies)
        slots = tl.load(head_lengths + 1 + heads, mask, 0) - from_end
        block_tables = _block_table(table, pools, tl.load(feed_rows + at.REQ_INDEX), heads)
        entries = tl.load(block_tables + slots // PAGE, mask, 0).to(tl.int64) * PAGE + slots % PAGE
        token_codes.store_entries(key_pool, entries, mask, new_keys, key_scale, FORMAT, HEAD_DIM)
        if not LATENT:
            token_codes.store_entries(value_pool, entries, mask, new_values, value_scale, FORMAT, V_HEAD_DIM)
        tl.store(position_pool + entries, positions, mask)


@triton.jit
def _codes(buffer, page, BITS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """[PAGE, BLOCK] codes from a quantised page. kv/page_format.py describes the bytes."""
    BYTES: tl.constexpr = SIZE * BITS // 8
    entries = page * PAGE + tl.arange(0, PAGE)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    packed = tl.load(buffer + entries * BYTES + channels % BYTES).to(tl.int32)
    return ((packed >> (channels % SIZE // BYTES * BITS)) & ((1 << BITS) - 1)).to(tl.float32)


@triton.jit
def _quantised_keys(pool, page, BITS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    code_pool, range_pool = pool
    channels = tl.arange(0, BLOCK)
    ranges = range_pool + page * 2 * SIZE + channels
    lowest = tl.load(ranges, channels < SIZE, 0).to(tl.float32)
    step = tl.load(ranges + SIZE, channels < SIZE, 0).to(tl.float32)
    return lowest[None, :] + step[None, :] * _codes(code_pool, page, BITS, SIZE, BLOCK)


@triton.jit
def _quantised_values(pool, page, BITS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr):
    code_pool, range_pool = pool
    GROUPS: tl.constexpr = SIZE // GROUP
    groups = tl.arange(0, BLOCK // GROUP)[None, :]
    ranges = range_pool + (page * 2 * PAGE + tl.arange(0, PAGE)[:, None]) * GROUPS + groups
    lowest = tl.load(ranges, groups < GROUPS, 0).to(tl.float32)
    step = tl.load(ranges + PAGE * GROUPS, groups < GROUPS, 0).to(tl.float32)
    codes = tl.reshape(_codes(code_pool, page, BITS, SIZE, BLOCK), (PAGE, BLOCK // GROUP, GROUP))
    return tl.reshape(lowest[:, :, None] + step[:, :, None] * codes, (PAGE, BLOCK))


@triton.jit
def _softmax_step(state, query_tile, rule, tree, entries, rope_logits, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr):
    """One step of online softmax: updates each query's accumulator, max logit and total weight with these entries."""
    acc, max_logit, total = state
    queries, own_slots, own_positions, own_places = query_tile
    scale, slopes, window, min_distance = rule
    nodes, first_node_slot, has_tree = tree
    keys, values, positions, slots, held = entries

    logits = (tl.dot(queries, tl.trans(keys), input_precision="ieee") + rope_logits) * scale
    if SOFTCAP > 0:
        logits = SOFTCAP * (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1)
    distance = own_positions[:, None] - positions[None, :]
    if ALIBI:
        logits -= slopes[:, None] * tl.abs(distance).to(tl.float32)
    seen = held[None, :] & (slots[None, :] <= own_slots[:, None]) & (distance < window) & (distance >= min_distance)
    logits = tl.where(seen, logits, float("-inf"))
    if has_tree:
        # An entry before the tree is everyone's ancestor.
        is_node = held & (slots >= first_node_slot)
        spans = nodes + 2 * (slots - first_node_slot)
        first = tl.load(spans, is_node, 0).to(tl.int32)
        stop = tl.load(spans + 1, is_node, 1 << 30).to(tl.int32)
        is_ancestor = (own_places[:, None] >= first[None, :]) & (own_places[:, None] < stop[None, :])
        logits = tl.where(is_ancestor, logits, float("-inf"))

    new_max = tl.maximum(max_logit, tl.max(logits, 1))
    weights = tl.exp(logits - new_max[:, None])
    rescale = tl.exp(max_logit - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return acc, new_max, total * rescale + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["layer", "part", "window", "selected_count"])
def attend_pages(
    table,
    queries,
    output,
    partials,
    log_totals,
    slopes,
    sinks,
    selected,
    selected_count,
    layer,
    part,
    window,
    scale,
    key_scale,
    value_scale,
    FORMAT: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    VALUE_GROUP: tl.constexpr,
    TILE: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):
    """Programs stride over the (work item, stored head) pairs, so that one grid serves any pass.

    A feed whose keys are split leaves `partials` and `log_totals` for `join_splits`. Any other writes its output.
    The query heads that share a stored head are cut into SLICES. ROPE_BLOCK is 0 unless the layer stores latents:
    then a key is a value followed by its RoPE part, and the two are multiplied separately.
    """
    ELEMENT: tl.constexpr = queries.dtype.element_ty
    STORED: tl.constexpr = tl.uint8 if FORMAT > 0 else ELEMENT
    pools = table + at.HEADER_WIDTH + layer * at.LAYER_WIDTH
    max_heads = _load_int(pools + at.MAX_HEADS) * SLICES
    edges = _section(table, at.PART_EDGES) + part
    PLAIN_SIZE: tl.constexpr = V_HEAD_DIM if ROPE_BLOCK > 0 else HEAD_DIM
    PLAIN_BLOCK: tl.constexpr = VALUE_BLOCK if ROPE_BLOCK > 0 else KEY_BLOCK
    for job in range(
        _load_int(edges) * max_heads + tl.program_id(0), _load_int(edges + 1) * max_heads, tl.num_programs(0)
    ):
        work_item = _section(table, at.WORK_ITEMS) + job // max_heads * at.WORK_ITEM_WIDTH
        head = job % max_heads // SLICES
        feed = _section(table, at.FEEDS) + _load_int(work_item + at.FEED) * at.FEED_WIDTH
        head_lengths = _head_lengths(table, layer, _load_int(work_item + at.FEED))
        if head < _load_int(head_lengths):
            count = _load_int(feed + at.TOKENS)
            length = _load_int(head_lengths + 1 + head)
            if selected is not None:
                # A head that reads selected pages looks like a shorter one that has only those.
                newest_page = (length - 1) // PAGE
                unread_pages = tl.maximum(newest_page - selected_count, 0) * _load_int(feed + at.SELECTS)
                own_selected = (
                    selected + (_load_int(work_item + at.FEED) * _load_int(head_lengths) + head) * selected_count
                )
                length -= unread_pages * PAGE
            tile_start = _load_int(work_item + at.TILE_START)
            split = _load_int(work_item + at.SPLIT)
            splits = _load_int(feed + at.SPLITS)
            tile_stop = tl.minimum(tile_start + TILE, count)

            # The block's rows run through the query heads that share this KV head, then through the tile's tokens.
            group = QUERY_HEADS // _load_int(head_lengths)
            rows = tl.arange(0, QUERY_BLOCK)
            slice_heads = tl.cdiv(group, SLICES)
            in_group = job % SLICES * slice_heads + rows % slice_heads
            in_feed = tile_start + rows // slice_heads
            query_heads = head * group + tl.minimum(in_group, group - 1)
            is_query = (in_feed < tile_stop) & (in_group < group)
            tokens = _load_int(feed + at.FIRST_TOKEN) + in_feed
            query_rows = tokens * QUERY_HEADS + query_heads
            if ROPE_BLOCK > 0:
                rope_queries = load_part(
                    queries, query_rows, is_query, HEAD_DIM, V_HEAD_DIM, HEAD_DIM - V_HEAD_DIM, ROPE_BLOCK
                )
            own_slots = length - count + in_feed
            has_tree = _load_int(feed + at.NODE_COUNT) > 0
            first_node_slot = length - _load_int(feed + at.NODE_COUNT)
            nodes = _section(table, at.NODES) + 2 * _load_int(feed + at.FIRST_NODE)
            is_own_node = is_query & (own_slots >= first_node_slot)
            query_tile = (
                load_part(queries, query_rows, is_query, HEAD_DIM, 0, PLAIN_SIZE, PLAIN_BLOCK),
                own_slots,
                tl.load(_section(table, at.POSITIONS) + tokens, is_query, 0).to(tl.int32),
                tl.load(nodes + 2 * (own_slots - first_node_slot), is_own_node, 0).to(tl.int32),
            )
            own_slopes = tl.zeros([QUERY_BLOCK], tl.float32)
            if slopes is not None:
                own_slopes = tl.load(slopes + query_heads)
            rule = (scale, own_slopes, window, tl.where(_load_int(feed + at.BY_POSITION) > 0, 0, -(1 << 30)))
            tree = (nodes, first_node_slot, has_tree)

            # The slots that the tile can see, and this work item's split of them, which starts on a page boundary.
            before_window = tl.maximum(tl.minimum(length - count + tile_start, first_node_slot) - window + 1, 0)
            first = before_window // PAGE * PAGE * _load_int(feed + at.IN_ORDER)
            stop = length - count + tile_stop
            width = tl.cdiv(stop - first, splits * PAGE) * PAGE
            first += split * width
            stop = tl.minimum(first + width, stop)

            acc = tl.zeros([QUERY_BLOCK, VALUE_BLOCK], tl.float32)
            max_logit = tl.full([QUERY_BLOCK], INITIAL_MAX, tl.float32)
            total = tl.zeros([QUERY_BLOCK], tl.float32)
            if sinks is not None:
                max_logit = tl.where(split == 0, tl.load(sinks + query_heads), max_logit)
                total = tl.where(split == 0, 1.0, total)

            block_table = _block_table(table, pools, tl.load(feed + at.REQ_INDEX), head)
            if BITS > 0:
                quantised_pool = pools + at.QUANTISED_POOL
                quantised_keys = (_buffer(quantised_pool, tl.uint8), _buffer(quantised_pool + 2, tl.float16))
                quantised_values = (_buffer(quantised_pool + 1, tl.uint8), _buffer(quantised_pool + 3, tl.float16))
                quantised_positions = _buffer(quantised_pool + 4, tl.int32)
                quantised_stop = _load_int(head_lengths + 1 + _load_int(table + at.TABLE_HEADS) + head) * PAGE
                for start in range(first, tl.minimum(quantised_stop, stop), PAGE):
                    page = tl.load(block_table + start // PAGE).to(tl.int64)
                    in_page = tl.arange(0, PAGE)
                    dequantised = (
                        _quantised_keys(quantised_keys, page, BITS, HEAD_DIM, KEY_BLOCK).to(ELEMENT),
                        _quantised_values(quantised_values, page, BITS, V_HEAD_DIM, VALUE_BLOCK, VALUE_GROUP).to(
                            ELEMENT
                        ),
                        tl.load(quantised_positions + page * PAGE + in_page),
                        start + in_page,
                        start + in_page < stop,
                    )
                    acc, max_logit, total = _softmax_step(
                        (acc, max_logit, total), query_tile, rule, tree, dequantised, 0.0, SOFTCAP, slopes is not None
                    )
                first = tl.maximum(first, quantised_stop)

            key_pool = _buffer(pools + at.MAIN_POOL, STORED)
            value_pool = _buffer(pools + at.MAIN_POOL + 1, STORED)
            position_pool = _buffer(pools + at.MAIN_POOL + 2, tl.int32)
            for start in range(first, stop, STEP):
                slots = start + tl.arange(0, STEP)
                held = slots < stop
                pages = slots // PAGE
                if selected is not None:
                    chosen = tl.load(own_selected + pages, held & (pages < selected_count), newest_page).to(tl.int32)
                    pages = tl.where(unread_pages > 0, chosen, pages)
                stored = tl.load(block_table + pages, held, 0).to(tl.int64) * PAGE + slots % PAGE
                if ROPE_BLOCK > 0:
                    keys = load_part(key_pool, stored, held, HEAD_DIM, 0, V_HEAD_DIM, VALUE_BLOCK)
                    values = keys
                    rope_keys = load_part(
                        key_pool, stored, held, HEAD_DIM, V_HEAD_DIM, HEAD_DIM - V_HEAD_DIM, ROPE_BLOCK
                    )
                    rope_logits = tl.dot(rope_queries, tl.trans(rope_keys), input_precision="ieee")
                else:
                    keys = load_entries(key_pool, stored, held, key_scale, FORMAT, HEAD_DIM, KEY_BLOCK).to(ELEMENT)
                    values = load_entries(value_pool, stored, held, value_scale, FORMAT, V_HEAD_DIM, VALUE_BLOCK)
                    values = values.to(ELEMENT)
                    rope_logits = 0.0
                main_entries = (keys, values, tl.load(position_pool + stored, held, 0), slots, held)
                acc, max_logit, total = _softmax_step(
                    (acc, max_logit, total),
                    query_tile,
                    rule,
                    tree,
                    main_entries,
                    rope_logits,
                    SOFTCAP,
                    slopes is not None,
                )

            total = tl.maximum(total, 1.0)  # the max logit alone weighs 1, so this affects only a masked split
            acc = acc / total[:, None]
            if splits == 1:
                store_rows(output, query_rows, is_query, acc, V_HEAD_DIM)
            else:
                results = (_load_int(feed + at.FIRST_PARTIAL) + in_feed * splits + split) * QUERY_HEADS + query_heads
                store_rows(partials, results, is_query, acc, V_HEAD_DIM)
                tl.store(log_totals + results, max_logit + tl.log(total), is_query)


@triton.jit
def join_splits(
    table,
    output,
    partials,
    log_totals,
    QUERY_HEADS: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """A program merges the splits of one token and query head. A CUDA graph's padding tokens get zeros."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    channels = tl.arange(0, VALUE_BLOCK)
    own_output = output + (token.to(tl.int64) * QUERY_HEADS + head) * V_HEAD_DIM + channels
    if token >= _load_int(table + at.TOKEN_COUNT):
        tl.store(own_output, tl.zeros([VALUE_BLOCK], output.dtype.element_ty), channels < V_HEAD_DIM)
    else:
        feed = _section(table, at.FEEDS) + _load_int(_section(table, at.TOKEN_FEEDS) + token) * at.FEED_WIDTH
        splits = _load_int(feed + at.SPLITS)
        ranges = tl.arange(0, MAX_SPLITS)
        if splits > 1:
            first = _load_int(feed + at.FIRST_PARTIAL) + (token - _load_int(feed + at.FIRST_TOKEN)) * splits
            results = (first + ranges) * QUERY_HEADS + head
            logs = tl.load(log_totals + results, ranges < splits, float("-inf"))
            weights = tl.exp(logs - tl.max(logs, 0))
            acc = load_rows(partials, results, ranges < splits, V_HEAD_DIM, VALUE_BLOCK)
            joined = tl.sum(acc * weights[:, None], 0) / tl.sum(weights, 0)
            tl.store(own_output, joined.to(output.dtype.element_ty), channels < V_HEAD_DIM)
