"""What holds for every method, alone and in every combination."""

from contextlib import suppress

import pytest
import torch

from harness.core import registry
from harness.core.compatibility import require_compatible
from harness.core.dataset import Sample
from harness.core.errors import UserError
from harness.core.method import Seam
from harness.core.models import ModelConfig, ModelParts
from harness.runner.model_cache import ModelCache
from tests.support.running import make_job, needs_kernels

SHIPPED = {name: cls for name, cls in registry.methods().items() if cls.__module__.startswith("methods.")}
OWNERS = {seam: [name for name, cls in SHIPPED.items() if seam in cls.seams] for seam in Seam}
# Each method alone, and once among an owner of every other seam that it can join. Owners take turns, so that many pairs
# meet.
DENSE = [owners for seam, owners in OWNERS.items() if seam is not Seam.SELECT]
CROWDS = [tuple(owners[turn % len(owners)] for owners in DENSE) for turn in range(max(map(len, DENSE)))]
CROWDS += [("expert_cache", "prompt_cache", "cachegen", "kv_format", name) for name in OWNERS[Seam.SELECT]]
COMBINATIONS = [(name,) for name in SHIPPED] + CROWDS
CONTEXT = "The keeper of the lighthouse counts ships, and the keeper writes each ship in a red book. " * 3
SAMPLES = [
    Sample("first", "Who counts ships?", CONTEXT, max_new_tokens=12),
    Sample("bare", "No context here.", max_new_tokens=5),
    Sample("second", "What colour is the keeper's book?", CONTEXT, max_new_tokens=12),
]
EVICTING = OWNERS[Seam.KEEP]
# With kv_budget=48, each of these changes what the model computes.
LOSSY = {name: {} for name in EVICTING} | {
    "snapkv": {"window_size": 8},
    "pyramidkv": {"window_size": 8, "beta": 2},
    "adakv": {"scorer_knobs": {"window_size": 8}, "every": 4},
    "cachegen": {"codec": "uniform"},
    "cacheblend": {"separator": ". ", "precompute": True},
    "kivi": {"residual": 8},
    "kv_format": {},
}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    caches, artifacts = {}, tmp_path_factory.mktemp("artifacts")

    def run(knobs, samples=SAMPLES, **workload):
        methods = [SHIPPED[name](**values) for name, values in knobs.items()]
        models = caches.setdefault("expert_cache" in knobs, ModelCache())
        job = make_job(tiny_model("qwen2_moe"), samples, methods, artifacts, models, **workload)
        for method in methods:
            method.validate(job.point.workload, None, tuple(other for other in methods if other is not method))
        before = state_of(job.engine.model)
        records = [record for batch in job.records() for record in batch]
        assert state_of(job.engine.model) == before
        return records

    return run


def state_of(model):
    hooks = {
        name: (id(module), len(module._forward_hooks), len(module._forward_pre_hooks), vars(module).get("forward"))
        for name, module in model.named_modules()
    }
    sums = {name: float(torch.sum(value)) for name, value in model.state_dict().items() if not value.is_meta}
    return hooks, sums


def tokens(records):
    return [record.output_ids for record in records]


@pytest.fixture(scope="module")
def baseline_tokens(run):
    return tokens(run({}))


