import pytest

from harness.core.errors import UserError
from harness.core.models import ModelFacts
from harness.core.workload import Workload
from methods.snapkv import SnapKV

THREE_LAYERS = ModelFacts("revision", {"num_hidden_layers": 3})


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"max_capacity_prompt": 2048, "kept_fraction": 0.5}, "not both"),
        ({"max_capacity_prompt": 32}, "=32 must exceed snapkv.window_size=32"),
        ({"max_capacity_prompt": [64, 64, 40], "window_size": [8, 8, 40]}, "=40 must exceed"),
        ({"max_capacity_prompt": 4, "policy": "recent"}, "must exceed snapkv.sinks=4"),
        ({"max_capacity_prompt": 0}, "a whole number above 0, not 0"),
        ({"max_capacity_prompt": 0.5}, "a whole number above 0, not 0.5"),
        ({"max_capacity_prompt": [64, 64]}, "2 values for 3 layers"),
        ({"window_size": []}, "0 values for 3 layers"),
        ({"window_size": None}, "window_size must be a whole number"),
        ({"window_size": True}, "window_size must be a whole number"),
        ({"kept_fraction": 0}, "above 0 and at most 1"),
        ({"kept_fraction": "50%"}, "above 0 and at most 1, not '50%'"),
        ({"kept_fraction": float("nan")}, "above 0 and at most 1"),
        ({"kernel_size": [3, 4, 3]}, "an odd number above 0, not 4"),
        ({"pooling": "max_pool"}, "did you mean 'maxpool'"),
        ({"selection": "query"}, "did you mean 'query_head'"),
        ({"policy": "lru"}, "choose from"),
        ({"policy": "recent", "sinks": -1}, "0 or more"),
    ],
)
def test_bad_knobs_are_refused(knobs, message):
    with pytest.raises(UserError, match=message):
        SnapKV(**knobs).validate(Workload(), THREE_LAYERS, ())


def test_without_a_model_lists_must_still_agree():
    with pytest.raises(UserError, match="2 values for 3 layers"):
        SnapKV([64, 64], window_size=[8, 8, 8]).validate(Workload(), None, ())


def test_only_knobs_in_force_identify_a_point():
    assert SnapKV().identity() == SnapKV(2048, sinks=9).identity()
    assert SnapKV(policy="random").identity() == SnapKV(policy="random", kernel_size=7).identity()
    assert SnapKV(kept_fraction=0.5, policy="recent").knobs() == {
        "kept_fraction": 0.5,
        "sees_question": True,
        "policy": "recent",
        "sinks": 4,
    }
