"""Machines unlike this one, through stand-ins: GPUs that cannot be used, macOS, Windows and a read-only cache."""

import ctypes
import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import harness
from harness.commands.main import dispatch, main
from harness.core import native
from harness.core.errors import UserError
from harness.engine import Device, Request, generate
from harness.engine.cpu import memory
from harness.launch import environment
from harness.launch.process import WorkerProcess
from harness.plan import devices, plan_points
from methods.cachegen.entropy import launch
from tests.methods.cachegen.blocks import decoded_symbols, random_symbols

ROOT = Path(__file__).resolve().parents[1]


class Driver:
    """Answers as libcuda does for one GPU."""

    def __init__(self, major=9, version=13000, status=0):
        self.cuInit = lambda _: status
        self.cuDeviceGetCount = lambda count: self._put(count, 1)
        self.cuDeviceGet = lambda device, ordinal: self._put(device, ordinal)
        self.cuDeviceGetName = lambda name, *_: setattr(name, "value", b"Stand-in")
        self.cuDeviceGetAttribute = lambda value, attribute, _: self._put(value, {75: major}[attribute])
        self.cuDriverGetVersion = lambda value: self._put(value, version)

    @staticmethod
    def _put(reference, value):
        reference._obj.value = value
        return 0


@pytest.fixture
def plan_on(monkeypatch, tiny_model, capsys):
    """`plan_on(driver, torch's CUDA, *overrides)` gives the device, the dtype and the notes."""

    def plan(driver, cuda, *overrides):
        monkeypatch.setattr(devices, "_driver", lambda: driver)
        monkeypatch.setattr(devices, "_cuda_of_torch", lambda: cuda)
        for name in ("_gpus", "gpu_obstacle"):
            monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
        arguments = [f"model.id={tiny_model()}", "method=none", *overrides]
        (point,) = plan_points(arguments)
        capsys.readouterr()
        dispatch([*arguments, "dry_run=true"])
        return point.workload.device, point.workload.dtype, "".join(capsys.readouterr())

    return plan


@pytest.mark.parametrize(("major", "dtype"), [(7, "float16"), (8, "bfloat16"), (12, "bfloat16")])
def test_the_default_dtype_is_one_that_the_gpu_has(plan_on, major, dtype):
    assert plan_on(Driver(major), "13.0")[:2] == ("cuda", dtype)


UNUSABLE = [
    (Driver(version=12040), "13.0", "the driver is too old .* CUDA 13.0: update it"),
    (Driver(), None, "no CUDA support: install a torch"),
    (Driver(status=803), "13.0", "cannot start .CUDA error 803.: see what nvidia-smi says"),
]


@pytest.mark.parametrize(("driver", "cuda", "remedy"), UNUSABLE)
def test_a_gpu_that_cannot_be_used_is_not_passed_over_in_silence(plan_on, driver, cuda, remedy):
    device, _, notes = plan_on(driver, cuda)
    assert device == "cpu" and re.search(f"running on the CPU, although this machine has a GPU: .*{remedy}", notes)
    with pytest.raises(UserError, match=remedy):
        devices.Site().device("cuda")


@pytest.mark.parametrize(
    ("driver", "device"), [(None, "auto"), (Driver(status=100), "auto"), (Driver(status=803), "cpu")]
)
def test_nothing_is_said_without_a_gpu_or_if_the_cpu_was_asked_for(plan_on, driver, device):
    assert "GPU" not in plan_on(driver, "13.0", f"device={device}")[2]


def test_a_torch_without_kernels_for_the_gpu_says_which_it_has(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="V100", major=7, minor=0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(UserError, match=r"no kernels for the V100 \(sm_70\), only for sm_75, sm_80: install one"):
        Device("cuda")


def test_bootstrap_takes_another_index_and_chooses_cupy_by_torch_s_build(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "torch.py").write_text("class version: cuda = '12.6'")
    python = f"""#!/bin/sh
    case "$*" in
      "-m pip"*) echo "$*" >>{tmp_path}/installs ;;
      "-c import torch") exit 1 ;;
      *) PYTHONPATH={tmp_path} exec {sys.executable} "$@" ;;
    esac"""
    for name in ("python", "pip"):
        (tmp_path / "bin" / name).write_text(python)
        (tmp_path / "bin" / name).chmod(0o755)
    given = {"HARNESS_VENV": str(tmp_path), "HARNESS_TORCH_INDEX": f"file://{tmp_path}/cu126"}
    subprocess.run([ROOT / "bootstrap", "true"], env=os.environ | given, check=True, capture_output=True)
    of_torch, of_harness = (tmp_path / "installs").read_text().splitlines()
    assert f"--index-url file://{tmp_path}/cu126 torch" in of_torch
    assert of_harness.endswith("[cuda12]") and "--index-url" not in of_harness


def test_a_compiler_like_apple_s_still_builds_cachegen_s_coder(tmp_path, monkeypatch, capsys):
    layout, symbols = random_symbols((2, 30, 160), 16, 64)
    streams, compiler = layout.encode(symbols), tmp_path / "clang++"
    refusal = 'for flag; do case $flag in -fopenmp|-march=native) echo "error: $flag" >&2; exit 1; esac; done'
    compiler.write_text(f'#!/bin/sh\n{refusal}\nexec c++ "$@"')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(launch, "_host_library", lambda: native.load_library("rans.cpp"))
    assert decoded_symbols(layout, *streams).equal(symbols)
    assert capsys.readouterr().err.count("native kernels will use one thread") == 1


def test_memory_on_macos_is_the_footprint(monkeypatch):
    def proc_pid_rusage(_process, _flavour, usage):
        assert ctypes.sizeof(usage._obj) == 96
        ctypes.memmove(usage, struct.pack("16x10Q", *range(10)), 96)

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert memory.private_bytes(None) == 7  # ri_phys_footprint is the eighth number after the UUID


def test_apple_s_chips_have_names_of_their_own(monkeypatch):
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "Apple M3 Pro\n")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert environment._processor.__wrapped__() == "Apple M3 Pro"


def test_a_worker_is_stopped_where_its_ended_group_cannot_be_signalled(tmp_path, monkeypatch):
    killpg = os.killpg

    def as_on_macos(group, number):
        killpg(group, number)
        raise PermissionError

    with (tmp_path / "log").open("wb") as log:
        worker = WorkerProcess(None, tmp_path, log)
    monkeypatch.setattr(os, "killpg", as_on_macos)
    worker.stop()
    assert not worker.alive


def test_windows_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["harness", "method=none"])
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert "WSL" in line
    with pytest.raises(UserError, match="WSL"):
        harness.run("method=none")


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_speed(tiny_model, engine_for, tmp_path):
    (tmp_path / "file").touch()
    code = f"""
from harness.engine import Request, generate
from tests.support.running import load_engine
engine = load_engine({str(tiny_model("mixtral"))!r})
print(engine.attention.name, generate(engine, [Request([1, 2, 3], 6)]).rows[0].output)
"""
    variables = os.environ | {"HARNESS_CACHE": str(tmp_path / "file" / "cache")}
    done = subprocess.run([sys.executable, "-c", code], env=variables, cwd=ROOT, capture_output=True, text=True)
    expected = generate(engine_for("mixtral"), [Request([1, 2, 3], 6)]).rows[0].output
    assert done.stdout == f"torch {expected}\n", done.stderr
    assert re.search("note: .* cannot write to .*: set HARNESS_CACHE", done.stderr)
