import random
from contextlib import nullcontext
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Eviction, UserError
from harness.core import registry
from harness.core.dataset import Sample
from harness.core.models import ModelFacts
from harness.core.workload import Workload
from harness.engine import Feed, Keeper, Load, Request, generate, rotations
from harness.eviction import batched
from methods.adakv import AdaKV
from methods.cachegen import CacheGen
from methods.h2o import H2O
from methods.kivi import Kivi
from methods.knorm import KeyNorm
from methods.kv_format import KvFormat
from methods.prompt_cache import PromptCache
from methods.tova import Tova
from tests.methods.eviction import reference
from tests.methods.eviction.support import kept_positions, run_alone, started
from tests.support.running import load_engine, random_prompt, run_point, stock_model
from tests.support.tiny import FAMILIES

SHIPPED = [
    name
    for name, cls in registry.methods().items()
    if issubclass(cls, Eviction) and cls.__module__.startswith("methods")
]
WHILE_DECODING = [name for name in SHIPPED if name != "kvzip"]
# No token comes twice, so that no two keys have the same norm.
DISTINCT = random.Random(0).sample(range(256), 60)


@pytest.mark.parametrize("name", ["h2o", "streaming_llm", "tova", "keydiff", "knorm"])
@pytest.mark.parametrize(
    ("sees_question", "every", "workload", "shares_budget"),
    [
        (True, None, {"kv_fraction": 0.3}, False),
        (False, 1, {"kv_budget": 16}, False),
        (True, 3, {"kv_fraction": 0.3}, False),
        (False, 2, {"kv_budget": 16}, True),
    ],
    ids=["once", "question hidden, each token", "a share while decoding", "under adakv"],
)
def test_logits_equal_those_of_brute_force(
    name, sees_question, every, workload, shares_budget, tiny_model, engine_for, monkeypatch
):
    # A decoded token may repeat another. Their first-layer keys then have one norm, but for rounding error.
    score = KeyNorm.score
    monkeypatch.setattr(KeyNorm, "score", batched(lambda self, view: score(self, view).round(decimals=2)))
    engine, knobs = engine_for(), {"sees_question": sees_question, "every": every}
    keeper = started(engine, *(("adakv", knobs | {"scorer": name}) if shares_budget else (name, knobs)), **workload)
    batch, logits = run_alone(engine, Request(DISTINCT, 9, context_length=52), keeper)
    model, expected = reference.generate(
        stock_model(tiny_model()),
        DISTINCT,
        60 if sees_question else 52,
        9,
        getattr(reference, name),
        lambda length: workload.get("kv_budget") or length * 3 // 10,
        every,
        0.2 if shares_budget else None,
    )
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)
    assert kept_positions(batch) == [[model.held(layer, head) for head in range(2)] for layer in range(3)]