@needs_kernels
@pytest.mark.parametrize("family", ["llama", "qwen3", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_every_method_takes_the_baseline_s_forward_path(family, tiny_model, tmp_path):
    models = ModelCache()

    def forward_path(*methods):
        job = make_job(tiny_model(family), SAMPLES[:1], methods, tmp_path, models, kv_budget=64)
        list(job.records())
        return job.figures["forward_path"]

    cases = {name: cls(**LOSSY.get(name, cls.self_check)) for name, cls in SHIPPED.items()}
    cases["int8"] = SHIPPED["quantised"](weights="int8")
    if family == "qwen3_moe":
        cases["accelerate"] = SHIPPED["expert_cache"](mode="accelerate")
    else:
        del cases["expert_cache"]
    assert forward_path() == "native"
    assert {name: forward_path(method) for name, method in cases.items()} == dict.fromkeys(cases, "native")


@pytest.mark.parametrize("family", ["qwen3_next", "falcon_h1", "deepseek_v2"])
@pytest.mark.slow
def test_on_hybrids_and_latent_attention_a_method_works_or_is_refused_while_planning(family, tiny_model, tmp_path):
    folder = tiny_model(family)
    facts = ModelParts(ModelConfig(str(folder))).facts
    models = ModelCache()
    outputs = {}
    for name, cls in {"none": None, **SHIPPED}.items():
        chains = {"arms": ["suffix", "lookup", "none"]} if name == "banditspec" else {}
        methods = [cls(**cls.self_check | chains)] if cls else []
        job = make_job(folder, SAMPLES, methods, tmp_path, models, batch_size=2)
        with suppress(UserError):
            require_compatible(methods, job.point.workload, facts)
            for method in methods:
                method.validate(job.point.workload, facts, ())
            outputs[name] = None
        if name in outputs:
            outputs[name] = tokens(record for batch in job.records() for record in batch)
    assert outputs == dict.fromkeys(outputs, outputs["none"])
    assert outputs.keys() >= {"snapkv", "prompt_cache", "banditspec", "quest"}
    assert family == "falcon_h1" or "expert_cache" in outputs
    assert family == "deepseek_v2" or outputs.keys() >= {"kivi", "kv_format", "cachegen", "kvzip"}


def test_the_crowds_hold_every_method():
    assert {name for crowd in CROWDS for name in crowd} == {name for name, cls in SHIPPED.items() if cls.seams}


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_neutral_settings_give_the_baseline_s_tokens_and_leave_the_model_as_it_was(run, baseline_tokens, names):
    knobs = {name: SHIPPED[name].self_check for name in names}
    if "kivi" in names:
        knobs |= {name: {**knobs[name], "every": None} for name in names if name in EVICTING}
    for batch_size in (1, 3):
        assert tokens(run(knobs, batch_size=batch_size)) == baseline_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "lossy",
    [
        *((name,) for name in LOSSY),
        ("cachegen", "snapkv"),
        ("kivi", "pyramidkv"),
        ("kivi", "kvzip"),
        ("cacheblend", "cachegen", "kivi", "tova"),
    ],
    ids="+".join,
)
def test_lossless_methods_change_nothing_in_lossy_ones(run, lossy):
    knobs = {name: LOSSY[name] for name in lossy}
    alone = run(knobs, kv_budget=48)
    lossless = {name: SHIPPED[name].self_check for name in ("banditspec", "expert_cache")}
    combined = run(knobs | lossless, kv_budget=48, batch_size=3)
    assert tokens(combined) == tokens(alone)
    assert [record.kv_bytes for record in combined] == [record.kv_bytes for record in alone]
    assert alone[0].active and alone[0].figures["kl"] > 1e-6
    assert combined[0].figures["kl"] == pytest.approx(alone[0].figures["kl"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVICTING)
def test_a_cache_compressed_for_one_question_never_serves_another(run, baseline_tokens, name):
    expected = tokens(run({name: LOSSY[name]}, SAMPLES[-1:], kv_budget=48))
    assert expected != baseline_tokens[-1:]
    for source in ("prompt_cache", "cachegen", "cacheblend"):
        knobs = {source: SHIPPED[source].self_check, name: LOSSY[name]}
        assert tokens(run(knobs, kv_budget=48))[-1:] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_under_load_a_method_gives_the_tokens_of_fixed_batches_or_is_refused(run, name):
    knobs, load = {name: LOSSY.get(name, SHIPPED[name].self_check)}, dict(arrivals="closed_loop", concurrency=2)
    budget = {"kv_budget": 48} if name in EVICTING else {}
    if name == "cachegen":
        with pytest.raises(UserError, match="load"):
            run(knobs, **load)
    else:
        assert tokens(run(knobs, kl=False, **budget, **load)) == tokens(run(knobs, kl=False, **budget))
