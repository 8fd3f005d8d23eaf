"""What reaches a GPU at Llama-3-8B's and Qwen1.5-MoE's widths and 32,768 tokens. Two layers stand for all."""

from collections import Counter

import pytest
import torch

from benchmarks.shapes import LLAMA3_8B, QWEN15_MOE
from harness.backends.engine import EngineBackend
from harness.core import registry
from harness.core.dataset import Sample
from harness.core.models import ModelConfig
from harness.engine import Device, Engine, ModelSource, Request, Sampling, Transport, generate, rotation
from harness.engine.cuda import experts
from harness.engine.model.synthetic import save_weightless_model
from harness.engine.scheduler import Scheduler
from tests.support.meta import MetaGpu, Trace
from tests.support.running import make_job, random_prompt

pytestmark = pytest.mark.slow
TOKENS = 32768
FLASH = "_scaled_dot_product_flash_attention.default"


@pytest.fixture
def trace(monkeypatch):
    def weight(source, _name, shape):
        return torch.empty(tuple(shape), dtype=source.dtype, device="meta")

    def tensor(data, device=None, make=torch.tensor, **options):
        """As on a GPU, where this is a blocking upload. On the meta device it would be no operation at all."""
        return make(data, **options).to(device or "cpu")

    monkeypatch.setattr(torch, "tensor", tensor)
    monkeypatch.setattr(ModelSource, "random_weight", weight)
    monkeypatch.setattr(experts, "check", lambda *_: None)
    monkeypatch.setattr(rotation, "_find", lambda engine, _: [rotation.Rotation(torch.ones(64))] * engine.layers)
    monkeypatch.setattr(EngineBackend, "warm_up", lambda *_: None)
    monkeypatch.setitem(Device._kinds, "cuda", MetaGpu)
    with Trace() as trace:
        yield trace
    experts._numbers.cache_clear()


def settings(folder, model, **changes):
    shape = model[1] | dict(num_hidden_layers=2, max_position_embeddings=2 * TOKENS) | changes
    return ModelConfig(str(save_weightless_model(folder, model[0], shape)), random_weights=True)


def attention_kernels(trace):
    return {name for name in trace.kernels if "attention" in name or name in ("attend_pages", "join_splits")}


def squares(trace, model):
    """The shapes with two long sides, neither of them one of the model's widths."""
    sizes = model[1]
    joined_qkv = sizes["hidden_size"] * (1 + 2 * sizes["num_key_value_heads"] / sizes["num_attention_heads"])
    widths = {joined_qkv, *(factor * size for size in sizes.values() for factor in (1, 2))} - {TOKENS, 2 * TOKENS, 8192}
    return {shape for shape in trace.shapes if sum(side > 1024 and side not in widths for side in shape) > 1}


# These two compute on the host from real numbers. LLMLingua only shortens a prompt, and CacheGen's seam is tried below.
METHODS = ["none", *sorted(set(registry.methods()) - {"cachegen", "llmlingua"})]
POINTS = [(name, model) for model in (LLAMA3_8B, QWEN15_MOE) for name in METHODS]
POINTS.remove(("expert_cache", LLAMA3_8B))


@pytest.mark.parametrize(("name", "model"), POINTS, ids=[f"{name}-{model[0]}" for name, model in POINTS])
def test_every_method_reaches_the_baseline_s_kernels_and_builds_no_square(name, model, trace, tmp_path):
    knobs = {"num_predict_expert_per_layer": 0} if name == "expert_cache" else {}  # a meta router cannot predict
    methods = [] if name == "none" else [registry.methods()[name](**knobs)]
    samples = [Sample("long", "What now?", "abcdefg " * (TOKENS // 8), max_new_tokens=3)]
    options = dict(device="cuda", dtype="bfloat16", cuda_graphs=False, kl=False)
    job = make_job(settings(tmp_path / "model", model), samples, methods, tmp_path, **options)
    ((record,),) = job.records()
    assert record.status == "ok" and record.prompt_tokens >= TOKENS
    assert attention_kernels(trace) == {FLASH, "attend_pages", "join_splits"}
    assert not squares(trace, model)


def test_a_delivered_context_reaches_them_too(trace, tmp_path):
    class Shipping(Transport):
        def pack(self, block, token_ids):
            self.block = block
            return b""

        def deliver(self, payload, batch, row):
            batch.store.adopt(row.index, self.block)

    device = MetaGpu()
    device.uses_graphs = False
    engine = Engine(ModelSource(settings(tmp_path, LLAMA3_8B), "bfloat16"), device)
    generate(engine, [Request(random_prompt(TOKENS + 2000), 2, context_length=TOKENS)], [Shipping()])
    assert attention_kernels(trace) == {FLASH, "attend_pages", "join_splits"} and not squares(trace, LLAMA3_8B)


def decode_step(trace, monkeypatch, model, rows, sampling):
    """What a step does after prompts of unequal lengths."""
    device, steps, step = MetaGpu(), [], Scheduler.step
    device.uses_graphs = False

    def counted(scheduler):
        trace.clear()
        step(scheduler)
        steps.append((Counter(trace.kernels), trace.reads, trace.blocking_uploads))

    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", counted)
        lengths = [TOKENS + 5, *range(1, rows)]
        rules = dict(end_ids=frozenset({257}), min_new_tokens=3, stop=("the end",))
        requests = [Request(random_prompt(length), 3, **rules) for length in lengths]
        generate(Engine(ModelSource(model, "bfloat16"), device), requests, sampling=sampling)
    return steps[-1]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 0.9)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("model", [LLAMA3_8B, QWEN15_MOE], ids=["llama3-8b", "qwen1.5-moe"])
def test_a_decode_step_reads_once_and_does_no_more_for_more_rows(model, sampling, trace, tmp_path, monkeypatch):
    few, many = (decode_step(trace, monkeypatch, settings(tmp_path, model), rows, sampling) for rows in (2, 24))
    kernels, reads, blocking_uploads = few
    assert (reads, blocking_uploads, kernels["attend_pages"]) == (1, 0, 2)
    assert many == few


def test_a_decode_step_does_no_more_for_more_experts(trace, tmp_path, monkeypatch):
    models = (settings(tmp_path / str(count), QWEN15_MOE, num_experts=count) for count in (8, 60))
    few, many = (decode_step(trace, monkeypatch, model, 4, Sampling()) for model in models)
    assert many == few and few[0]["grouped_product"] == 4


def test_the_reference_attention_would_fail_these_checks(trace, tmp_path, monkeypatch):
    monkeypatch.setattr(MetaGpu, "attention", Device.attention)
    monkeypatch.setattr("harness.engine.attention.QUERY_BLOCK", TOKENS)
    engine = Engine(ModelSource(settings(tmp_path, LLAMA3_8B), "bfloat16"), MetaGpu())
    generate(engine, [Request(random_prompt(TOKENS), 2)])
    assert squares(trace, LLAMA3_8B) and trace.blocking_uploads and not attention_kernels(trace)