@pytest.mark.parametrize("name", SHIPPED)
def test_a_quarter_is_a_quarter_of_the_bytes_for_every_method(name, engine_for):
    engine, request = engine_for(), Request(random_prompt(1600), 1)
    (full,) = generate(engine, [request]).rows
    knobs = {"beta": 4} if name == "pyramidkv" else {}  # so that its step between layers needs no rounding
    batch = generate(engine, [request], [started(engine, name, knobs, kv_fraction=0.25)])
    (row,) = batch.rows
    assert (row.active, row.kv_bytes, row.ratios["kept_rate"]) == (True, full.kv_bytes // 4, pytest.approx((400, 1600)))
    assert batch.store.page_bytes(0) < 0.3 * full.kv_peak_bytes
    lengths = {len(head) for layer in kept_positions(batch) for head in layer}
    assert (len(lengths) > 1) == (name in ("adakv", "kvzip", "pyramidkv"))


@pytest.mark.parametrize("name", WHILE_DECODING)
def test_eviction_while_decoding_bounds_the_cache_in_a_batch_as_alone(name, engine_for):
    engine, knobs = engine_for(), {"every": 4, "sees_question": False}
    requests = [Request(random_prompt(n, n), 30, context_length=context) for n, context in ((8, 0), (90, 80), (40, 3))]
    alone = [generate(engine, [request], [started(engine, name, knobs, kv_budget=20)]) for request in requests]
    for batch in alone:
        totals = [sum(map(len, layer)) for layer in kept_positions(batch)]
        assert totals == [2 * each for each in ((33, 21, 9) if name == "pyramidkv" else (21, 21, 21))]
        assert batch.rows[0].active and batch.rows[0].figures["decode_evicted_tokens"] > 0
    for load in (None, Load(concurrency=2)):
        together = generate(engine, requests, [started(engine, name, knobs, kv_budget=20)], load=load)
        assert [row.output for row in together.rows] == [batch.rows[0].output for batch in alone]


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize(("length", "budget"), [(2, 1), (5, 1), (7, 3), (70, 65)])
def test_tiny_prompts_and_budgets(name, length, budget, engine_for):
    engine = engine_for()
    batch = generate(engine, [Request(random_prompt(length), 1)], [started(engine, name, kv_budget=budget)])
    assert batch.rows[0].figures["kept_tokens"] == pytest.approx(budget)
    assert all(head for layer in kept_positions(batch) for head in layer)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_the_methods_that_look_into_the_model(family, engine_for):
    engine, request = engine_for(family), Request(random_prompt(80), 4)
    (full,) = generate(engine, [request]).rows
    for name in ("rkv", "h2o") if family == "deepseek_v2" else ("expected_attention", "kvzip", "adakv", "h2o"):
        (row,) = generate(engine, [request], [started(engine, name, kv_fraction=0.25)]).rows
        assert (row.output[0], row.figures["kept_tokens"]) == (full.output[0], pytest.approx(20))


@pytest.mark.parametrize("family", FAMILIES)
def test_turned_keys_are_the_model_s_own_at_the_new_positions(family, engine_for):
    engine, tokens = engine_for(family), random_prompt(12)
    store = engine.new_store([12, 12])
    engine.forward(store, [Feed(0, tokens), Feed(1, tokens, range(700, 712))])
    for layer, rotation in enumerate(rotations(engine)):
        near, far = (store.read(row, layer).keys for row in (0, 1))
        torch.testing.assert_close(rotation.turn(near, torch.full((12,), 700)), far, atol=2e-3, rtol=0)


def test_a_sliding_layer_loses_nothing_that_it_can_still_read(engine_for):
    engine, request = engine_for("mistral"), Request(random_prompt(90), 8)
    batch, logits = run_alone(engine, request, started(engine, "knorm", kv_budget=24))
    assert batch.rows[0].active
    torch.testing.assert_close(logits, run_alone(engine, request)[1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("knobs", "length", "expected"),
    [
        ({}, 512, [242, 128, 14]),  # 120 beside the window: 234, 120 and 6
        ({}, 241, [241, 128, 15]),
        ({}, 239, [128, 128, 128]),  # under twice 120, the authors' code is flat
        ({"variant": "kvpress"}, 512, [128, 128, 128]),
        ({"variant": "kvpress", "window_size": 4, "beta": 4}, 512, [224, 128, 32]),
    ],
    ids=["authors", "first layer whole", "short text", "kvpress flat", "kvpress sloped"],
)
def test_pyramid_budgets(knobs, length, expected, engine_for):
    engine = engine_for()
    batch = generate(engine, [Request(random_prompt(length), 1)], [started(engine, "pyramidkv", knobs, kv_budget=128)])
    assert [len(layer[0]) for layer in kept_positions(batch)] == expected


def test_pyramid_budgets_of_llama_3_at_128_entries():
    budgets = [registry.methods()["pyramidkv"]().layer_budget(128, 8000, layer, 32) for layer in range(32)]
    assert budgets == list(range(242, 24, -7))


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(1, 12), st.floats(0, 1), st.randoms(use_true_random=False))
def test_adakv_spends_the_whole_budget_on_the_best_and_starves_no_head(heads, budget, safeguard, draw):
    scores = torch.tensor([[draw.randrange(6) + 3.0 * head for _ in range(12)] for head in range(heads)])
    kept = AdaKV(safeguard=safeguard).choose(scores, budget)
    assert kept.sum() == heads * budget and kept.sum(dim=1).min() >= int(budget * safeguard)
    assert (scores * kept).sum() >= (scores * KeyNorm().choose(scores, budget)).sum()


CONTEXT = "The keeper of the lighthouse counts ships, and writes each ship in a red book. " * 2
QUESTIONS = [
    Sample("who", "Who counts?", CONTEXT, max_new_tokens=8),
    Sample("what", "What is red?", CONTEXT, max_new_tokens=8),
    Sample("bare", "No context.", max_new_tokens=8),
    Sample("other", "Why?", CONTEXT[::-1], max_new_tokens=8),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*SHIPPED} - {"random"}))  # whose questions then share one draw
