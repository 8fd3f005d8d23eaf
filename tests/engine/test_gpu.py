"""The CUDA path against the CPU path. `pytest -m gpu` needs no network."""

import pytest
import torch

from benchmarks.shapes import LLAMA3_8B, QWEN15_MOE
from harness.core import registry
from harness.core.dataset import Sample
from harness.core.models import ModelConfig
from harness.engine import Device, Feed, Request, Sampling, generate
from harness.engine.model.synthetic import save_weightless_model
from harness.plan.devices import default_dtype
from tests.support.running import load_engine, random_prompt, run_point
from tests.support.tiny import FAMILIES

pytestmark = pytest.mark.gpu
RAGGED = [Request(random_prompt(length, seed=length), 12, seed=length) for length in (1, 9, 40, 600)]


def outputs(engine, **options):
    return [row.output for row in generate(engine, RAGGED, **options).rows]


def shallow(folder, model):
    """Real widths, and few enough layers for the CPU to keep up."""
    model_type, shape = model
    return save_weightless_model(folder, model_type, shape | {"num_hidden_layers": 2})


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_equal_the_cpu_s(family, tiny_model, engine_for):
    gpu = load_engine(tiny_model(family), device="cuda")
    for options in ({}, {"prefill_chunk": 290}, {"sampling": Sampling(0.5)}):
        assert outputs(gpu, **options) == outputs(engine_for(family), **options)


@pytest.mark.parametrize("model", [LLAMA3_8B, QWEN15_MOE], ids=["llama3-8b", "qwen1.5-moe"])
def test_logits_equal_the_cpu_s_at_real_widths(model, tmp_path):
    def logits(device):
        engine = load_engine(shallow(tmp_path, model), device=device, random_weights=True)
        store = engine.new_store([0, 0])
        engine.forward(store, [Feed(0, random_prompt(300)), Feed(1, random_prompt(70))])
        return engine.forward(store, [Feed(0, [1]), Feed(1, [2, 3, 4])], logits="all").logits.cpu()

    torch.testing.assert_close(logits("cuda"), logits("cpu"), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", registry.methods())
def test_neutral_settings_give_the_baseline_s_tokens(name, tiny_model, tmp_path):
    method = registry.methods()[name]
    samples = [Sample(str(index), f"Question {index}?", "A context. " * 20, max_new_tokens=12) for index in range(3)]
    expected = run_point(tiny_model("qwen2_moe"), samples)
    found = run_point(tiny_model("qwen2_moe"), samples, [method(**method.self_check)], tmp_path, device="cuda")
    assert [record.output_ids for record in found] == [record.output_ids for record in expected]


def test_a_long_prefill_builds_no_square_matrix_and_its_peak_does_not_linger(tmp_path):
    model = ModelConfig(str(shallow(tmp_path, LLAMA3_8B)), random_weights=True)
    samples = [Sample(str(n), "", token_ids=tuple(random_prompt(n)), max_new_tokens=2) for n in (16, 8000, 17)]
    short, long, short_again = run_point(model, samples, device="cuda", dtype="bfloat16")
    square_bytes = 32 * 8000 * 8000 * 2
    assert long.kv_bytes < long.peak_memory_bytes - short.peak_memory_bytes < square_bytes / 2
    assert short_again.peak_memory_bytes == pytest.approx(short.peak_memory_bytes, rel=0.02)


@pytest.mark.parametrize("model", [LLAMA3_8B, QWEN15_MOE], ids=["llama3-8b", "qwen1.5-moe"])
def test_no_fast_path_falls_back_at_real_widths(model, tmp_path, capsys):
    engine = load_engine(shallow(tmp_path, model), device="cuda", dtype=default_dtype("cuda"), random_weights=True)
    replayed, passes = generate(engine, RAGGED).rows[0].ratios["graph_rate"]
    assert replayed == passes and engine.attention.name.startswith("triton")
    assert "note:" not in capsys.readouterr().err


def test_tokens_are_the_same_with_graphs_without_them_and_compiled(tiny_model):
    engine = load_engine(tiny_model("qwen2_moe"), device="cuda")
    expected = outputs(engine)
    engine.device.uses_graphs = False
    assert outputs(engine) == expected
    engine.device.uses_graphs = True
    engine.compile(len(RAGGED))
    assert outputs(engine) == expected
    assert engine.device.graph_counts.replayed == engine.device.graph_counts.small_passes


def test_the_clock_waits_for_computation_and_not_for_copies():
    device = Device("cuda")
    source = device.host_tensor([1 << 30], torch.uint8)
    target, matrix = torch.empty_like(source, device="cuda"), torch.ones(8192, 8192, device="cuda")
    matrix @ matrix
    computed = device.fence()
    device.now()
    assert computed.done()
    copied = device.copy_lane().copy(target, source)
    device.now()
    assert not copied.done()
    copied.wait()


def test_attention_builds_no_plan_for_each_length(tmp_path):
    engine = load_engine(shallow(tmp_path, LLAMA3_8B), device="cuda", dtype="bfloat16", random_weights=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outputs(engine)
    backends = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert backends and not any("cudnn" in name for name in backends)
