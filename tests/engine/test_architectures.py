"""Every causal architecture in the installed transformers gives `generate`'s tokens, or is refused while planning."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from harness import Sample, UserError
from harness.core.pretrained.supported import require_supported_architecture
from harness.engine import Feed, Request, generate
from harness.engine.model.synthetic import byte_tokenizer
from harness.plan import plan_points
from methods.cachegen import CacheGen
from methods.prompt_cache import PromptCache
from tests.support.architectures import ARCHITECTURES, tiny_config
from tests.support.running import load_engine, random_prompt, run_point, stock_model, stock_tokens

CONTEXT = "Each ferry has a number, a colour and a bell of its own. "


def is_refused(model_type):
    try:
        config = CONFIG_MAPPING[model_type]().to_dict()
    except Exception:  # a few cannot be built without arguments, and they raise errors of many kinds
        config = {"model_type": model_type}
    try:
        require_supported_architecture(config)
    except UserError:
        return True
    return False


RUNNING = [model_type for model_type in ARCHITECTURES if not is_refused(model_type)]
QUICK = ("gpt2", "opt", "stablelm", "gemma4_text")


def saved(folder, config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def check_against_transformers(folder):
    engine, stock, prompts = load_engine(folder), stock_model(folder), [random_prompt(n, seed=n) for n in (40, 7)]
    rows = generate(engine, [Request(prompt, 6) for prompt in prompts], prefill_chunk=30).rows
    assert [row.output for row in rows] == [stock_tokens(stock, prompt, 6, eos_token_id=None) for prompt in prompts]
    # A random model's tokens can hide a small fault, so also the logits of a text that shares its pass with another.
    store = engine.new_store([0, 0])
    engine.forward(store, [Feed(1, prompts[0][:20])])
    logits = engine.forward(store, [Feed(0, prompts[1]), Feed(1, prompts[0][20:])], logits="all").logits[7:]
    with torch.no_grad():
        expected = stock(torch.tensor(prompts[:1])).logits[0, 20:]
    torch.testing.assert_close(logits, expected, atol=2e-3 * float(expected.std()), rtol=0)
    return rows[0], stock


@pytest.mark.parametrize(
    "model_type", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in RUNNING]
)
def test_an_architecture_that_is_not_refused_gives_transformers_tokens_and_logits(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow once many models' modules are imported
    check_against_transformers(saved(tmp_path, tiny_config(model_type)))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ('{"model_type": "bloom"}', "attention interface"),
        ('{"model_type": "jamba"}', "layers other than"),
        ('{"model_type": "qwen2", "layer_types": ["linear_attention"]}', "linear_attention layers"),
        ('{"model_type": "falcon", "alibi": true}', "ALiBi"),
    ],
)
def test_a_refusal_comes_while_planning_and_names_the_remedy(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=f"{reason}.*backend=transformers"):
        plan_points([f"model.id={tmp_path}", "method=none", "model.random_weights=true"])


@pytest.mark.slow
def test_gemma_4_s_two_head_sizes_and_shared_layers(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    config = tiny_config(
        "gemma4_text", num_hidden_layers=6, layer_types=kinds, num_kv_shared_layers=2, sliding_window=64
    )
    row, _ = check_against_transformers(saved(tmp_path, config))
    assert row.kv_bytes == 40 * 2 * (16 + 32) * 2 * 2 * 4  # tokens, layers of each size, heads, key and value, float32
    samples = [Sample(str(n), f"Which is number {n}?", CONTEXT, max_new_tokens=5) for n in range(2)]
    (*plain,), (*cached,) = run_point(tmp_path, samples), run_point(tmp_path, samples, [PromptCache()], tmp_path)
    assert [record.output_ids for record in cached] == [record.output_ids for record in plain] and cached[1].active
    for codec in ("uniform", "released", "transform"):
        coded = run_point(tmp_path, samples, [CacheGen(codec=codec)], tmp_path)
        assert coded[0].active and coded[0].kv_bytes == plain[0].kv_bytes and coded[0].figures["kl"] < 1


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize(
    "config",
    [
        lambda: tiny_config("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=128),
        lambda: tiny_config("llama", rope_parameters=DYNAMIC, max_position_embeddings=128),
    ],
    ids=["longrope", "dynamic"],
)
def test_a_rotary_encoding_that_depends_on_length_depends_on_neither_batch_nor_chunks(config, tmp_path):
    engine, stock = load_engine(saved(tmp_path, config())), stock_model(tmp_path)
    requests = [Request(random_prompt(n, seed=n), 10) for n in (300, 60, 122, 200)]
    alone = [generate(engine, [request]).rows[0].output for request in requests]
    for chunk in (8192, 50):
        assert [row.output for row in generate(engine, requests, prefill_chunk=chunk).rows] == alone
    # One pass over a whole text uses the frequencies of its length, and its last token is there only for that.
    for request, output in zip(requests, alone, strict=True):
        with torch.no_grad():
            stock(torch.tensor([[0]]))
            logits = stock(torch.tensor([[*request.prompt, *output]])).logits[0, len(request.prompt) - 1 : -1]
        assert logits.argmax(dim=-1).tolist() == output


def test_prompt_cache_keeps_apart_the_kv_of_short_and_long_texts(tmp_path):
    folder = saved(tmp_path, tiny_config("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=128))
    samples = [Sample(str(n), "Why? " * n, CONTEXT, max_new_tokens=8) for n in (1, 30, 2, 40)]
    plain, cached = run_point(folder, samples), run_point(folder, samples, [PromptCache(precompute=True)], tmp_path)
    assert plain[2].prompt_tokens + 8 <= 128 < plain[1].prompt_tokens
    assert [record.output_ids for record in cached] == [record.output_ids for record in plain]
    assert all(record.active for record in cached)
