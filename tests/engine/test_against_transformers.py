import pytest
import torch

from harness.core.dataset import Sample
from harness.core.workload import Workload
from harness.engine import Feed, Prompter, Request, generate
from harness.engine.attention import Attention
from harness.engine.cpu import bindings
from tests.support.running import GRANITE, SMOLLM2_135M, load_engine, random_prompt, stock_model, stock_tokens
from tests.support.tiny import END, FAMILIES

ENDS = frozenset({END})


@pytest.fixture(params=["native", pytest.param("torch", marks=pytest.mark.slow)])
def engine(request, family, tiny_model, engine_for, monkeypatch):
    """Also without the native kernels, which leaves the reference attention."""
    if request.param == "native":
        return engine_for(family)
    monkeypatch.setattr(bindings, "kernel", lambda *_: None)
    plain = load_engine(tiny_model(family))
    plain.attention = Attention()
    return plain


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_equal_generate_alone_in_a_ragged_batch_and_in_chunks(family, tiny_model, engine):
    stock = stock_model(tiny_model(family))
    shapes = [(1, 6), (9, 30), (40, 12), (20, 1), (600, 8)]
    requests = [Request(random_prompt(n, seed=n), new, end_ids=ENDS) for n, new in shapes]
    expected = [stock_tokens(stock, request.prompt, request.max_new_tokens) for request in requests]
    assert len({token for tokens in expected for token in tokens}) > 8

    assert [generate(engine, [request]).rows[0].output for request in requests] == expected
    assert [row.output for row in generate(engine, requests[:4]).rows] == expected[:4]
    assert [row.output for row in generate(engine, requests).rows] == expected
    assert [row.output for row in generate(engine, requests, prefill_chunk=290).rows] == expected
    assert [row.output for row in generate(engine, requests[:4], prefill_chunk=7).rows] == expected[:4]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_the_stock_forward(family, tiny_model, engine):
    prompt = random_prompt(50)
    with torch.no_grad():
        expected = stock_model(tiny_model(family))(torch.tensor([prompt])).logits[0]
    store = engine.new_store([0, 0])
    engine.forward(store, [Feed(0, prompt[:40]), Feed(1, prompt[:45])])
    logits = engine.forward(store, [Feed(0, prompt[40:]), Feed(1, prompt[45:])], logits="all").logits
    torch.testing.assert_close(logits, torch.cat([expected[40:], expected[45:]]), atol=2e-4, rtol=1e-4)


@pytest.mark.real_model
@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE])
def test_real_models_give_generate_s_tokens(model):
    engine = load_engine(model)
    prompter = Prompter(engine.source, Workload(max_new_tokens=12))
    questions = ["Name the capital of France in one word.", "Explain briefly why the sky is blue, for a child of six."]
    requests = [prompter.request(Sample(str(index), question)) for index, question in enumerate(questions)]
    outputs = [row.output for row in generate(engine, requests).rows]
    del engine
    stock = stock_model(model)
    assert outputs == [stock_tokens(stock, request.prompt, 12) for request in requests]
