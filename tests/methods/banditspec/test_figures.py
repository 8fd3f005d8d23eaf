import pytest

from harness.engine import Request
from tests.methods.banditspec.support import DRAFTERS, prompt, ragged_requests, speculate


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_hindsight_equals_playing_each_arm_alone(small_engine, drafter_knobs, drafter):
    def rows(policy, *arms):
        return speculate(small_engine, ragged_requests(), policy=policy, arms=arms, **drafter_knobs).rows

    arms = [f"{drafter}:1", f"{drafter}:6"]
    for row, *alone in zip(rows("exp3", *arms), *(rows("fixed", arm) for arm in arms), strict=True):
        fixed = {arm: each.figures["rounds"] for arm, each in zip(arms, alone, strict=True)}
        tokens, rounds = len(row.output) - 1, row.figures["rounds"]
        assert row.ratios["best_arm_accepted_tokens"] == (tokens, min(fixed.values()))
        assert row.ratios["worst_arm_accepted_tokens"] == (tokens, max(fixed.values()))
        assert row.figures["regret_rounds"] == rounds - fixed[row.figures["best_arm"]]
        assert row.figures[f"plays_{drafter}_1"] + row.figures[f"plays_{drafter}_6"] == rounds
        assert row.ratios["mean_accepted_tokens"] == (tokens, rounds)
        assert row.ratios["acceptance_rate"][0] == tokens - rounds


def test_draft_and_verify_times_lie_within_decoding(small_engine, drafter_knobs):
    (row,) = speculate(small_engine, ragged_requests(1), policy="fixed", arms=["model"], **drafter_knobs).rows
    draft_ms, verify_ms = row.ratios["draft_ms"][0], row.ratios["verify_ms"][0]
    assert min(draft_ms, verify_ms) > 0
    assert draft_ms + verify_ms == pytest.approx((row.last_token_s - row.first_token_s) * 1e3, rel=0.5)


def test_a_row_without_drafts_is_not_active(small_engine):
    plain, single = speculate(small_engine, [Request(prompt(9), n) for n in (9, 1)], policy="fixed", gamma=0).rows
    assert (plain.active, plain.ratios["mean_accepted_tokens"]) == (False, (8, 8))
    assert (single.active, single.figures["rounds"], single.ratios) == (False, 0, {})
