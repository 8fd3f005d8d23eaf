import pytest

from harness.engine import Load, Request, generate
from methods.snapkv import SnapKV
from tests.methods.prompt_cache.support import Server
from tests.support.running import random_prompt

FIRST = Request(random_prompt(70), 12)


def next_turn(earlier, reply, seed=1):
    history = [*earlier.prompt, *reply, *random_prompt(3, seed)]
    return Request(history + random_prompt(9, seed + 10), 12, len(history))


@pytest.mark.parametrize(("family", "store"), [("llama", "host"), ("llama", "disk"), ("mistral", "device")])
def test_each_turn_reuses_the_prompt_and_the_reply_before_it(family, store, tiny_model, engine_for, tmp_path):
    serve, request = Server(tiny_model(family), precompute=False, store=store, artifacts=tmp_path), FIRST
    row = serve(request)
    for turn in (1, 2):
        # A reply's last token is never fed to the model, so it has no KV.
        held, request = len(request.prompt) + len(row.output) - 1, next_turn(request, row.output, turn)
        row = serve(request)
        assert row.figures["reused_tokens"] == held
        assert serve.passes.prefilled == list(range(held, len(request.prompt)))
        assert row.output == generate(engine_for(family), [request]).rows[0].output


def test_under_load_a_recorded_reply_reuses_the_prompt(tiny_model):
    serve = Server(tiny_model(), precompute=False)
    requests = [FIRST, next_turn(FIRST, random_prompt(12, 5))]
    rows = generate(serve.job.engine, requests, serve.runtimes, load=Load(concurrency=1)).rows
    assert [row.figures["reused_tokens"] for row in rows] == [0, 70]


def test_what_another_method_has_evicted_is_not_kept(tiny_model):
    serve = Server(tiny_model(), SnapKV(20, window_size=4), precompute=False)
    assert serve(next_turn(FIRST, serve(FIRST).output)).figures["reused_tokens"] == 0