def test_several_questions_of_one_compressed_context_get_the_answers_of_separate_ones(name, tiny_model):
    method = registry.methods()[name](sees_question=False, **{"every": 3} if name == "snapkv" else {})
    separate, shared = (
        run_point(tiny_model(), QUESTIONS, [each], kv_fraction=0.5, batch_size=size)
        for each, size in ((method, 1), (replace(method, precompute=True), 1 + len(name) % 2))
    )
    for one, other in zip(separate, shared, strict=True):
        assert (one.output_ids, one.kv_bytes, one.active) == (other.output_ids, other.kv_bytes, other.active)
        assert other.figures == pytest.approx(one.figures, rel=1e-3, abs=1e-7)
    assert [record.ratios.get("context_hit_rate") for record in shared] == [(0, 1), (1, 1), None, (0, 1)]


def test_a_precomputed_context_is_not_prefilled_on_the_clock(engine_for):
    engine, fed = engine_for(), []
    keeper = started(engine, "kvzip", {"sees_question": False, "precompute": True}, kv_fraction=0.5)
    keeper.after_pass = lambda current: fed.append((current.stage, len(current.positions)))
    generate(engine, [Request(random_prompt(50) + random_prompt(5, seed), 1, 50) for seed in (1, 2)], [keeper])
    assert [stage for stage, _ in fed] == ["aside", "aside", "prefill"] and fed[-1][1] == 10


@pytest.mark.parametrize("method", [H2O(sees_question=False), Tova(sees_question=False)], ids=["h2o", "tova"])
def test_eviction_before_encoding_sends_fewer_bytes(method, tiny_model):
    codec = CacheGen(codec="uniform", bins=256)
    (plain,), (whole,), (before,) = (
        run_point(tiny_model(), QUESTIONS[:1], methods, kv_fraction=0.25)
        for methods in ([method], [codec], [replace(method, precompute=True), codec])
    )
    assert before.figures["sent_bytes"] < 0.4 * whole.figures["sent_bytes"]
    assert before.figures["stored_bytes"] < 0.7 * whole.figures["stored_bytes"]
    assert (before.output_ids, before.kv_bytes, before.active) == (plain.output_ids, plain.kv_bytes, True)


AHEAD = {"precompute": True, "sees_question": False}


@pytest.mark.parametrize(
    ("name", "knobs", "others", "message"),
    [
        ("knorm", {"every": 0}, (), "knorm.every must be at least 1, not 0"),
        ("knorm", {"precompute": True}, (), "add knorm.sees_question=false"),
        ("knorm", AHEAD, (PromptCache(),), "leave out prompt_cache"),
        ("adakv", AHEAD, (CacheGen(),), "unequal numbers of entries, which cachegen cannot encode"),
        ("cachegen", {"slo": 1.0}, (H2O(**AHEAD),), "what h2o kept cannot be sent as text"),
        ("h2o", {"recent_share": 2}, (), "from 0 to 1"),
        ("streaming_llm", {"sinks": -1}, (), "at least 0"),
        ("pyramidkv", {"kernel_size": 4}, (), "must be odd"),
        ("pyramidkv", {"beta": float("nan")}, (), "beta must be at least 1"),
        ("expected_attention", {"epsilon": 0.1, "use_value_norm": False}, (), "needs use_value_norm=true"),
        ("h2o", {}, (Kivi(),), "would have kivi round the kept entries again at each eviction: set h2o.every=null"),
        ("knorm", {"keeps_prompt": True}, (), "needs knorm.every"),
        ("random", {"keeps_recent": 64}, (), "random.keeps_recent=64 fills the budget of 64"),
        ("rkv", {"mix_lambda": 1.5}, (), "from 0 to 1"),
        ("pyramidkv", {"variant": "mine"}, (), "pyramidkv.variant"),
        ("kvzip", {"every": 8}, (), "cannot evict while decoding"),
        ("adakv", {"scorer": "kvzip"}, (), "adakv.scorer"),
        ("adakv", {"scorer": "adakv"}, (), "adakv.scorer"),
        ("adakv", {"scorer_knobs": {"window": 3}}, (), "adakv.scorer_knobs.window"),
        ("adakv", {"scorer_knobs": {"kernel_size": 4}}, (), "an odd number"),
        ("adakv", {"scorer_knobs": {"every": 4}}, (), "give adakv.every"),
        ("snapkv", {"kept_fraction": 0.5}, (), "give snapkv.kept_fraction or kv_budget, not both"),
        ("snapkv", {"max_capacity_prompt": 99}, (), "give snapkv.max_capacity_prompt or kv_budget, not both"),
    ],
)
def test_bad_knobs_are_refused(name, knobs, others, message):
    with pytest.raises(UserError, match=message):
        registry.methods()[name](**knobs).validate(Workload(kv_budget=64), None, others)


