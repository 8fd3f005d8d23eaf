"""A results folder in format 1, which every later release must open."""

import json
from pathlib import Path

import pytest

import harness

RUNS = Path(__file__).parent / "fixtures" / "runs"


def test_the_points_open_whole():
    table = harness.load(RUNS).set_index("point")
    assert list(table["status"]) == ["ok"] * 4
    assert list(table["n"]) == [4] * 4
    assert list(table["match_rate"]) == [1] * 4
    quarter = table.loc["3c55ef32470a7f1c"]
    assert (quarter["model"], quarter["method"], quarter["cache_rate"]) == ("granite-moe-1b", "expert_cache", 0.25)
    assert quarter["peak_memory_bytes"] == 2341576704
    assert quarter["tpot_speedup"] == pytest.approx(80.112 / 169.348, rel=1e-4)
    assert quarter["decode_hit_rate"] == pytest.approx(0.83, abs=0.005)


def test_the_samples_open_whole():
    samples = harness.load(RUNS, samples=True)
    assert len(samples) == 16
    first = samples.iloc[0]
    assert first["output_text"].startswith("Most coasts experience two high tides a day")
    assert json.loads(first["output_ids"])[:3] == [20132, 2098, 633]
    assert (first["prompt_tokens"], first["kv_bytes"]) == (73, 7176192)
