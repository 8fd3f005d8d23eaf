import subprocess

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.native import compiler
from harness.core.paths import shipped
from harness.engine import Feed
from harness.engine.cpu.linear import PackedLinear, plain_linear
from harness.engine.cpu.linear_kernel import PanelWeights, swiglu, unpacked_product
from tests.support.running import load_engine, needs_x86, random_prompt, stock_model

SIZES = st.one_of(st.integers(1, 200), st.sampled_from([16, 64, 576, 960]))


@settings(max_examples=80)
@given(inputs=SIZES, outputs=SIZES, rows=st.one_of(st.integers(1, 18), st.integers(250, 600)), bias=st.booleans())
def test_every_path_gives_the_product(inputs, outputs, rows, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(inputs, outputs, bias).requires_grad_(False)
    states = torch.randn(rows, inputs + 3)[:, :inputs]
    found = [PackedLinear(layer)(states[None])[0], plain_linear(states, layer.weight, layer.bias)]
    expected = layer.double()(states.double()).float()
    torch.testing.assert_close(found, [expected] * 2, atol=1e-5, rtol=1e-5)


@needs_x86
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 18, 19, 200])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_held_in_16_bits_only_where_no_bit_of_the_result_changes(stored, rows):
    torch.manual_seed(rows)
    weight, states = torch.randn(70, 150).to(stored).float(), torch.randn(rows, 150)
    narrow = PanelWeights.suiting(weight)
    assert narrow.itemsize == stored.itemsize
    assert narrow.unpacked().equal(weight)
    wide = PanelWeights.suiting(torch.cat([weight, torch.full((1, 150), 1 / 3)]))
    assert wide.itemsize == 4
    assert narrow.product(states).equal(torch.cat([wide.product(row[None])[:, :-1] for row in states]))


def test_states_of_another_width_are_refused():
    with pytest.raises(RuntimeError):
        PackedLinear(torch.nn.Linear(576, 960))(torch.zeros(1, 575))


@needs_x86
@pytest.mark.parametrize("rows", [1, 2, 5, 6, 7, 13, 25, 64])
def test_an_expert_gives_a_row_the_same_bits_in_any_company(rows):
    torch.manual_seed(rows)
    states, gate_up, down = 3 * torch.randn(rows, 96), torch.randn(64, 96), torch.randn(96, 32) / 1000
    gate, up = (states.double() @ gate_up.double().T).chunk(2, dim=-1)
    together = swiglu(states, gate_up, down)
    torch.testing.assert_close(together, ((F.silu(gate) * up) @ down.double().T).float(), atol=1e-4, rtol=1e-5)
    assert together.equal(torch.cat([swiglu(row[None], gate_up, down) for row in states]))
    assert unpacked_product(states, gate_up).equal(torch.cat([unpacked_product(row[None], gate_up) for row in states]))
    assert unpacked_product(states[:, :80], gate_up) is None
    assert swiglu(states, gate_up, down[:, :16].contiguous()) is None


@pytest.mark.parametrize(("activation", "fused"), [("silu", True), ("gelu", False)])
def test_only_a_swiglu_expert_is_run_as_one(tiny_model, activation, fused):
    folder = tiny_model("mixtral", hidden_act=activation, intermediate_size=32)
    engine, prompt = load_engine(folder), random_prompt(20)
    assert {layer.is_swiglu() for layer in engine.expert_layers} == {fused}
    logits = engine.forward(engine.new_store([0]), [Feed(0, prompt)], logits="all").logits
    with torch.no_grad():
        torch.testing.assert_close(logits, stock_model(folder)(torch.tensor([prompt])).logits[0], atol=2e-4, rtol=1e-4)


@needs_x86
@pytest.mark.parametrize("source", ["packed_linear.cpp", "unpacked_linear.cpp", "prefill_attention.cpp"])
def test_the_kernels_compile_for_the_width_that_this_processor_does_not_use(source, tmp_path):
    other = "haswell" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "skylake-avx512"
    flags = ["-std=c++17", "-O1", f"-march={other}", "-fopenmp", "-c", "-o", tmp_path / "kernel.o"]
    done = subprocess.run([*compiler(), *flags, shipped("kernels") / source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
