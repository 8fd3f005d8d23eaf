from functools import cache, lru_cache
from itertools import count, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from methods.expert_cache import ExpertCache
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.policies import POLICIES
from methods.expert_cache.scheduler import Scheduler
from methods.expert_cache.stride import Stride, on_entry, on_routing
from tests.methods.expert_cache.support import made_trace, misses, on_demand, replayed

LAYERS, EXPERTS = 3, 6
SWITCHES = (
    *("per_layer_cache", "early_preempt", "reorder_experts"),
    *("chunk_prefetch", "demand_first", "promote_hit_in_prefetch"),
)
chosen_sets = st.sets(st.integers(0, EXPERTS - 1), min_size=1).map(sorted)
routings = st.lists(st.lists(chosen_sets, min_size=LAYERS, max_size=LAYERS), min_size=1, max_size=8)
any_knobs = st.builds(
    ExpertCache,
    cache_rate=st.integers(LAYERS, LAYERS * EXPERTS).map(lambda slots: slots / (LAYERS * EXPERTS)),
    cache_policy=st.sampled_from(sorted(POLICIES)),
    num_predict_expert_per_layer=st.integers(1, EXPERTS),
    max_prefetch_layer_distance=st.none() | st.integers(1, 2),
    **dict.fromkeys(SWITCHES, st.booleans()),
)


def accesses(passes):
    return [(layer, expert) for layers in passes for layer, chosen in enumerate(layers) for expert in chosen]


def single(*experts):
    return made_trace([[[expert]] for expert in experts], 8)


@settings(max_examples=400)
@given(any_knobs, routings, st.randoms(use_true_random=True))
def test_invariants_hold_whenever_copies_end(knobs, passes, random):
    """The slots' contents are followed here, piece by piece, without trusting the scheduler's own books."""
    geometry = Geometry(LAYERS, EXPERTS, 2, (1, 10, 100))
    scheduler = Scheduler(knobs, geometry, count().__next__, made_trace(passes, EXPERTS).future)
    contents = [[None] * 3 for _ in range(geometry.slots(knobs.cache_rate))]
    copying, moved, ready = None, 0, 0

    def step_link():
        nonlocal copying, moved
        if copying:
            copying.load.arrived = copying.stop
            contents[copying.load.slot][copying.first : copying.stop] = [copying.load.key] * (
                copying.stop - copying.first
            )
            copying = None
            return True
        if copying := scheduler.next_transfer():
            contents[copying.load.slot][copying.first : copying.stop] = [None] * (copying.stop - copying.first)
            moved += sum(geometry.piece_bytes[copying.first : copying.stop])
        return copying is not None

    def let_time_pass():
        for _ in range(random.choice([0, 0, 1, 2, 3, 20])):
            step_link()
        assert len({load.slot for load in scheduler.loads.values()}) == len(scheduler.loads) <= len(contents)

    for layers in passes:
        unguessed = set(range(LAYERS))
        for layer, chosen in enumerate(layers):
            for target in sorted(unguessed):
                if target >= layer and random.random() < 0.5:
                    scheduler.guess(target, [random.random() for _ in range(EXPERTS)])
                    unguessed.remove(target)
            let_time_pass()
            keys = scheduler.route(layer, chosen)
            assert sorted(keys) == [layer * EXPERTS + expert for expert in chosen]
            for key in keys:
                let_time_pass()
                load = scheduler.acquire(key)
                ready += contents[load.slot] == [key] * 3 and load.arrived == 3
                while load.arrived < 3:
                    assert step_link(), "deadlock"
                assert contents[load.slot] == [key] * 3
                let_time_pass()
                assert contents[load.slot] == [key] * 3
                load.pinned = False

    counts = scheduler.end_batch()["decode"]
    assert counts.hits <= counts.uses == len(accesses(passes)) == ready + counts.waits
    assert counts.foreseen_in_time <= counts.foreseen <= counts.predicted_uses <= counts.uses
    assert counts.wasted_bytes <= counts.moved_bytes == moved


