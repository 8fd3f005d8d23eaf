from dataclasses import replace

import pytest
import torch

from harness.core.dataset import Sample
from harness.core.workload import Workload
from harness.engine import Load, Prompter, Request, Sampling, generate
from methods.banditspec import BanditSpec
from methods.banditspec.runtime.assembly import assemble
from methods.cachegen import CacheGen
from methods.expert_cache import ExpertCache
from methods.prompt_cache import PromptCache
from methods.snapkv import SnapKV
from tests.methods.banditspec.support import (
    ALPHABET,
    DRAFTERS,
    SMALL,
    TREES,
    outputs,
    prompt,
    ragged_requests,
    save_published_head,
    speculate,
    total,
)
from tests.support.running import SMOLLM2_135M, load_engine, run_point, stock_model, stock_tokens
from tests.support.tiny import VOCABULARY


@pytest.fixture(scope="module")
def expected(target):
    model = stock_model(target)
    return [stock_tokens(model, each.prompt, each.max_new_tokens, eos_token_id=None) for each in ragged_requests()]


@pytest.mark.parametrize("policy", ["fixed", "ucb", "exp3", "informed"])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_greedy_tokens_are_transformers_own(small_engine, drafter_knobs, expected, drafter, policy):
    arms = [f"{drafter}:3"] if policy == "fixed" else ["none", f"{drafter}:1", f"{drafter}:5"]
    runtime = assemble(BanditSpec(policy, arms, reward="accepted", **drafter_knobs), small_engine)
    requests = ragged_requests()
    for size in (1, 3, 4):
        batches = [generate(small_engine, requests[i : i + size], [runtime]) for i in range(0, 4, size)]
        assert [output for batch in batches for output in outputs(batch)] == expected
    accepted, drafted = total(batches[0], "acceptance_rate")
    assert 0 < accepted < drafted


@pytest.mark.parametrize(
    ("policy", "arm"),
    [
        *(("fixed", arm) for arm in TREES),
        *(
            ("informed", f"{merged}:4x12")
            for merged in ("suffix+corpus+recall", "lookup+recycling+model", "suffix+eagle")
        ),
    ],
)
def test_a_trees_tokens_are_transformers_own(small_engine, drafter_knobs, expected, policy, arm):
    runtime = assemble(BanditSpec(policy, [arm], reward="accepted", **drafter_knobs), small_engine)
    assert [generate(small_engine, [each], [runtime]).rows[0].output for each in ragged_requests()] == expected
    batch = generate(small_engine, ragged_requests(), [runtime])
    assert outputs(batch) == expected
    tokens, rounds = total(batch, "mean_accepted_tokens")
    assert tokens > 1.25 * rounds


@pytest.mark.parametrize(
    "knobs", [{}, dict(policy="exp3", arms=[*DRAFTERS, *TREES], reward="throughput")], ids=["informed", "exp3"]
)
def test_under_load_rounds_share_passes_with_prompts(small_engine, drafter_knobs, expected, knobs):
    runtime = assemble(BanditSpec(**knobs, **drafter_knobs), small_engine)
    batch = generate(small_engine, ragged_requests(), [runtime], prefill_chunk=8, load=Load(concurrency=2))
    assert outputs(batch) == expected
    assert total(batch, "acceptance_rate")[0] > 0


@pytest.mark.parametrize("policy", ["ucb", "exp3", "informed"])
@pytest.mark.parametrize("quota", [{}, {"all_quota": 9}, {"all_quota": 30, "gamma": -1}])
def test_all_drafters_together_under_a_timed_reward(small_engine, drafter_knobs, expected, policy, quota):
    knobs = dict(policy=policy, arms=["none", *DRAFTERS, *TREES], reward="throughput", **quota, **drafter_knobs)
    assert outputs(speculate(small_engine, ragged_requests(), **knobs)) == expected


@pytest.mark.parametrize("family", ["mistral", "gemma2", "mpt", "falcon", "granitemoe", "deepseek_v2"])
def test_other_families(tiny_model, drafter_knobs, family):
    engine = load_engine(tiny_model(family, **SMALL))
    arms = [arm for arm in (*DRAFTERS, *TREES) if "eagle" not in arm or engine.config.hidden_size == 32]
    batch = speculate(engine, ragged_requests(), policy="exp3", arms=arms, **drafter_knobs)
    assert outputs(batch) == outputs(generate(engine, ragged_requests()))
    assert total(batch, "acceptance_rate")[0] > 0


