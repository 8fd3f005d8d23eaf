import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.engine import Feed, KVBlock, KVStore, Pass, Request, generate
from harness.engine.attention_kernel import AttentionKernel, attend_natively
from tests.support.running import load_engine, needs_x86, random_prompt, stock_model, stock_tokens

HELD = st.one_of(st.integers(0, 40), st.integers(225, 290), st.integers(500, 530))


def by_definition(queries, keys, values, scale):
    keys, values = (part.double().repeat_interleave(len(queries) // len(keys), 0) for part in (keys, values))
    count, slots = queries.shape[1], keys.shape[1]
    logits = queries.double() @ keys.mT * scale + torch.full((count, slots), -torch.inf).triu(slots - count + 1)
    return (logits.softmax(-1) @ values).float()


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(HELD, st.integers(0, 32)), min_size=1, max_size=3).filter(lambda rows: rows[-1][1]),
    heads=st.sampled_from([(1, 1), (6, 2), (4, 4)]),
    size=st.sampled_from([16, 64]),
    scale=st.sampled_from([0.125, 8.0]),
)
def test_the_kernel_computes_attention_as_defined(rows, heads, size, scale):
    torch.manual_seed(0)
    store = KVStore([torch.device("cpu")], [0] * len(rows), torch.float32, keeps_positions=False)
    feeds, spans, expected, whole, new = [], [], [], [], []
    for row, (held, count) in enumerate(rows):
        keys, values = torch.randn(2, heads[1], held + count, size)
        store.adopt(row, KVBlock(keys[None], values[None], torch.arange(held + count))[:held])
        if count:
            queries, start = torch.randn(heads[0], count, size), spans[-1].stop if spans else 0
            feeds.append(Feed(row, [0] * count))
            spans.append(slice(start, start + count))
            new.append((queries, keys[:, held:], values[:, held:]))
            expected.append(by_definition(queries, keys, values, scale))
            whole.append([keys[None], values[None]])
    queries, *entries = (torch.cat(parts, dim=1)[None] for parts in zip(*new, strict=True))
    current = Pass("decode", store, feeds, spans, torch.empty(0), 0)
    mixed = AttentionKernel(size).attend(current, store.layers[0], queries, entries, scale)
    torch.testing.assert_close(mixed[0], torch.cat(expected, dim=1), atol=2e-5 * max(scale, 0.125) * 4, rtol=1e-5)
    torch.testing.assert_close([store.layers[0].read(feed.row) for feed in feeds], whole, atol=0, rtol=0)


@needs_x86
@settings(max_examples=60)
@given(
    held=HELD,
    count=st.one_of(st.integers(1, 70), st.integers(120, 270)),
    heads=st.sampled_from([(1, 1), (6, 2), (4, 4)]),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    scale=st.sampled_from([0.125, 8.0]),
)
def test_prefill_computes_attention_as_defined_however_the_prompt_is_cut(held, count, heads, sizes, scale):
    torch.manual_seed(0)
    queries = torch.randn(1, held + count, heads[0], sizes[0]).transpose(1, 2)
    keys, values = (torch.randn(1, heads[1], held + count + 5, size)[:, :, 5:] for size in sizes)
    mixed = attend_natively(queries[:, :, held:], keys, values, scale)
    expected = by_definition(queries[0, :, held:], keys[0], values[0], scale)
    torch.testing.assert_close(mixed[0], expected, atol=8e-5 * scale, rtol=1e-5)
    assert mixed.equal(attend_natively(queries, keys, values, scale)[:, :, held:])


@pytest.mark.parametrize("compiler", ["c++", "no-such-compiler"])
def test_tokens_equal_generate_with_the_kernel_and_without(tiny_model, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    folder = tiny_model("llama", head_dim=16)
    engine, stock = load_engine(folder), stock_model(folder)
    assert (engine.attention_kernel is not None) == (compiler == "c++")
    requests = [Request(random_prompt(n, seed=n), 20, end_ids=engine.source.end_ids) for n in (3, 250, 30)]
    assert [row.output for row in generate(engine, requests).rows] == [
        stock_tokens(stock, r.prompt, 20) for r in requests
    ]
