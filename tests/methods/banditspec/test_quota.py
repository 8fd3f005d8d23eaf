import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.engine import Runtime, generate
from methods.banditspec import BanditSpec
from methods.banditspec.policies.quota import Quota
from methods.banditspec.runtime.assembly import assemble
from tests.methods.banditspec.support import ragged_requests


@given(st.integers(1, 60), st.lists(st.integers(0, 8), min_size=1, max_size=12))
def test_the_budget_is_filled_evenly_and_never_passed(tokens, wanted):
    got = list(Quota(tokens, 6, as_released=False).share(dict(enumerate(wanted))).values())
    assert sum(got) == min(sum(wanted), max(tokens - len(wanted), 0))
    assert all(min(want, max(got) - 1) <= length <= want for length, want in zip(got, wanted, strict=True))


@pytest.mark.parametrize(
    ("rows", "lengths"), [(1, [4]), (16, [4] * 4 + [3] * 12), (26, [4] + [3] * 25), (32, [2] * 32), (200, [0] * 200)]
)
def test_the_released_formulas(rows, lengths):
    assert list(Quota(156, 6, as_released=True).share(dict.fromkeys(range(rows), 4)).values()) == lengths


def test_the_spare_token_goes_to_every_row_once_then_mostly_to_the_best():
    quota, favoured = Quota(7, 6, as_released=False), []
    for _ in range(100):
        lengths = quota.share(dict.fromkeys(range(3), 4))
        favoured.append(max(lengths, key=lengths.get))
        quota.learn({0: 1, 1: 1, 2: 3})
    assert favoured[:3] == [0, 1, 2]
    assert 80 < favoured.count(2) < 98


class PassSizes(Runtime):
    def __init__(self):
        self.seen = []

    def before_pass(self, current):
        if current.stage == "decode":
            self.seen.append([len(feed.tokens) for feed in current.feeds])


@pytest.mark.parametrize("policy", ["fixed", "informed"])
def test_the_mask_changes_what_the_model_verifies(small_engine, drafter_knobs, policy):
    def sizes(**knobs):
        spy, method = PassSizes(), BanditSpec(policy, ["model:4"], **knobs, **drafter_knobs)
        generate(small_engine, ragged_requests(), [assemble(method, small_engine), spy])
        return spy.seen

    assert sizes()[0] == [5, 5, 5, 5]
    masked = sizes(all_quota=10)
    assert masked[:2] == [[3, 3, 2, 2], [2, 2, 3, 3]]
    assert max(map(sum, masked)) == 10


@pytest.mark.parametrize(("policy", "arm"), [("fixed", "eagle:3x9"), ("informed", "suffix+recall+model:3x9")])
def test_trees_keep_within_the_quota(small_engine, drafter_knobs, policy, arm):
    def largest_pass(**knobs):
        spy, method = PassSizes(), BanditSpec(policy, [arm], reward="accepted", **knobs, **drafter_knobs)
        generate(small_engine, ragged_requests(), [assemble(method, small_engine), spy])
        return max(map(sum, spy.seen))

    assert (largest_pass(), largest_pass(all_quota=15)) == (40, 15)
