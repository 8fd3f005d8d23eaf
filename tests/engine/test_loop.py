from collections import Counter
from random import Random

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from harness.engine import Request, Row, Runtime, Sampling, generate
from tests.support.running import random_prompt, stock_model, stock_tokens


def outputs(engine, requests, **options):
    return [row.output for row in generate(engine, requests, **options).rows]


def test_an_end_token_is_included_and_can_be_held_back(tiny_model, engine_for):
    engine, stock, prompt = engine_for(), stock_model(tiny_model()), random_prompt(20)
    end = outputs(engine, [Request(prompt, 12)])[0][2]
    for least in (0, 3, 6):
        (row,) = generate(engine, [Request(prompt, 12, min_new_tokens=least, end_ids=frozenset({end}))]).rows
        assert row.output == stock_tokens(stock, prompt, 12, eos_token_id=end, min_new_tokens=least)
        assert row.finish_reason == ("eos" if row.output[-1] == end else "length")
        assert (len(row.output) <= 3) == (least == 0)


@pytest.mark.parametrize(
    ("produced", "text", "reason"),
    [("one\ntwo", "one", "stop"), ("\n\n one\ntwo", "\n\n one", "stop"), ("\n" * 30, "\n" * 20, "length")],
)
def test_stop_text_never_empties_an_output(engine_for, produced, text, reason):
    tokenizer = engine_for().source.tokenizer
    row = Row(0, Request([1], 20, stop=("\n",)), 0, tokenizer)
    row.commit(tokenizer.encode(produced))
    assert (row.text, row.finish_reason) == (text, reason)


def test_the_newline_token_never_empties_an_output(engine_for):
    tokenizer = engine_for().source.tokenizer
    (newline,) = tokenizer.encode("\n")
    row = Row(0, Request([1], 20, end_ids=frozenset({newline}), newline_id=newline), 0, tokenizer)
    row.commit(tokenizer.encode(" \none\ntwo"))
    assert (row.text, row.finish_reason) == (" \none\n", "eos")


def test_a_seed_fixes_sampled_tokens_whatever_the_batch(engine_for):
    engine, sampling = engine_for(), Sampling(0.9, 0.9)
    requests = [Request(random_prompt(10), 16, seed=seed) for seed in (1, 2)]
    together = outputs(engine, requests, sampling=sampling)
    assert together == [outputs(engine, [request], sampling=sampling)[0] for request in requests]
    assert together[0] != together[1]


@pytest.mark.parametrize("top_p", [1.0, 0.8, 0.01])
def test_probabilities_equal_transformers_warpers(top_p):
    logits = torch.randn(5, 50, generator=torch.Generator().manual_seed(0)) * 2
    expected = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(0.7)(None, logits)).softmax(-1)
    torch.testing.assert_close(Sampling(0.7, top_p).probabilities(logits), expected)


def test_draws_follow_the_weights():
    random, weights = Random(0), torch.tensor([0.0, 1.0, 0.0, 3.0, 0.0])
    counts = Counter(Sampling.draw(weights, random) for _ in range(4000))
    assert set(counts) == {1, 3}
    assert counts[3] / 4000 == pytest.approx(0.75, abs=0.03)


def test_kv_bytes_are_those_of_the_stock_cache_after_prefill(tiny_model, engine_for):
    prompt = random_prompt(33)
    cache = stock_model(tiny_model())(torch.tensor([prompt]), use_cache=True)[1]
    rows = generate(engine_for(), [Request(prompt, 9), Request(random_prompt(80), 3)]).rows
    assert rows[0].kv_bytes == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def test_preparation_stays_off_the_clock_and_modelled_time_goes_on_it(engine_for, monkeypatch):
    engine, clock = engine_for(), [0.0]
    monkeypatch.setattr(engine.device, "now", lambda: clock[0])

    class Slow(Runtime):
        def prepare(self, batch):
            clock[0] += 100
            batch.modelled_s = 0.5

        def before_pass(self, current):
            clock[0] += 7 if current.stage == "prefill" else 1

    batch = generate(engine, [Request([1, 2], 4), Request([3], 2)], [Slow()])
    assert batch.prepare_s == 100
    assert [(row.first_token_s, row.last_token_s) for row in batch.rows] == [(7.5, 10.5), (7.5, 8.5)]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, 0.9)])
def test_logits_that_are_not_finite_fail_their_own_row_alone(engine_for, sampling):
    class Overflow(Runtime):
        def after_pass(self, current):
            if current.stage == "decode" and current.feeds[0].row == 0:
                current.logits[0, 5] = torch.nan

    requests = [Request([1], 4), Request([2], 4)]
    failed, other = generate(engine_for(), requests, [Overflow()], sampling).rows
    assert (len(failed.output), failed.error) == (1, "the model's logits are not finite in torch.float32")
    assert (other.output, other.error) == (outputs(engine_for(), requests, sampling=sampling)[1], None)


@pytest.mark.parametrize("sampling", [Sampling(1e-40), Sampling(1e-19), Sampling(1.0, 1e-60)])
def test_a_vanishing_temperature_or_top_p_is_greedy(engine_for, sampling):
    requests = [Request(random_prompt(10), 8)]
    assert outputs(engine_for(), requests, sampling=sampling) == outputs(engine_for(), requests)


def test_stop_text_is_found_without_decoding_the_whole_output_again(engine_for):
    tokenizer, decoded = engine_for().source.tokenizer, []

    class Counting:
        def decode(self, tokens, **options):
            decoded.append(len(tokens))
            return tokenizer.decode(tokens, **options)

    row = Row(0, Request([1], 900, stop=("é.",)), 0, Counting())
    row.commit(tokenizer.encode("a" * 500 + "é.b"))
    assert (row.finish_reason, len(row.output)) == ("stop", 503)
    assert sum(decoded) < 7 * 503
