"""What holds for every method, alone and in every combination."""

from itertools import combinations

import pytest
import torch

from harness.core import registry
from harness.core.dataset import Sample
from harness.runner.job import ModelCache
from tests.support.running import make_job

SHIPPED = {name: cls for name, cls in registry.methods().items() if cls.__module__.startswith("methods.")}
COMBINATIONS = [names for size in (1, 2, len(SHIPPED)) for names in combinations(SHIPPED, size)]
CONTEXT = "The keeper of the lighthouse counts ships, and the keeper writes each ship in a red book. " * 3
SAMPLES = [
    Sample("first", "Who counts ships?", CONTEXT, max_new_tokens=12),
    Sample("bare", "No context here.", max_new_tokens=5),
    Sample("second", "What colour is the keeper's book?", CONTEXT, max_new_tokens=12),
]
LOSSY = {"snapkv": {"max_capacity_prompt": 48, "window_size": 8}, "cachegen": {"codec": "uniform"}}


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


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_neutral_settings_give_the_baseline_s_tokens_and_leave_the_model_as_it_was(run, names, batch_size):
    assert tokens(run({name: SHIPPED[name].self_check for name in names}, batch_size=batch_size)) == tokens(run({}))


@pytest.mark.parametrize("lossy", [("snapkv",), ("cachegen",), ("cachegen", "snapkv")], ids="+".join)
@pytest.mark.parametrize("lossless", ["banditspec", "expert_cache"])
def test_a_lossless_method_changes_nothing_in_a_lossy_one(run, lossy, lossless):
    alone = run({name: LOSSY[name] for name in lossy})
    combined = run({name: LOSSY[name] for name in lossy} | {lossless: SHIPPED[lossless].self_check})
    assert tokens(combined) == tokens(alone)
    assert [record.kv_bytes for record in combined] == [record.kv_bytes for record in alone]
    assert alone[0].figures["kl"] > 1e-6
    assert combined[0].figures["kl"] == pytest.approx(alone[0].figures["kl"], rel=0.01)


@pytest.mark.parametrize("source", ["prompt_cache", "cachegen"])
def test_a_cache_compressed_for_one_question_never_serves_another(run, source):
    knobs = {source: SHIPPED[source].self_check, "snapkv": LOSSY["snapkv"]}
    after_another = run(knobs)[-1]
    assert after_another.active
    assert [after_another.output_ids] == tokens(run({"snapkv": LOSSY["snapkv"]}, SAMPLES[-1:]))
    assert [after_another.output_ids] != tokens(run({}, SAMPLES[-1:]))