@given(routings, st.integers(1, EXPERTS))
def test_lru_misses_equal_functools(passes, capacity):
    per_layer = [lru_cache(capacity)(lambda expert: None) for _ in range(LAYERS)]
    pooled = lru_cache(capacity * LAYERS)(lambda layer, expert: None)
    for layer, expert in accesses(passes):
        per_layer[layer](expert)
        pooled(layer, expert)
    trace, rate = made_trace(passes, EXPERTS), capacity / EXPERTS
    assert misses(on_demand(cache_rate=rate), trace) == sum(each.cache_info().misses for each in per_layer)
    assert misses(on_demand(cache_rate=rate, per_layer_cache=False), trace) == pooled.cache_info().misses


@given(routings.map(lambda passes: [[chosen[:2] for chosen in layers] for layers in passes]), st.integers(1, 4))
def test_min_equals_the_best_of_all_choices_and_no_policy_beats_it(passes, capacity):
    sequence = accesses(passes)

    @cache
    def fewest(place, held):
        if place == len(sequence):
            return 0
        wanted = sequence[place]
        if wanted in held:
            return fewest(place + 1, held)
        options = [held] if len(held) < capacity else [held - {victim} for victim in held]
        return 1 + min(fewest(place + 1, kept | {wanted}) for kept in options)

    trace, pool = made_trace(passes, EXPERTS), dict(cache_rate=capacity / (LAYERS * EXPERTS), per_layer_cache=False)
    by_policy = {policy: misses(on_demand(cache_policy=policy, **pool), trace) for policy in POLICIES}
    assert by_policy["min"] == fewest(0, frozenset()) == min(by_policy.values())


@given(routings, st.booleans())
def test_lru_misses_never_grow_with_capacity(passes, per_layer):
    trace, total = made_trace(passes, EXPERTS), LAYERS * EXPERTS
    series = [
        misses(on_demand(cache_rate=n / total, per_layer_cache=per_layer), trace) for n in range(LAYERS, total + 1)
    ]
    assert all(fewer_slots >= more_slots for fewer_slots, more_slots in pairwise(series))


@given(any_knobs, routings)
def test_at_rate_one_only_first_loads_miss(knobs, passes):
    knobs.cache_rate = 1.0
    assert misses(knobs, made_trace(passes, EXPERTS)) == len(set(accesses(passes)))


@given(any_knobs, routings)
def test_without_prefetch_hits_do_not_depend_on_the_link(knobs, passes):
    knobs.num_predict_expert_per_layer = 0
    trace, seen = made_trace(passes, EXPERTS, lead_s=1.0, run_s=1.0), set()
    for knobs.link_gbps, knobs.cache_only in [(1.0, False), (20.0, False), (1e6, False), (20.0, True)]:
        seen.add(misses(knobs, trace))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("policy", "experts", "expected"),
    [
        ("fifo", [0, 1, 2, 0, 3, 0], 5),  # 0 leaves although it was just used
        ("lru", [0, 1, 2, 0, 3, 0], 4),
        ("nn", [0, 1, 2, 0, 3, 0], 4),
        ("lfu", [0, 0, 1, 2, 3, 4, 0], 5),  # 0 stays although it is the least recent
        ("static-1", [0, 1, 2, 3, 2, 3, 0, 1], 6),  # 0 and 1 stay; 2 and 3 share a slot
        ("static-2", [0, 1, 2, 3, 2, 3, 0, 1], 5),  # 0 stays; 3 replaces 1
    ],
)
def test_policies_on_worked_examples(policy, experts, expected):
    assert misses(on_demand(cache_policy=policy, cache_rate=3 / 8), single(*experts)) == expected


def test_nn_evicts_what_the_predictor_scores_lowest():
    scores = [0.9, 0.1, 0, 0]
    trace = made_trace([[[0]], [[1]], [[2]], [[0]]], 4, guesses=[[], [], [(0, 0, scores)], []])
    knobs = dict(limit_layer_0_num_predict=0)
    assert misses(ExpertCache(cache_policy="nn", **knobs), trace) == 3
    assert misses(ExpertCache(cache_policy="lru", **knobs), trace) == 4


def test_reordering_and_preemption_stop_a_prefill_from_evicting_what_it_needs():
    trace = made_trace([[range(8)]] * 2, 8)
    assert misses(on_demand(), trace) == 16
    assert misses(on_demand(reorder_experts=True), trace) == 12
    assert misses(on_demand(reorder_experts=True, early_preempt=True), trace) == 12