def test_the_model_drafting_for_itself_fills_every_round(small_engine, target):
    (row,) = speculate(small_engine, [Request(prompt(70), 21)], policy="fixed", draft_model=str(target)).rows
    assert (row.figures["rounds"], row.ratios["acceptance_rate"]) == (4, (16, 16))


@pytest.mark.parametrize("ending", ["eos", "stop", "length"])
def test_a_block_is_cut_where_the_row_ends(small_engine, target, expected, ending):
    """The model drafts for itself, so one block would run on to the limit."""
    requests = []
    for request, output in zip(ragged_requests(), expected, strict=True):
        requests.append(
            {
                "eos": replace(request, end_ids=frozenset(output[5:6]), min_new_tokens=3),
                "stop": replace(request, stop=("".join(ALPHABET[token] for token in output[5:8]),)),
                "length": replace(request, max_new_tokens=1 + request.seed * 2),
            }[ending]
        )
    plain = generate(small_engine, requests)
    batch = speculate(small_engine, requests, policy="fixed", gamma=40, draft_model=str(target))
    assert outputs(batch) == outputs(plain)
    assert [row.finish_reason for row in batch.rows] == [row.finish_reason for row in plain.rows]
    assert any(row.finish_reason == ending and 1 < len(row.output) < 15 for row in batch.rows)


def test_the_cache_keeps_no_rejected_token(small_engine, drafter_knobs):
    plain = generate(small_engine, ragged_requests())
    batch = speculate(small_engine, ragged_requests(), policy="ucb", arms=[*DRAFTERS, *TREES], **drafter_knobs)
    for row in batch.rows:
        ours, theirs = batch.store.export(row.index), plain.store.export(row.index)
        assert torch.equal(ours.positions, theirs.positions)
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), atol=1e-4, rtol=1e-4)
        assert row.kv_bytes == plain.rows[row.index].kv_bytes


def test_a_drafter_may_pad_its_vocabulary_differently(small_engine, tiny_model, expected):
    for size in (4, 9):
        knobs = dict(policy="fixed", draft_model=str(tiny_model("llama", **SMALL | {"vocab_size": size})))
        assert outputs(speculate(small_engine, ragged_requests(), **knobs)) == expected
        assert total(speculate(small_engine, ragged_requests(), Sampling(1.0), **knobs), "acceptance_rate")[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [SnapKV(max_capacity_prompt=48, window_size=8), ExpertCache(cache_rate=0.25), PromptCache(), CacheGen()],
    ids=lambda method: method.name,
)
def test_it_keeps_another_methods_tokens(tiny_model, tmp_path, other):
    model = tiny_model("mixtral")
    samples = [Sample(str(i), f" Which is number {i}?", "one two three four " * 8, max_new_tokens=16) for i in range(3)]
    head = save_published_head(tmp_path / "head", vocabulary=VOCABULARY)
    method = BanditSpec(
        "ucb", ["eagle", "model:3x9", "eagle:3x9", "model", "suffix"], draft_model=str(model), eagle_head=str(head)
    )
    alone, both = (run_point(model, samples, ms, tmp_path, batch_size=2) for ms in ([other], [other, method]))
    assert [record.output_ids for record in both] == [record.output_ids for record in alone]
    assert all(record.figures["plays_eagle_4"] for record in both)
    assert sum(record.ratios["acceptance_rate"][0] for record in both) > 0


@pytest.mark.real_model
def test_a_real_model_copying_its_prompt(engine_for):
    engine = engine_for(SMOLLM2_135M)
    text = "Repeat this sentence exactly: The old lighthouse keeper climbed the narrow stairs every evening."
    requests = [Prompter(engine.source, Workload()).request(Sample("copy", text, max_new_tokens=20))]
    batch = speculate(engine, requests, reward="accepted")
    assert outputs(batch) == outputs(generate(engine, requests))
    tokens, rounds = total(batch, "mean_accepted_tokens")
    assert tokens / rounds > 1.5


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, 0.9)])
def test_a_gpu_gives_the_cpus_tokens(small_engine, target, drafter_knobs, sampling):
    cpu, gpu = (
        speculate(engine, ragged_requests(), sampling, policy="ucb", arms=[*DRAFTERS, *TREES], **drafter_knobs)
        for engine in (small_engine, load_engine(target, device="cuda"))
    )
    assert outputs(gpu) == outputs(cpu)
