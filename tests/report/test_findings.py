import pytest

from benchmarks.simulated import simulate, write_point
from harness.report.findings import findings
from harness.report.view import View
from harness.results.sources import read


def found(folder, max_loss):
    (workload,) = View(read([folder])).workloads()
    return findings(workload, max_loss)


@pytest.mark.parametrize(
    ("max_loss", "fastest", "smallest"),
    [
        (0, "draft", "baseline"),
        (1, "draft", "trim rate=0.5"),
        (5, "trim rate=0.25", "send"),
        (20, "trim rate=0.125", "trim rate=0.125"),
    ],
)
def test_the_fastest_and_the_smallest_within_a_loss(sweep, max_loss, fastest, smallest):
    assert [finding.answer for finding in found(sweep, max_loss)[:2]] == [fastest, smallest]


def test_a_finding_says_how_sure_it_is(tmp_path):
    write_point(tmp_path, simulate(6))
    write_point(tmp_path, simulate(6, 1, speedup=1.03), {"method": "trim"})
    fastest = found(tmp_path, 1)[0]
    assert fastest.answer == "trim"
    assert "With n = 6, a loss of more than 1 is not ruled out." in fastest.doubts
    assert any("interval includes 1" in doubt for doubt in fastest.doubts)


def test_without_a_score_only_equal_outputs_qualify(tmp_path):
    for method, effects in [("none", {}), ("same", {"speedup": 2}), ("other", {"speedup": 9, "changed": 1})]:
        records = simulate(4, **effects)
        for record in records:
            record.score = None
        write_point(tmp_path, records, {"method": method})
    assert found(tmp_path, 100)[0].answer == "same"


def test_the_stored_size_counts_where_a_method_gives_one(tmp_path):
    write_point(tmp_path, simulate(4))
    write_point(tmp_path, simulate(4, kept=0.5), {"method": "trim"})
    coded = simulate(4)
    for record in coded:
        record.figures["stored_bytes"] = record.kv_bytes / 8
    write_point(tmp_path, coded, {"method": "send"})
    smallest = found(tmp_path, 1)[1]
    assert smallest.answer == "send"
    assert "8.00× smaller" in smallest.detail
