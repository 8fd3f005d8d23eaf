import json
import random
import threading
import time
from itertools import pairwise

import pytest
import torch

from harness.core.dataset import Sample
from harness.core.models import ModelConfig
from harness.engine import Device, Feed, Request, Runtime, generate
from methods.expert_cache import ExpertCache
from methods.expert_cache.policies import POLICIES
from methods.expert_cache.runtime.cache import CacheRuntime
from methods.expert_cache.runtime.predictors import RouterPredictor
from methods.expert_cache.runtime.slots import Slots
from methods.expert_cache.stride import Stride
from tests.methods.expert_cache.support import on_demand, rate
from tests.support.running import GRANITE, make_job, random_prompt, run_point

EXPERT_BYTES = 3 * 32 * 32 * 4


def tokens(records):
    return [record.output_ids for record in records]


@pytest.mark.parametrize("seed", range(14))
def test_tokens_survive_random_settings_and_copy_delays(run, monkeypatch, seed):
    chance, fill = random.Random(seed), Slots.fill
    switches = ["per_layer_cache", "early_preempt", "reorder_experts", "chunk_prefetch", "demand_first"]
    knobs = ExpertCache(
        cache_policy=sorted(POLICIES)[seed % len(POLICIES)],
        cache_rate=chance.choice([1 / 8, 1 / 8, 3 / 8]),  # one slot a layer is below top-k
        num_predict_expert_per_layer=chance.choice([0, 2, 8]),
        cache_only=seed % 5 == 4,
        **{name: chance.random() < 0.6 for name in switches},
    )

    def slow_fill(self, transfer, overlap):
        for piece in self._targets[transfer.load.slot][transfer.first : transfer.stop]:
            piece.fill_(torch.nan)
        time.sleep(chance.choice([0, 0, 1e-3]) * chance.random())
        return fill(self, transfer, overlap)

    workload = dict(family="deepseek_v2" if seed % 2 else "mixtral", batch_size=seed % 3 + 1)
    expected = tokens(run(**workload))
    monkeypatch.setattr(Slots, "fill", slow_fill)
    assert tokens(run(knobs, **workload)) == expected


def test_hit_rate_rises_with_the_rate_and_bytes_follow_the_misses(run):
    by_rate = [run(on_demand(cache_rate=slots / 8)) for slots in (1, 2, 4, 8)]
    rates = [rate(records, "decode_hit_rate") for records in by_rate]
    assert rates == sorted(set(rates))
    assert run.job.figures["slots"] == 24
    assert run.job.figures["cache_bytes"] == 24 * EXPERT_BYTES
    for record in by_rate[1]:
        assert record.active
        assert record.ratios["decode_hit_rate"][1] == (record.new_tokens - 1) * 3 * 2
        for stage in ("prefill", "decode"):
            hits, uses = record.ratios[f"{stage}_hit_rate"]
            assert record.ratios[f"{stage}_ready_rate"] == (hits, uses)
            assert record.figures[f"{stage}_moved_bytes"] == (uses - hits) * EXPERT_BYTES


@pytest.mark.parametrize(
    ("knobs", "workload", "copier"),
    [({}, {}, "inline"), ({}, {"threads": 1}, "background"), ({"link_gbps": 99}, {}, "background")],
)
def test_the_copier_runs_beside_computation_only_where_that_can_help(run, knobs, workload, copier):
    run(ExpertCache(**knobs), limit=1, **workload)
    assert run.job.figures["copier"] == copier


def test_each_repeat_starts_from_an_empty_cache(run):
    records = run(on_demand(cache_rate=1.0), repeats=2)
    assert records[0].ratios["prefill_hit_rate"][0] == 0 < records[1].ratios["prefill_hit_rate"][0]
    assert [record.ratios for record in records[:3]] == [record.ratios for record in records[3:]]


@pytest.mark.parametrize("knobs", [on_demand, ExpertCache])
def test_the_link_never_beats_its_setting(run, knobs):
    records = run(knobs(cache_rate=0.25, link_gbps=0.1))
    assert run.job.point.methods[0].timing == "emulated"
    for record in records:
        assert record.ttft_ms >= record.figures["prefill_moved_bytes"] * 8 / 0.1e9 * 1e3 > 10


