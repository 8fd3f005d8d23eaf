"""Methods on the CUDA back end: their own kernels, their warm-up, and what makes `doctor` fail."""

from contextlib import nullcontext

import pytest
import torch

from harness.backends.engine import EngineBackend
from harness.commands.checkup.bench import Bench
from harness.commands.checkup.results import Result
from harness.commands.checkup.shapes import TINY
from harness.commands.checkup.stages import equality
from harness.commands.checkup.worker import run_check
from harness.core.workload import Workload
from harness.engine import CudaDevice, Device, Request, generate
from harness.engine.cuda import block_kernels, experts, graphs
from harness.engine.cuda import device as device_module
from harness.engine.self_check import check_moves
from tests.methods.eviction.support import kept_positions, started
from tests.support.cuda import IS_INTERPRETED, InterpretedGpu, Watcher, cuda_engine
from tests.support.running import load_engine, random_prompt

SMALL = dict(num_hidden_layers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "knobs"),
    [("h2o", {}), ("adakv", {"scorer": "keydiff", "every": 2}), ("kivi", {"residual": 0})],
    ids=["h2o", "adakv", "kivi"],
)
def test_entries_move_in_all_layers_at_once_as_on_the_cpu(name, knobs, tiny_model):
    folder = tiny_model("llama", **SMALL)
    requests = [Request(random_prompt(length, length), 4) for length in (30, 31)]
    ours, expected = (
        generate(engine, requests, [started(engine, name, knobs, kv_budget=12)])
        for engine in (cuda_engine(folder), load_engine(folder))
    )
    assert [row.output for row in ours.rows] == [row.output for row in expected.rows]
    assert kept_positions(ours, 1) == kept_positions(expected, 1) and ours.rows[1].active
    torch.testing.assert_close(ours.store.read(1, 1).values.cpu(), expected.store.read(1, 1).values, atol=2e-3, rtol=0)


def test_the_check_of_moves_finds_a_wrong_copy(tiny_model, monkeypatch):
    engine = cuda_engine(tiny_model("llama", **SMALL))
    check_moves(engine.attention, engine.kv_shapes, engine.dtype)
    monkeypatch.setattr(engine.attention.copier, "scatter", lambda *_: None)
    with pytest.raises(RuntimeError, match="gather and scatter"):
        check_moves(engine.attention, engine.kv_shapes, engine.dtype)


class Names(Watcher):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, _types, arguments=(), named=None):
        self.names.add(operation.__name__)
        return operation(*arguments, **named or {})


@pytest.mark.parametrize(
    ("name", "knobs"),
    [("rkv", {"every": 20}), ("random", {"every": 20, "keeps_prompt": True}), ("kivi", {"residual": 8})],
    ids=["rkv", "random", "kivi"],
)
def test_warm_up_reaches_what_a_method_does_only_late_in_an_output(name, knobs, engine_for, monkeypatch):
    engine = engine_for()
    monkeypatch.setattr(engine.device, "kind", "cuda")
    backend = EngineBackend(engine, Workload(), [started(engine, name, knobs, kv_budget=24)])
    requests = [Request(random_prompt(16), 50)]
    with Names() as warm_up:
        backend.warm_up(requests)
    with Names() as timed:
        (completion,) = backend.generate(requests)
    assert completion.active and timed.names - warm_up.names == set()


def test_timings_survive_a_reference_that_runs_out_of_memory(engine_for, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("harness.backends.engine.divergence", out_of_memory)
    engine = engine_for()
    backend = EngineBackend(engine, Workload(), [started(engine, "knorm", kv_budget=8)], lambda: nullcontext(engine))
    (completion,) = backend.generate([Request(random_prompt(16), 3)])
    assert not completion.error and len(completion.output_ids) == 3 and "kl" not in completion.figures


@pytest.mark.slow
@pytest.mark.skipif(not IS_INTERPRETED, reason="it breaks the stand-in device")
@pytest.mark.parametrize(
    ("kernel", "module", "name"),
    [
        ("fused layers", block_kernels, "check"),
        ("paged attention", device_module, "check_attention"),
        ("grouped experts", experts, "check"),
        ("graphs", graphs.GraphRunner, "_capture"),
    ],
    ids=["fused layers", "attention", "experts", "graphs"],
)
def test_a_kernel_that_falls_back_fails_doctor(kernel, module, name, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("broken on purpose")

    monkeypatch.setitem(Device._kinds, "cuda", InterpretedGpu)
    monkeypatch.setattr(graphs, "SIZES", (1,))
    monkeypatch.setattr("harness.commands.checkup.stages._TEXT", [1, 2, 3])
    monkeypatch.setattr("harness.commands.checkup.stages._PREFILLED", 2)
    if module is device_module:
        monkeypatch.setattr(InterpretedGpu, "attention", CudaDevice.attention)
    monkeypatch.setattr(module, name, broken)
    result = Result("equality", "mixtral with graphs")
    run_check(equality(Bench("cuda", TINY, tmp_path))[result.check], result)
    assert result.status == "failed" and f"{kernel} fell back: broken on purpose" in result.messages
    assert all("RuntimeError" in fallback["traceback"] for fallback in result.fallbacks)
