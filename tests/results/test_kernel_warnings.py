from dataclasses import replace

import pytest

from benchmarks.simulated import simulate, write_point
from harness import load
from harness.core.records import Outcome


def warnings(folder, replayed, kernels=("triton+flash", "triton+flash")):
    for method, count, kernel in zip(("none", "trim"), replayed, kernels, strict=True):
        records = [replace(record, ratios={"graph_rate": (count, 16)}) for record in simulate(4)]
        write_point(folder, records, {"method": method}, Outcome("ok", figures={"attention_kernel": kernel}))
    return str(load(folder).set_index("method").warnings["trim"])


@pytest.mark.parametrize(
    ("replayed", "warned"), [((16, 16), False), ((0, 0), False), ((16, 0), True), ((16, 15), True)]
)
def test_a_method_that_ran_without_the_baseline_s_graphs_is_warned_of(tmp_path, replayed, warned):
    assert ("100.0% of the baseline's" in warnings(tmp_path, replayed)) == warned


def test_another_attention_kernel_than_the_baseline_s_is_warned_of(tmp_path):
    assert "kernel was torch and the baseline's triton" in warnings(tmp_path, (0, 0), ("triton", "torch"))
