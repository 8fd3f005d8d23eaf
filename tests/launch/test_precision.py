"""`precision=` from end to end, with a method that makes up noisy times."""

import pytest

import harness


@pytest.mark.slow
def test_a_sweep_grows_until_it_is_precise_and_shows_only_its_last_round(bench):
    sweep = ("scripted.noise=0.02,0.15", "precision=0.05")
    first = bench.run(*sweep, "precision_cap=2000")
    table = harness.load(bench.output)
    assert len(table) == 2 and (table.n == 32).all() and table.repeats.min() > 1
    assert (table.speedup_high / table.speedup <= 1.05).all() and (table.speedup_low / table.speedup >= 0.95).all()
    assert "precision=0.05 needs limit=" in first.stderr and "warning" not in first.stderr
    assert all(f"repeats={repeats}" in command for repeats, command in zip(table.repeats, table.command, strict=True))

    runs = len(bench.noted())
    assert bench.run(*sweep, "precision_cap=2000").stdout == first.stdout
    assert len(bench.noted()) == runs and harness.load(bench.output).equals(table)


@pytest.mark.slow
def test_the_cap_ends_the_growth_with_a_warning_and_earlier_results_stay(bench):
    bench.run("scripted.noise=0.5")
    capped = bench.run("scripted.noise=0.5", "precision=0.01", "precision_cap=20")
    assert "misses precision=0.01" in capped.stderr and "from 20 samples, within precision_cap=20" in capped.stderr
    assert sorted(harness.load(bench.output).n) == [6, 20]