@pytest.mark.parametrize("name", SHIPPED)
def test_planning_refuses_on_latent_attention_what_needs_separate_heads(name):
    model = ModelFacts("revision", {"model_type": "deepseek_v2", "kv_lora_rank": 512})
    method = registry.methods()[name]()
    if name == "snapkv":
        method.validate(Workload(), model, ())
        method.selection = "query_head"
    is_refused = name in ("adakv", "kvzip", "expected_attention", "snapkv")
    with pytest.raises(UserError, match="stores one latent for all heads") if is_refused else nullcontext():
        method.validate(Workload(), model, ())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1"])
@pytest.mark.parametrize("precompute", [False, True], ids=["live", "precomputed"])
def test_kvzip_leaves_a_hybrid_the_state_that_it_had_before_the_repetition(family, precompute, engine_for):
    engine = engine_for(family)
    request = Request(DISTINCT, 3, context_length=50)
    knobs = {"sees_question": False, "precompute": precompute, "chunk_size": 20}
    batch, logits = run_alone(engine, request, started(engine, "kvzip", knobs, kv_fraction=0.5))

    class SameMask(Keeper):
        def cut(self, row):
            return 50

        def keep(self, view):
            return torch.tensor([[at in head for at in range(50)] for head in kept_positions(batch)[view.layer]])

    assert batch.rows[0].active
    torch.testing.assert_close(logits, run_alone(engine, request, SameMask())[1], atol=2e-4, rtol=1e-4)


def test_eviction_moves_rounded_entries_without_rounding_them_again(tiny_model):
    engine = load_engine(tiny_model("qwen3", head_dim=32))
    request = Request(DISTINCT, 20)
    rounding = KvFormat("q4_0")
    KeyNorm(every=2).validate(Workload(), None, (rounding,))
    keeper = started(engine, "knorm", {"every": 2}, kv_budget=16)
    batch = generate(engine, [request], [keeper, started(engine, "kv_format", {"type": "q4_0"})])
    text = Request(DISTINCT + batch.rows[0].output, 1)
    whole = generate(engine, [text], [started(engine, "kv_format", {"type": "q4_0"})]).store.read(0, 0)
    kept = batch.store.read(0, 0)
    assert kept.keys.shape[1] == 17
    torch.testing.assert_close(kept.keys, whole.keys[torch.arange(2)[:, None], kept.positions], atol=1e-2, rtol=0)


def test_the_columns_show_the_budget_in_force():
    def budgets(name, **workload):
        found = registry.methods()[name]().columns(Workload(**workload))
        return {key: value for key, value in found.items() if "budget" in key or "capacity" in key}

    assert budgets("snapkv") == {"snapkv.max_capacity_prompt": 2048}
    assert budgets("tova") == budgets("adakv") == {"kv_budget": 2048}
    assert budgets("snapkv", kv_fraction=0.5) == budgets("tova", kv_fraction=0.5) == budgets("adakv", kv_budget=9) == {}


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda view: view.keys, r"method mine: score must return the shape \[2, 30\]"),
        (lambda view: view.keys[..., 0].log(), "method mine: score returned NaN in layer 0"),
    ],
)
def test_a_plugin_s_bad_score_is_named(score, message, tiny_model):
    @dataclass
    class Mine(Eviction):
        name = "mine"

        def score(self, view):
            return score(view)

    with pytest.raises(UserError, match=message):
        run_point(tiny_model(), [Sample("id", "", token_ids=tuple(range(30)))], [Mine()], kv_budget=8)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHIPPED)
def test_a_gpu_gives_the_cpu_s_tokens(name, tiny_model, engine_for):
    engines = engine_for(), load_engine(tiny_model(), device="cuda")
    cpu, gpu = (generate(each, [Request(DISTINCT, 8)], [started(each, name, kv_fraction=0.5)]) for each in engines)
    assert gpu.rows[0].output == cpu.rows[0].output
