"""`weights=int8` and `weights=nf4`."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import harness
from harness.core.errors import UserError
from harness.engine import Feed, expert_layers
from harness.engine.model.codes import Codes
from harness.plan import plan_points
from methods.quantised import QuantisedWeights
from tests.support.rounding import round_trip
from tests.support.running import SMOLLM2_135M, load_engine, needs_kernels, random_prompt, stock_model

CPU = torch.device("cpu")
WIDE = dict(hidden_size=128, intermediate_size=192, num_hidden_layers=2)


@torch.no_grad()
def stock_logits(folder, format, prompt):
    model = stock_model(folder)
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            module.weight.copy_(round_trip(module.weight.T, format).T)
        elif isinstance(module, torch.nn.Linear) and not name.endswith(("lm_head", "gate", "router")):
            module.weight.copy_(round_trip(module.weight, format))
    for layer in expert_layers(model):
        for stack in (layer.module.gate_up_proj, layer.module.down_proj):
            stack = stack.mT if layer.module.is_transposed else stack
            stack.copy_(round_trip(stack, format))
    return model(torch.tensor([prompt])).logits[0]


def engine_logits(engine, prompt):
    store = engine.new_store([0])
    parts = prompt[:-5], prompt[-5:-1], prompt[-1:]
    return torch.cat([engine.forward(store, [Feed(0, part)], logits="all").logits for part in parts]).cpu()


@pytest.mark.parametrize("format", ["int8", "nf4"])
@pytest.mark.parametrize("shape", [(70, 64), (3, 5, 200)])
def test_codes_stand_for_the_rounded_weights(format, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(Codes.of(weight, format, CPU).to(torch.float32), round_trip(weight, format))
    assert Codes.of(torch.zeros(shape), format, CPU).to(torch.float32).equal(torch.zeros(shape))


@pytest.mark.parametrize("format", ["int8", "nf4"])
@pytest.mark.parametrize(
    ("family", "shape"),
    [("qwen2", {}), ("llama", WIDE), ("mixtral", WIDE), ("qwen2_moe", {}), ("gpt_oss", {}), ("falcon", {})],
)
def test_logits_equal_transformers_on_the_rounded_weights(family, shape, format, tiny_model):
    folder, prompt = tiny_model(family, **shape), random_prompt(40)
    ours = engine_logits(load_engine(folder, QuantisedWeights(format)), prompt)
    expected = stock_logits(folder, format, prompt)
    # The kernels round states to 16-bit integers, which must cost far less than rounding the weights does.
    # By the median token, since any rounding may send one to another expert.
    unquantised = engine_logits(load_engine(folder), prompt)
    assert (ours - expected).norm(dim=1).median() < 0.01 * (unquantised - expected).norm(dim=1).median()


@needs_kernels
def test_the_native_kernels_read_the_codes(tiny_model, monkeypatch):
    engine = load_engine(tiny_model("mixtral", **WIDE), QuantisedWeights("nf4"))
    monkeypatch.delattr(Codes, "to")
    assert engine_logits(engine, random_prompt(9)).isfinite().all()
    assert engine.forward_reason is None


@pytest.mark.real_model
def test_a_real_model_keeps_most_of_its_predictions(engine_for):
    plain = engine_for(SMOLLM2_135M)
    prompt = plain.source.tokenizer("The tide comes in twice a day, because the moon pulls on the sea. " * 2).input_ids
    exact = engine_logits(plain, prompt).log_softmax(dim=1)

    def divergence(format):
        ours = engine_logits(load_engine(SMOLLM2_135M, QuantisedWeights(format)), prompt).log_softmax(dim=1)
        return float((exact.exp() * (exact - ours)).sum(dim=1).mean())

    assert 0 < divergence("int8") < 0.01 < divergence("nf4") < 0.5


@pytest.mark.slow
def test_the_axis_pairs_each_format_with_the_plain_baseline(tiny_model, tmp_path):
    keys = [f"model.id={tiny_model()}", "limit=2", "max_new_tokens=4", "device=cpu", f"output={tmp_path}"]
    table = harness.run(*keys, "method=none,prompt_cache", "weights=null,int8,nf4")
    found = {(row.method, row.weights if isinstance(row.weights, str) else None) for row in table.itertuples()}
    methods = ("quantised", "prompt_cache+quantised")
    assert found == {("none", None), ("prompt_cache", None), *((m, w) for m in methods for w in ("int8", "nf4"))}
    assert set(table.status) == {"ok"} and table.baseline.nunique() == 1
    quantised = table[table.weights.notna()]
    assert quantised.speedup.notna().all() and not quantised.lossless.any()


def test_it_needs_no_method(tiny_model):
    points = plan_points([f"model.id={tiny_model()}", "weights=null,nf4"])
    assert [[method.name for method in point.methods] for point in points] == [[], ["quantised"]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["weights=int4"], "int8"), (["weights=nf4", "method=expert_cache"], "expert_cache.expert_bits instead")],
)
def test_refusals_come_while_planning(tiny_model, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_points([f"model.id={tiny_model('mixtral')}", *overrides])
