from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.engine import Device, Feed, Routing
from harness.engine.cpu.linear import PackedLinear, plain_linear
from harness.engine.cpu.linear_kernel import CodedPanels, PanelWeights, unpacked_product
from harness.engine.model.codes import Codes
from tests.support.running import load_engine, needs_kernels, random_prompt, stock_model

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


@needs_kernels
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 18, 19, 200])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_widening_16_bit_weights_changes_no_bit_of_the_result(stored, rows):
    torch.manual_seed(rows)
    weight, states = torch.randn(70, 150).to(stored), torch.randn(rows, 150)
    wide = PanelWeights(weight.float())
    assert PanelWeights(weight).product(states).equal(torch.cat([wide.product(row[None]) for row in states]))


@needs_kernels
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_held_in_16_bits_only_where_that_is_exact(stored):
    weight = torch.randn(70, 150, generator=torch.Generator().manual_seed(0)).to(stored).float()
    held = PanelWeights.suiting(weight)
    assert held.itemsize == stored.itemsize and held.unpacked().equal(weight)
    assert PanelWeights.suiting(torch.cat([weight, torch.full((1, 150), 1 / 3)])).itemsize == 4


@needs_kernels
@settings(max_examples=40)
@given(inputs=SIZES, outputs=SIZES, rows=st.one_of(st.integers(1, 70), st.integers(180, 400)))
def test_bfloat16_weights_give_a_row_the_same_float32_product_in_any_company(inputs, outputs, rows):
    """On Intel's matrix unit, where the processor has one."""
    torch.manual_seed(0)
    weight, states = torch.randn(outputs, inputs).bfloat16().float(), torch.randn(rows, inputs)
    held = PanelWeights.suiting(weight)
    product, magnitudes = held.product(states), states.abs() @ weight.abs().T
    assert ((product - states.double() @ weight.double().T).abs() <= 2**-21 * magnitudes).all()
    assert product[-1:].equal(held.product(states[-1:])) and product[:5].equal(held.product(states[:5]))


@needs_kernels
def test_bfloat16_weights_read_every_bit_of_the_states():
    states = torch.randn(40, 100) * 10.0 ** torch.arange(-20, 20)[:, None]
    assert PanelWeights.suiting(torch.eye(100)).product(states).equal(states)


@needs_kernels
@settings(max_examples=30)
@given(inputs=SIZES, outputs=SIZES, rows=st.one_of(st.integers(1, 30), st.integers(180, 220)))
def test_a_bfloat16_layer_rounds_only_its_output_in_any_company(inputs, outputs, rows):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs).bfloat16()
    states = torch.randn(rows, inputs).bfloat16()
    held = PanelWeights.suiting(weight)
    product = held.product(states)
    assert product.dtype == torch.bfloat16 and held.unpacked().equal(weight)
    torch.testing.assert_close(product.double(), states.double() @ weight.double().T, rtol=2**-8, atol=1e-4)
    assert product[-1:].equal(held.product(states[-1:]))


@needs_kernels
@pytest.mark.parametrize("format", ["int8", "nf4"])
@settings(max_examples=25)
@given(inputs=SIZES, outputs=SIZES, rows=st.one_of(st.integers(1, 30), st.integers(180, 220)))
def test_quantised_weights_give_a_row_the_same_product_in_any_company(format, inputs, outputs, rows):
    torch.manual_seed(0)
    codes = Codes.of(torch.randn(outputs, inputs), format, torch.device("cpu"))
    states = torch.randn(rows, inputs) * 10.0 ** torch.randint(-9, 9, (rows, 1))
    held = CodedPanels(codes)
    weight = codes.to(torch.float32)
    product = held.product(states)
    assert held.unpacked().equal(weight)
    scale = states.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((product - states.double() @ weight.double().T).abs() <= 2**-13 * scale).all()
    assert product[-1:].equal(held.product(states[-1:]))


