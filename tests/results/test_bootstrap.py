import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.results import bootstrap

TRIALS = 600


def speedup(random, count):
    lengths = random.lognormal(0, 0.5, count)
    baseline, method = lengths * random.lognormal(0, 0.1, (2, count))
    return bootstrap.ratio(baseline, method / 1.5), 1.5


def skewed_time(random, count):
    return bootstrap.mean(random.lognormal(0, 0.5, count)), np.exp(0.125)


def graded_score_change(random, count):
    return bootstrap.bounded_mean(random.normal(-2, 8, count), -100, 100), -2


def right_or_wrong_score_change(random, count):
    return bootstrap.bounded_mean(random.choice([-100.0, 0, 100], count, p=[0.15, 0.8, 0.05]), -100, 100), -10


def rare_loss(random, count):
    return bootstrap.bounded_mean(-100.0 * (random.random(count) < 0.02), -100, 100), -2


def batches_that_share_a_clock(random, count):
    batches = np.repeat(np.arange(count), 8)
    return bootstrap.mean(random.normal(10, 1, count)[batches], batches), 10


def coverage(experiment, count):
    random = np.random.default_rng(count)
    trials = [experiment(random, count) for _ in range(TRIALS)]
    return np.mean([estimate.low <= truth <= estimate.high for estimate, truth in trials])


@pytest.mark.parametrize("count", [4, 20, 200])
@pytest.mark.parametrize("experiment", [speedup, skewed_time, graded_score_change, batches_that_share_a_clock])
def test_intervals_cover_the_truth_95_times_in_100(experiment, count):
    assert 0.915 <= coverage(experiment, count) <= 0.975


def test_coverage_holds_where_samples_are_dealt_into_groups():
    assert 0.92 <= coverage(speedup, 1300) <= 0.975


@pytest.mark.parametrize("experiment", [right_or_wrong_score_change, rare_loss])
def test_scores_that_mostly_tie_are_covered_and_err_on_the_wide_side(experiment):
    assert coverage(experiment, 20) >= 0.95
    assert 0.93 <= coverage(experiment, 200) <= 0.985


def test_no_change_in_ten_samples_gives_the_exact_binomial_bound():
    # Clopper and Pearson's upper bound for 0 events in 10 is 0.3085.
    assert bootstrap.bounded_mean(np.zeros(10), -100, 100) == pytest.approx((0, -30.85, 30.85), abs=0.01)


def test_two_gains_do_not_prove_a_gain():
    assert bootstrap.bounded_mean(np.array([2.0, 9.0]), -100, 100).low < 0


def test_normal_data_gets_students_interval():
    values = np.random.default_rng(0).normal(50, 5, 11)
    half = 2.228 * values.std(ddof=1) / np.sqrt(11)
    _, low, high = bootstrap.bounded_mean(values, 0, 100)
    assert high - low == pytest.approx(2 * half, rel=0.05)


def test_one_sample_has_a_value_and_no_interval():
    assert bootstrap.mean(np.array([3.0, np.nan])) == (3.0, None, None)
    assert bootstrap.mean(np.array([np.nan])) == (None, None, None)


@given(st.lists(st.tuples(st.floats(0.01, 1e6), st.floats(0.01, 1e6)), min_size=2, max_size=12))
def test_an_interval_holds_its_estimate(pairs):
    tops, bottoms = np.array(pairs).T
    value, low, high = bootstrap.ratio(tops, bottoms)
    assert value == pytest.approx(tops.sum() / bottoms.sum())
    assert low <= value <= high
