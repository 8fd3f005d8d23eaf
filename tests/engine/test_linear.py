import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.engine.linear import PackedLinear, plain_linear
from harness.engine.linear_kernel import LinearKernel, unpacked_product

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


def test_the_kernel_is_used_only_where_it_reads_the_weights_rightly():
    layer = torch.nn.Linear(576, 960).requires_grad_(False)
    packed = PackedLinear(layer)
    assert LinearKernel.suiting(packed.packed, layer.weight.roll(1, 0)) is None
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        assert packed.kernel.covers(torch.zeros(16, 576))
        assert not packed.kernel.covers(torch.zeros(17, 576))
        with pytest.raises(RuntimeError):
            packed(torch.zeros(1, 575))


@pytest.mark.parametrize("rows", [1, 2, 5, 6, 7, 13, 25, 64])
def test_an_expert_gives_a_row_the_same_bits_in_any_company(rows):
    torch.manual_seed(rows)
    states, weight = torch.randn(rows, 96), torch.randn(44, 96)
    together = plain_linear(states, weight, None)
    torch.testing.assert_close(together, (states.double() @ weight.double().T).float(), atol=1e-4, rtol=1e-5)
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        assert together.equal(torch.cat([unpacked_product(row[None], weight) for row in states]))
        assert unpacked_product(states[:, :80], weight) is None
