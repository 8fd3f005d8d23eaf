import pytest
from hypothesis import given
from hypothesis import strategies as st

from methods.cachegen.runtime.schedule import AS_TEXT, Chunk, Policy, Progress, paper_choice, schedule

GIGABIT = 125_000_000


def chunks(count=4, prefill_s=10.0, decode_s=0.0):
    """Level n is n gigabits."""
    return [Chunk(1000, {AS_TEXT: 0, 1: GIGABIT, 2: 2 * GIGABIT, 3: 3 * GIGABIT}, prefill_s, decode_s)] * count


def options(*arguments, **named):
    return [sending.option for sending in schedule(*arguments, **named)]


def test_the_link_sends_back_to_back():
    sendings = schedule(chunks(3, decode_s=5), [1, 2, 4], Policy("fixed", 2), start_s=1)
    assert [sending.arrival_s for sending in sendings] == [3, 4, 4.5]


@pytest.mark.parametrize(("slo_s", "expected"), [(41, AS_TEXT), (12.1, 3), (8.1, 2), (4.1, 1), (1, 1)])
def test_the_papers_rule_takes_the_best_option_that_fits(slo_s, expected):
    assert options(chunks(), [1] * 4, Policy("paper", 2, slo_s), known_gbps=1)[0] == expected


def test_the_papers_rule_learns_the_bandwidth_one_chunk_late():
    assert options(chunks(), [10, 0.5, 0.5, 10], Policy("paper", 2, 11)) == [2, 3, 1, 1]


def test_the_papers_rule_falls_back_to_text_when_the_link_collapses():
    assert options(chunks(prefill_s=1), [10, 0.01, 0.01, 0.01], Policy("paper", 2, 2)) == [2, 3, AS_TEXT, AS_TEXT]


def test_decoding_and_the_question_count_against_the_deadline():
    policy = Policy("paper", 2, 12.4)
    assert options(chunks(decode_s=0.3), [1] * 4, policy, 1)[0] == 3  # only the last chunk's decoding is not hidden
    assert options(chunks(decode_s=0.5), [1] * 4, policy, 1)[0] == 2
    assert options(chunks(), [1] * 4, policy, 1, reserve_s=0.5)[0] == 2


def test_the_released_rule_knows_each_bandwidth_and_takes_text_last():
    assert options(chunks(prefill_s=0), [4, 2.5, 1.5, 0.9], Policy("released", 2, 4, 1000)) == [3, 2, 1, AS_TEXT]
    assert options(chunks(1), [1], Policy("released", 2, 4, 9000)) == [3]


@given(st.floats(0.01, 50), st.floats(1, 20), st.floats(0.1, 30), st.floats(0, 2), st.floats(0, 5))
def test_more_bandwidth_never_selects_a_lower_level(gbps, factor, deadline_s, decode_s, busy_s):
    remaining, progress = chunks(decode_s=decode_s), Progress(0, busy_s)
    slow, fast = (paper_choice(remaining, progress, each, deadline_s, 2) for each in (gbps, gbps * factor))
    assert fast >= slow