# At 8 Gbit/s a piece takes one second, and an expert three.
@pytest.mark.parametrize(
    ("knobs", "stall_s"),
    [
        ({}, 3.5),  # the demand waits out the piece in flight
        ({"chunk_prefetch": False}, 5.5),  # the whole guess in flight
        ({"demand_first": False}, 8.5),  # both queued guesses
        ({"cache_only": True}, 9.0),
        ({"max_prefetch_layer_distance": 1}, 3.0),  # the guesses wait for layer 0's router
    ],
)
def test_how_long_a_demand_waits_behind_guesses(knobs, stall_s):
    trace = made_trace([[[0], []]], 4, lead_s=0.5, guesses=[[(on_entry(0), 1, [0, 0, 1, 1])]])
    record = replayed(ExpertCache(link_gbps=8, num_predict_expert_per_layer=2, **knobs), trace)
    assert record.figures["decode_stall_ms"] == pytest.approx(stall_s * 1e3)


def test_early_preemption_copies_one_expert_while_another_runs():
    trace = made_trace([[[0, 1, 2]]], 4, run_s=3.0)
    assert replayed(on_demand(link_gbps=8), trace).tpot_ms == pytest.approx(18e3)
    early = replayed(on_demand(link_gbps=8, early_preempt=True), trace)
    assert early.tpot_ms == pytest.approx(12e3)
    assert (early.ratios["decode_hit_rate"], early.ratios["decode_ready_rate"]) == ((0, 3), (2, 3))


def test_a_partial_guess_is_a_hit_that_resumes_and_a_wrong_one_is_waste():
    guess = [(on_routing(0), 1, [0, 1, 0, 0])]
    knobs = ExpertCache(link_gbps=8, cache_rate=0.25)
    right = replayed(knobs, made_trace([[[0], [1]]], 4, lead_s=0.5, guesses=[guess]))
    assert right.figures == pytest.approx(
        {"decode_moved_bytes": 6e9, "decode_wasted_bytes": 0, "decode_stall_ms": 5500}
    )
    assert (right.ratios["decode_hit_rate"], right.ratios["decode_ready_rate"]) == ((1, 2), (0, 2))
    assert (right.ratios["decode_prediction_accuracy"], right.ratios["decode_good_prediction_rate"]) == ((1, 1), (0, 1))
    wrong = replayed(knobs, made_trace([[[0], [2]]], 4, lead_s=0.5, guesses=[guess]))
    assert wrong.figures == pytest.approx(
        {"decode_moved_bytes": 7e9, "decode_wasted_bytes": 1e9, "decode_stall_ms": 6500}
    )


def test_experts_run_complete_then_in_flight_then_partial_then_absent():
    scheduler = Scheduler(ExpertCache(cache_rate=1.0), Geometry(1, 4, 1, (1, 1, 1)), count().__next__)
    for expert, pieces in [(3, 3), (1, 1), (2, 0)]:
        scheduler.guess(0, [float(other == expert) for other in range(4)])
        for _ in range(pieces):
            transfer = scheduler.next_transfer()
            transfer.load.arrived = transfer.stop
    assert scheduler.next_transfer().load.key == 2
    assert scheduler.route(0, [0, 1, 2, 3]) == [3, 2, 1, 0]


def test_slots_are_split_evenly_with_leftovers_first():
    assert Geometry(4, 8).capacities(10 / 32, per_layer=True) == [3, 3, 2, 2]
    assert Geometry(27, 64).capacities(0.375, per_layer=False) == [648]


def test_stride_plans():
    mode = "moe_layer_logits"
    assert Stride(mode).plan(5) == {0: range(3), 1: range(3, 4), 2: range(4, 5)}
    assert Stride(mode, limit_layer_0_window=1).plan(5) == {0: range(1), 1: range(1, 4), 2: range(4, 5)}
    assert Stride(mode, layer_predict_interval=2).plan(6) == {0: range(3), 2: range(3, 5), 4: range(5, 6)}
    assert Stride(layer_predict_max_window=2).plan(3) == {0: range(1, 2), 1: range(2, 3)}
    assert Stride("one_token").plan(5) == {0: range(5)}
