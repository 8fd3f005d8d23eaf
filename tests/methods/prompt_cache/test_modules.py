"""Serving PML, against a stock model that is given the same attention pattern as a mask."""

import pytest
import torch

from harness.core.errors import UserError
from harness.engine import Request, generate
from methods.snapkv import SnapKV
from tests.methods.prompt_cache.support import WORKED, Rounding, Server, ids, lay_out, pml_request
from tests.support.running import stock_model, stock_tokens

PLAIN = (
    '<schema name="s">Some root text. <module name="a">A first module'
    '<module name="b">, a second.</module></module></schema>'
)
NESTED = (
    '<schema name="s">r<union><module name="X">xx<union scaffold="P"><module name="P">p</module>'
    '<module name="Q">qqq</module></union>y</module><module name="Y">Y</module></union>z</schema>'
)
SLOT = "?" + "<|pad|>" * 4


@torch.no_grad()
def masked_logits(stock, passes, new):
    """Each pass is causal by itself. The `new` text sees the passes' runs marked as used, and itself causally."""
    runs = [(index, *run) for index, spans in enumerate(passes) for run in spans] + [(-1, *run, True) for run in new]
    rows = [(index, start + i, token, used) for index, start, text, used in runs for i, token in enumerate(ids(text))]
    group, positions, tokens, used = torch.tensor(rows).T
    seen = ((group[:, None] == group) | ((group[:, None] == -1) & used.bool())).tril()
    mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
    if stock.config.model_type != "mpt":
        return stock(tokens[None], position_ids=positions[None], attention_mask=mask).logits[0, -1]
    slopes = -stock.transformer.build_mpt_alibi_tensor(stock.config.n_heads, 2)[:, :1, :1]
    bias = mask[0] - slopes * (positions[:, None] - positions).abs()
    hidden = stock.transformer.wte(tokens[None])
    for block in stock.transformer.blocks:
        queries, keys, values = block.attn.Wqkv(block.norm_1(hidden))[0].unflatten(1, (3, len(slopes), -1)).unbind(1)
        weights = (torch.einsum("qhd,khd->hqk", queries, keys) * block.attn.softmax_scale + bias).softmax(-1)
        hidden = hidden + block.attn.out_proj(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        hidden = block.ffn(block.norm_2(hidden), hidden)
    return stock.lm_head(stock.transformer.norm_f(hidden))[0, -1]


A_SEEN = [(4, "aaa", True), (7, SLOT, False), (12, "bb", True)]
CASES = {
    "joint": (
        WORKED,
        '<C/><A p="xy"/>end',
        [[(0, "root", True), *A_SEEN, (14, "C" * 9, True)]],
        [(7, "xy"), (23, "end")],
    ),
    "joint, seeing text that is not imported": (
        WORKED.replace("</schema>", "tail</schema>"),
        "<C/>end",
        [
            [(0, "root", True), (4, f"aaa{SLOT}bb", False), (14, "B" * 6, False), (23, "tail", True)],
            [(0, f"rootaaa{SLOT}bb", False), (14, "C" * 9, True)],
        ],
        [(27, "end")],
    ),
    "joint, nested unions": (
        NESTED,
        "<X><Q/></X>end",
        [
            [(0, "r", True), (7, "z", True)],
            [(0, "r", False), (1, "xx", True), (3, "p", False), (6, "y", True)],
            [(0, "rxx", False), (3, "qqq", True)],
        ],
        [(8, "end")],
    ),
    "isolated": (
        WORKED,
        '<A p="xy"/><B/>end',
        [[(0, "root", True)], A_SEEN, [(14, "B" * 6, True)]],
        [(7, "xy"), (23, "end")],
    ),
    "joint, an uncached module": (
        WORKED.replace('name="A"', 'name="A" cache="false"'),
        '<A p="xy"/><B/>end',
        [[(0, "root", True), (4, f"aaa{SLOT}bb", False), (14, "B" * 6, True)]],
        [(4, "aaaxy"), (12, "bb"), (23, "end")],
    ),
    "joint, no closing text": (
        WORKED,
        '<A p="xy"/>',
        [[(0, "root", True), *A_SEEN[:2], (12, "b", True)]],
        [(7, "xy"), (13, "b")],
    ),
}


@pytest.mark.parametrize("family", ["llama", "falcon", "mpt"])
@pytest.mark.parametrize("case", CASES)
def test_logits_equal_a_masked_stock_model_s(case, family, tiny_model):
    schema, prompt, passes, new = CASES[case]
    server = Server(tiny_model(family), encoding=case.partition(",")[0])
    row = server(pml_request(lay_out(schema)(prompt), new_tokens=3))
    expected = masked_logits(stock_model(tiny_model(family)), passes, new)
    torch.testing.assert_close(server.passes.logits[0], expected, atol=2e-4, rtol=1e-4)
    prefilled = [start + offset for start, text in new for offset in range(len(text))]
    assert server.passes.prefilled == prefilled
    assert server.passes.decoded == [prefilled[-1] + 1, prefilled[-1] + 2]
    assert row.figures["reused_tokens"] == len(row.request.prompt) - len(prefilled)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "falcon", "mpt"])
