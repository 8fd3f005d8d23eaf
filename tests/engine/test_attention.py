"""The reference against the definition, and the native kernels against the reference."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.core.native import compiler
from harness.engine import Feed, KVStore, Request, generate
from harness.engine.attention import Attention, AttentionRule
from harness.engine.cpu import bindings, device
from harness.engine.cpu.attention import NativeAttention, PassAttention
from harness.engine.kv.block import KVShape
from tests.support.attention_cases import Case, random_case
from tests.support.running import load_engine, random_prompt, stock_model, stock_tokens

KINDS = [((64, 64), torch.float32), ((12, 8), torch.float32), ((32, 16), torch.bfloat16), ((16, 16), torch.float16)]


def by_definition(case, feed, token, packed, head):
    """One query's output, entry by entry, from a store that already holds the pass."""
    rule, held = case.rule, case.store.read(feed.row, 0)
    stored = head * len(held.keys) // case.queries.shape[1]
    keys, values, positions = (part[stored, held.held[stored]] for part in (held.keys, held.values, held.positions))
    own = len(keys) - len(feed.tokens) + token
    seen = set(range(own + 1))
    if feed.parents is not None:
        first = len(keys) - len(feed.parents)
        seen, node = set(range(first)), own - first
        while node >= 0:
            seen.add(first + node)
            node = feed.parents[node]
    distance = (positions[own] - positions).tolist()
    seen = [at for at in seen if distance[at] < (rule.window or 1e9) and (distance[at] >= 0 or not feed.by_position)]
    logits = keys[seen].double() @ case.queries[0, head, packed].double() * rule.scale
    if rule.softcap:
        logits = (logits / rule.softcap).tanh() * rule.softcap
    if rule.slopes is not None:
        logits -= rule.slopes[head] * torch.tensor([abs(distance[at]) for at in seen])
    total = logits.exp().sum() + (0 if rule.sinks is None else rule.sinks[head].double().exp())
    return (logits.exp() / total @ values[seen].double()).float()


@pytest.mark.parametrize("seed", range(40))
def test_the_reference_computes_attention_as_defined(seed):
    case = random_case(seed, (12, 8), longest=1100)
    mixed, start = case.attend(Attention()), 0
    for feed in case.feeds:
        for token in {0, len(feed.tokens) // 2, len(feed.tokens) - 1}:
            for head in {0, case.queries.shape[1] - 1}:
                expected = by_definition(case, feed, token, start + token, head)
                torch.testing.assert_close(mixed[0, start + token, head], expected, atol=2e-5, rtol=1e-4)
        start += len(feed.tokens)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [KINDS[0], *(pytest.param(*kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
)
def test_the_native_kernels_agree_with_the_reference(sizes, dtype):
    for seed in range(60):
        plain, native = (random_case(seed, sizes, dtype) for _ in range(2))
        expected, mixed = plain.attend(Attention()), native.attend(NativeAttention(native.store.tables.shapes, dtype))
        # In 16 bits the reference rounds expanded pages to that type, and the kernels do not.
        rounds_twice = dtype != torch.float32 and plain.store.tables.page_format
        tolerance = 1e-4 if dtype == torch.float32 else torch.finfo(dtype).eps * (40 if rounds_twice else 1)
        torch.testing.assert_close(mixed, expected, atol=tolerance, rtol=tolerance, msg=f"seed {seed}: {{}}".format)
        for feed in plain.feeds:
            torch.testing.assert_close(
                *(vars(case.store.read(feed.row, 0)) for case in (native, plain)), atol=0, rtol=0
            )


def test_a_token_s_result_does_not_depend_on_how_a_prompt_was_cut():
    queries, keys, values = torch.randn(3, 1, 2, 400, 64, generator=torch.Generator().manual_seed(0))
    shapes = [KVShape(2, 64, 64, torch.device("cpu"))]
    attention = NativeAttention(shapes, torch.float32)

    def in_pieces(size):
        store, pieces = (
            KVStore(shapes, [0], torch.float32),
            zip(*(part.split(size, 2) for part in (queries, keys, values)), strict=True),
        )
        cases = (Case(store, [Feed(0, [0] * parts[0].shape[2])], AttentionRule(0.2), *parts) for parts in pieces)
        return torch.cat([case.attend(attention) for case in cases], dim=1)

    assert in_pieces(400).equal(in_pieces(90))
    assert in_pieces(1).equal(in_pieces(7))


@pytest.mark.parametrize(
    ("table", "value"),
    [("pages", 10**6), ("pages", -1), ("lengths", 10**6), ("lengths", 0), ("num_quantised", 1), ("heads", 7)],
)
def test_the_kernels_refuse_tables_that_point_outside_their_memory(table, value):
    shapes = [KVShape(2, 64, 64, torch.device("cpu"))]
    store = KVStore(shapes, [0], torch.float32)
    layout = store.describe([Feed(0, [0] * 5)])
    store.allocate_slots(layout)
    getattr(store.tables, table).flat[0] = value
    with pytest.raises(RuntimeError, match="do not match"):
        NativeAttention(shapes, torch.float32).bind(store.tables, layout)(
            0, AttentionRule(1.0), *torch.zeros(3, 1, 2, 5, 64)
        )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitiser")
def test_the_native_kernels_pass_under_address_sanitizer():
    def library(name):
        return subprocess.run([*compiler(), f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()

    environment = os.environ | {
        "CXX": " ".join([*compiler(), "-fsanitize=address"]),
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    program = """
from tests.engine import test_attention as tests
for kind in tests.KINDS[:3]:
    tests.test_the_native_kernels_agree_with_the_reference(*kind)
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "/kernels/" in line}
print(sum(b"__asan_report" in open(path, "rb").read() for path in libraries))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "3\n"), done.stderr[-3000:]


def test_without_a_compiler_the_reference_gives_generate_s_tokens(tiny_model, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(bindings, "kernel", bindings.kernel.__wrapped__)  # its cache would outlive the test
    engine, stock = load_engine(tiny_model()), stock_model(tiny_model())
    assert engine.attention.name == "torch" and "no C++ compiler" in capsys.readouterr().err
    requests = [Request(random_prompt(n, seed=n), 20, end_ids=engine.source.end_ids) for n in (3, 250, 30)]
    assert [row.output for row in generate(engine, requests).rows] == [
        stock_tokens(stock, r.prompt, 20) for r in requests
    ]


def test_a_kernel_that_is_wrong_only_in_prefill_is_caught_at_load(tiny_model, monkeypatch):
    right = PassAttention.__call__

    def wrong_in_prefill(*arguments):
        output = right(*arguments)
        return output.flip(1) if output.shape[1] > 32 else output

    monkeypatch.setattr(PassAttention, "__call__", wrong_in_prefill)
    monkeypatch.setattr(device, "_checked_builds", set())
    engine = load_engine(tiny_model())
    assert engine.attention.name == "torch"
    assert [fallback.kernel for fallback in engine.device.fallbacks] == ["paged attention"]
