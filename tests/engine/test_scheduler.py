"""Requests that join and leave."""

from dataclasses import replace
from random import Random

import pytest

from harness.engine import Keeper, Load, Request, Runtime, Sampling, generate
from tests.support.running import random_prompt, stock_model, stock_tokens


def requests(seed, count=9):
    chance = Random(seed)
    return [Request(random_prompt(chance.randint(1, 150), n), chance.randint(1, 40), seed=n) for n in range(count)]


class Watch(Runtime):
    needs_whole_rows = False

    def __init__(self):
        self.passes, self.used_bytes = [], []

    def after_pass(self, current):
        self.passes.append([feed.decodes for feed in current.feeds])
        self.used_bytes.append(current.store.used_bytes)


class LastEight(Keeper):
    def keep(self, view):
        return view.positions >= view.positions.max() - 7


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2_moe"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8)])
@pytest.mark.parametrize("keepers", [[], [LastEight()]])
def test_a_request_s_tokens_do_not_depend_on_the_load(engine_for, family, sampling, keepers):
    engine, watch, given = engine_for(family), Watch(), requests(seed=len(family))
    alone = [generate(engine, [request], keepers, sampling).rows[0].output for request in given]
    batch = generate(engine, given, [watch, *keepers], sampling, prefill_chunk=48, load=Load(concurrency=3))
    assert [row.output for row in batch.rows] == alone
    assert max(map(len, watch.passes)) == 3 and any(len(set(feeds)) == 2 for feeds in watch.passes)
    assert batch.store.used_bytes == 0


def test_a_request_waits_for_its_arrival_and_each_token_has_its_time(engine_for):
    given = [replace(request, arrival_s=0.05 * n) for n, request in enumerate(requests(0, 4))]
    for row in generate(engine_for(), given, load=Load()).rows:
        assert row.request.arrival_s <= row.started_s < row.first_token_s
        assert row.token_times_s == sorted(row.token_times_s) and len(row.token_times_s) == len(row.output)
        assert (row.token_times_s[0], row.token_times_s[-1]) == (row.first_token_s, row.last_token_s)


def test_a_smaller_cache_admits_more_requests_within_the_same_budget(engine_for):
    given, most = [Request(random_prompt(300, n), 20) for n in range(8)], []
    budget = int(2.5 * generate(engine_for(), given[:1]).rows[0].kv_peak_bytes)
    for keepers in ([], [LastEight()]):
        watch = Watch()
        rows = generate(engine_for(), given, [watch, *keepers], load=Load(kv_memory_bytes=budget)).rows
        assert max(watch.used_bytes) <= budget and all(len(row.output) == 20 for row in rows)
        most.append(max(map(len, watch.passes)))
    assert most == [2, 8]


def test_a_request_that_can_never_fit_fails_alone(engine_for):
    given = [Request(random_prompt(length), 4) for length in (20, 900, 30)]
    rows = generate(engine_for(), given, load=Load(kv_memory_bytes=100_000)).rows
    assert [len(row.output) for row in rows] == [4, 0, 4]
    assert "the budget is 100,000" in rows[1].error


def test_what_leaves_a_sliding_window_is_freed_unless_a_method_needs_it(engine_for, tiny_model):
    engine, request = engine_for("mistral"), Request(random_prompt(400), 80)
    freed, whole = (generate(engine, [request], runtimes, prefill_chunk=64) for runtimes in ([], [Runtime()]))
    assert freed.rows[0].output == whole.rows[0].output
    assert freed.rows[0].output == stock_tokens(
        stock_model(tiny_model("mistral")), request.prompt, 80, eos_token_id=None
    )
    assert (freed.store.length(0), whole.store.length(0)) == (479 % 32, 479)
    assert freed.rows[0].kv_peak_bytes * 4 < whole.rows[0].kv_peak_bytes