def test_a_whole_plain_schema_gives_the_baseline_s_tokens(family, tiny_model):
    request = pml_request(lay_out(PLAIN)("<a><b/></a>And?"), new_tokens=8)
    expected = stock_tokens(stock_model(tiny_model(family)), request.prompt, 8, eos_token_id=None)
    assert Server(tiny_model(family))(request).output == expected


@pytest.mark.parametrize("knobs", [{}, {"budget_bytes": 4000}, {"store": "disk"}, {"precompute": False}])
def test_a_request_is_unaffected_by_earlier_ones(knobs, tiny_model, tmp_path):
    assemble = lay_out(WORKED)
    prompts = ['<A p="12"/><B/>why', "<C/>how", '<C/><A p="abcde"/>', '<B/><A p="12"/>why']
    requests = [pml_request(assemble(prompt)) for prompt in prompts]
    server, outputs = Server(tiny_model(), artifacts=tmp_path, **knobs), []
    for request in requests * 2:
        fresh = Server(tiny_model())
        outputs.append(fresh(request).output)
        server(request)
        assert torch.equal(torch.stack(server.passes.logits[-4:]), torch.stack(fresh.passes.logits))
        assert server.store.used_bytes <= knobs.get("budget_bytes", 1e9)
    assert outputs[0] == outputs[3] != outputs[1]
    assert [row.output for row in server(*requests)] == outputs[:4]
    assert (server.store.evictions > 0) == ("budget_bytes" in knobs)


def test_slots_are_not_stored_and_a_pass_serves_later_prompts(tiny_model):
    assemble, server = lay_out(WORKED), Server(tiny_model(), precompute=False)
    assert server(pml_request(assemble("<A/>?"))).figures["reused_tokens"] == 0
    assert sorted(entry.start for entry in server.store) == [0, 4, 12, 14]
    assert server(pml_request(assemble("<B/>?"))).figures["reused_tokens"] == 10


def test_gaps_count_against_the_model_s_positions(tiny_model):
    assembly = lay_out(WORKED.replace('length="5"', 'length="4080"'))("<B/>?")
    with pytest.raises(UserError, match=r"prompt:1:1: .* 4103 positions, gaps included, and the model has 4096"):
        Server(tiny_model())(pml_request(assembly))


def test_snapkv_gets_its_whole_window(tiny_model):
    request, snapkv = pml_request(lay_out(PLAIN)("<a><b/></a>So"), new_tokens=8), SnapKV(20, window_size=14)
    server = Server(tiny_model(), snapkv)
    alone = generate(server.job.engine, [Request(request.prompt, 8)], [snapkv.start(server.job)]).rows[0]
    row = server(request)
    assert (row.output, row.kv_bytes, len(server.passes.prefilled)) == (alone.output, alone.kv_bytes, 14)


def test_modules_travel_through_a_transport(tiny_model):
    request = pml_request(lay_out(WORKED)('<A p="xy"/><C/>'))
    exact, packed = Server(tiny_model()), Server(tiny_model(), Rounding(1e-6))
    assert packed(request).output == exact(request).output
    torch.testing.assert_close(packed.passes.logits[0], exact.passes.logits[0], atol=2e-4, rtol=1e-4)
    assert packed.batch.modelled_s == 4 * 100
    assert all(isinstance(packed.store.read(entry.key), bytes) for entry in packed.store)