@needs_kernels
@pytest.mark.parametrize("format", ["int8", "nf4"])
def test_integer_sums_neither_overflow_nor_hide_bad_states(format):
    held = CodedPanels(Codes.of(torch.tensor([[1.0], [-1.0]]).expand(2, 64), format, torch.device("cpu")))
    states = torch.tensor([[3.0], [-3.0], [0.0], [1.0], [1.0]]).repeat(1, 64)
    states[3:, 5] = torch.tensor([torch.nan, torch.inf])
    product = held.product(states)
    torch.testing.assert_close(product[:3], torch.tensor([[192.0, -192], [-192, 192], [0, 0]]), rtol=2e-4, atol=0)
    assert product[3:].isnan().all()


@needs_kernels
@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_out_every_task_once(threads, request):
    held = PanelWeights.suiting(torch.randn(700, 64))
    states = torch.randn(200, 64)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    alone = held.product(states)
    torch.set_num_threads(threads)
    assert held.product(states).equal(alone)


def test_states_of_another_width_are_refused():
    with pytest.raises(RuntimeError):
        PackedLinear(torch.nn.Linear(576, 960))(torch.zeros(1, 575))


@needs_kernels
@pytest.mark.parametrize("rows", [1, 2, 5, 6, 7, 13, 25, 64, 900])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_experts_give_a_row_the_same_bits_in_any_company_from_any_slots(engine_for, rows, stored):
    torch.manual_seed(rows)
    engine = engine_for("mixtral")
    states, choices = 3 * torch.randn(rows, 32), torch.rand(rows, 8).argsort()[:, :2]
    gate_up, down = torch.randn(8, 64, 32).to(stored), (torch.randn(8, 32, 32) / 1000).to(stored)

    def combine(rows, run):
        routing = Routing(
            engine.device, engine.expert_layers[0], states[rows], choices[rows], torch.eye(2)[[0] * len(states[rows])]
        )
        run(routing)
        return routing.combine()

    def one_by_one_in_float32(routing):
        for expert in reversed(routing.experts):
            routing.run(expert, {"gate_up_proj": gate_up[expert].float(), "down_proj": down[expert].float()})

    def from_reversed_slots(routing):
        routing.run_all(
            {"gate_up_proj": gate_up.flip(0), "down_proj": down.flip(0)}, {e: 7 - e for e in routing.experts}
        )

    together = combine(slice(None), lambda routing: routing.run_all({"gate_up_proj": gate_up, "down_proj": down}))
    gate, up = (gate_up.double()[choices[:, 0]] @ states.double()[..., None]).chunk(2, dim=1)
    expected = (down.double()[choices[:, 0]] @ (F.silu(gate) * up))[..., 0].float()
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-5)
    assert together.equal(combine(slice(None), one_by_one_in_float32))
    assert together[-1:].equal(combine(slice(-1, None), from_reversed_slots))


@needs_kernels
def test_the_unpacked_product_declines_what_it_cannot_read():
    states, weight = torch.randn(7, 96), torch.randn(64, 96)
    assert unpacked_product(states, weight).equal(torch.cat([unpacked_product(row[None], weight) for row in states]))
    assert unpacked_product(states[:, :80], weight) is None


@pytest.mark.parametrize(("activation", "fused"), [("silu", True), ("gelu", False)])
def test_only_a_swiglu_expert_is_run_as_one(tiny_model, activation, fused):
    folder = tiny_model("mixtral", hidden_act=activation, intermediate_size=32)
    engine, prompt = load_engine(folder), random_prompt(20)
    assert {layer.is_swiglu for layer in engine.expert_layers} == {fused}
    logits = engine.forward(engine.new_store([0]), [Feed(0, prompt)], logits="all").logits
    with torch.no_grad():
        torch.testing.assert_close(logits, stock_model(folder)(torch.tensor([prompt])).logits[0], atol=2e-4, rtol=1e-4)


@settings(max_examples=20)
@given(size=st.integers(1 << 18, 1 << 19), source_start=st.integers(0, 70), target_start=st.integers(0, 70))
def test_a_streaming_copy_writes_its_bytes_and_no_others(size, source_start, target_start):
    source = torch.randint(1, 256, (source_start + size,), dtype=torch.uint8)[source_start:]
    buffer = torch.zeros(target_start + size + 70, dtype=torch.uint8)
    Device("cpu").copy_lane().copy(buffer[target_start : target_start + size], source).wait()
    assert buffer.equal(F.pad(source, (target_start, 70)))