def test_aside_passes_are_right_and_leave_no_mark(offloaded, engine_for):
    engine, prompt = offloaded(), random_prompt(30, seed=5)
    expected = engine_for("mixtral").forward(engine.new_store([0]), [Feed(0, prompt)]).logits

    class Intruder(Runtime):
        def prepare(self, batch):
            assert torch.equal(engine.forward(engine.new_store([0]), [Feed(0, prompt)]).logits, expected)

    def ratios(*others):
        cache = CacheRuntime(engine, on_demand(reorder_experts=True))
        requests = [Request(random_prompt(3, seed), 5) for seed in range(3)]
        return [generate(engine, [request], [cache, *others]).rows[0].ratios for request in requests]

    assert ratios(Intruder()) == ratios()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen2_moe", "deepseek_v2"])
def test_a_router_s_scores_rank_its_own_choice_first(offloaded, family):
    engine, checked = offloaded(family), []
    routers = RouterPredictor(engine, Stride(), None)._routers

    class Checker(CacheRuntime):
        def run_experts(self, layer, routing):
            for hidden, choices in zip(routing.hidden, routing.choices, strict=True):
                best = torch.tensor(routers[layer].scores(hidden[None])).topk(2).indices
                checked.append(set(best.tolist()) == set(choices.tolist()))
            super().run_experts(layer, routing)

    generate(engine, [Request(random_prompt(10), 1)], [Checker(engine, on_demand())])
    assert checked == [True] * 10 * len(routers)


def test_a_failed_copy_is_raised_and_the_copier_ends(run, monkeypatch):
    def broken(*_, **__):
        raise OSError("the disk is gone")

    threads = torch.get_num_threads()
    monkeypatch.setattr(Slots, "fill", broken)
    with pytest.raises(OSError, match="the disk is gone"):
        run(ExpertCache(cache_only=False))
    assert "expert copier" not in [thread.name for thread in threading.enumerate()]
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("knobs", [{"module_trace_event": True}, {"trace_event": True, "mode": "replay"}])
def test_the_timeline_shows_copies_beside_computation(run, knobs):
    records = run(ExpertCache(cache_rate=0.25, link_gbps=0.1, **knobs))
    events = json.loads((run.job.artifacts / "expert_cache" / run.job.figures["timeline"]).read_text())["traceEvents"]

    def spans(*kinds):
        return sorted((event["ts"], event["ts"] + event["dur"]) for event in events if event.get("cat") in kinds)

    copies, computed = spans("guess", "demand"), spans("expert")
    assert len(computed) == sum(r.ratios[f"{stage}_hit_rate"][1] for r in records for stage in ("prefill", "decode"))
    assert len(spans("pass")) == sum(record.new_tokens for record in records)
    assert bool(spans("module")) == ("module_trace_event" in knobs)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(copies))
    assert any(began < stop and start < ended for began, ended in copies for start, stop in computed)


@pytest.mark.parametrize(
    ("family", "random_weights"), [("mixtral", False), ("granitemoe", False), ("deepseek_v2", True)]
)
def test_accelerate_keeps_the_tokens_within_the_cache_s_memory(run, tiny_model, family, random_weights):
    model = ModelConfig(str(tiny_model(family, num_hidden_layers=5)), random_weights=random_weights)
    records = run(ExpertCache(mode="accelerate", cache_rate=0.5, link_gbps=1), model=model)
    engine = run.job.engine
    offloaded_bytes = sum(weight.nbytes for weight in engine.model.parameters() if weight.is_meta)
    layers = len(engine.expert_layers)
    assert offloaded_bytes - 8 * EXPERT_BYTES >= layers * 4 * EXPERT_BYTES
    assert run.job.figures["offloaded_layers"] < layers
    assert records[0].figures["prefill_moved_bytes"] == offloaded_bytes
    assert records[0].ttft_ms >= offloaded_bytes * 8e-6
    expected = run(model=model)
    assert tokens(records) == tokens(expected)


@pytest.mark.real_model
def test_granite_keeps_its_tokens_in_under_half_the_memory():
    samples = [Sample("sky", "Why is the sky blue?", max_new_tokens=4)]
    job = make_job(GRANITE, samples, [ExpertCache(cache_rate=0.25)])
    Device().release()
    with Device().peak_memory() as before:
        pass
    with Device().peak_memory() as peak:
        [[record]] = job.records()
    del job
    [baseline] = run_point(GRANITE, samples)
    assert record.output_ids == baseline.output_ids
    assert peak.bytes - before.bytes < (baseline.peak_memory_bytes - before.bytes) / 2
    assert rate([record], "decode_prediction_accuracy") > 0.7
