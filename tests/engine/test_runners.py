"""The two model runners, and the choice between them."""

import gc

import pytest
import torch

from harness.core.errors import UserError
from harness.engine import Feed, Keeper, Proposer, Request, generate
from harness.engine.model import specs
from tests.support.running import GRANITE_4, load_engine, needs_kernels, random_prompt, stock_model, stock_tokens
from tests.support.tiny import NATIVE_FAMILIES

pytestmark = needs_kernels
VARIANTS = [
    ("llama", dict(attention_bias=True, mlp_bias=True, intermediate_size=41)),
    ("qwen3_moe", dict(norm_topk_prob=True, moe_intermediate_size=24)),
    ("qwen2_moe", dict(decoder_sparse_step=2)),
    ("granitemoehybrid", dict(num_local_experts=0, position_embedding_type=None)),
]


class Tapping(Proposer):
    layer_inputs = (0, 2, 3)


def run(engine, prompt, **options):
    return engine.forward(engine.new_store([0]), [Feed(0, prompt)], logits="all", **options)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in NATIVE_FAMILIES), *VARIANTS],
    ids=[*NATIVE_FAMILIES, "biases", "renormalised", "dense layers", "dense without rope"],
)
def test_both_runners_give_transformers_logits_and_the_same_layer_inputs_and_queries(family, overrides, tiny_model):
    folder = tiny_model(family, **overrides)
    prompt = random_prompt(40)
    expected = stock_model(folder)(torch.tensor([prompt]), output_hidden_states=True)
    passes = {}
    for forward in ("native", "transformers"):
        engine = load_engine(folder, forward=forward)
        with engine.attached([Tapping()]):
            done = passes[forward] = run(engine, prompt, keeps_queries=True)
        assert done.path == forward
        torch.testing.assert_close(done.logits, expected.logits[0], atol=3e-4, rtol=1e-4)
        torch.testing.assert_close(done.layer_inputs[2], expected.hidden_states[2][0], atol=3e-4, rtol=1e-4)
        torch.testing.assert_close(engine.logits_of(done.hidden), done.logits)
    ours, theirs = ((done.queries, done.layer_inputs) for done in passes.values())
    torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen2_moe", "granitemoe"])
def test_native_bfloat16_is_as_close_to_float32_as_transformers_is(family, tiny_model):
    folder = tiny_model(family)
    prompt = random_prompt(40)
    stock = stock_model(folder).bfloat16()
    theirs = stock(torch.tensor([prompt])).logits[0]
    exact = stock.float()(torch.tensor([prompt])).logits[0]
    done = run(load_engine(folder, dtype="bfloat16"), prompt)
    assert done.path == "native" and done.hidden.dtype == torch.bfloat16
    assert (done.logits - exact).norm(dim=1).median() < 1.2 * (theirs - exact).norm(dim=1).median()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["mistral", "qwen2_moe"])
def test_returning_to_python_between_layers_changes_no_bit(family, dtype, tiny_model):
    engine = load_engine(tiny_model(family), dtype=dtype)
    prompt = random_prompt(70)
    seen = []
    stepped = run(engine, prompt, after_layer=lambda _, layer, queries: seen.append(queries))
    whole = run(engine, prompt, keeps_queries=True)
    assert stepped.path == "native" and stepped.logits.equal(whole.logits)
    assert torch.stack(seen).equal(torch.stack(list(whole.queries.values())))


def test_a_wrong_table_entry_is_caught_at_load(tiny_model, monkeypatch):
    monkeypatch.setitem(specs.ARCHITECTURES, "qwen3", specs.Architecture())
    engine = load_engine(tiny_model("qwen3"))
    assert run(engine, [1, 2]).path == "transformers" and "logits differ" in engine.forward_reason
    with pytest.raises(UserError, match="logits differ"):
        load_engine(tiny_model("qwen3"), forward="native")


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [("gemma2", {}, "no gemma2"), ("llama", {"hidden_act": "gelu"}, "gelu"), ("olmoe", {"clip_qkv": 50.0}, "clip")],
    ids=["gemma2", "gelu", "clip_qkv"],
)
def test_other_models_run_on_transformers_with_the_reason(family, overrides, reason, tiny_model):
    engine = load_engine(tiny_model(family, **overrides))
    assert run(engine, [1, 2]).path == "transformers" and reason in engine.forward_reason


@pytest.mark.parametrize("part", ["mlp", "mlp.down_proj", "self_attn.o_proj"])
@pytest.mark.parametrize("how", ["replaced", "patched", "hooked"])
def test_the_next_pass_heeds_a_changed_module(tiny_model, part, how):
    class Zeros(torch.nn.Module):
        def forward(self, states):
            return states.new_zeros(*states.shape[:-1], 32)

    engine = load_engine(tiny_model())
    stock = stock_model(tiny_model())
    path = f"model.layers.1.{part}"
    for model in (engine.model, stock):
        if how == "replaced":
            model.set_submodule(path, Zeros())
        elif how == "patched":
            model.get_submodule(path).forward = Zeros().forward
        else:
            model.get_submodule(path).register_forward_hook(lambda _module, _inputs, output: 0 * output)
    prompt = random_prompt(9)
    done = run(engine, prompt)
    assert done.path == "transformers"
    torch.testing.assert_close(done.logits, stock(torch.tensor([prompt])).logits[0], atol=2e-4, rtol=1e-4)


@pytest.mark.slow
def test_passes_that_keep_queries_or_layer_inputs_are_compiled_too(tiny_model):
    class Watching(Keeper):
        every = 1
        layer_inputs = (0, 1)

        def __init__(self):
            self.seen = []

        def keep(self, view):
            self.seen.append(view.queries.clone())

        def after_pass(self, current):
            self.seen += current.layer_inputs.values()

    engine = load_engine(tiny_model(num_hidden_layers=1))
    request = Request([1, 2, 3], 4)
    generate(engine, [request], [eager := Watching()])
    engine.compile(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        batch = generate(engine, [request], [compiled := Watching()])
    assert batch.forward_paths == {"transformers": 1, "transformers+compiled": 3}
    torch.testing.assert_close(compiled.seen, eager.seen, atol=1e-4, rtol=1e-4)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "model",
    [GRANITE_4, pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.exhaustive)],
    ids=["granite", "smollm3"],
)
def test_a_real_model_runs_natively_with_generate_s_tokens(model):
    engine = load_engine(model)
    prompt = engine.source.tokenizer("The three largest moons of Jupiter are").input_ids
    batch = generate(engine, [Request(prompt, 12)])
    paths, output = set(batch.forward_paths), batch.rows[0].output
    del engine, batch
    gc.collect()
    assert paths == {"native"}
    assert output == stock_tokens(stock_model(model), prompt, 12, min_new_tokens=12)
