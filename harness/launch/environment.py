"""Provenance: the hardware, versions and source that a point ran on."""

import os
import platform
import socket
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from harness.core.point import Point
from harness.core.records import ANSWER_TOKENS, EXPECTED_RECORDS, Environment
from harness.plan.devices import driver_version, gpu_names

_PACKAGES = ("harness", "torch", "transformers", "tokenizers", "accelerate", "numpy", "cupy-cuda12x", "cupy-cuda13x")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")


def describe_environment(point: Point, records: int | None, answer_tokens: int | None) -> Environment:
    on_gpu = point.workload.device == "cuda"
    details = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "memory_bytes": psutil.virtual_memory().total,
        "cuda_driver": driver_version() if on_gpu else None,
        "versions": _versions(),
        "git": _git_state(),
        "model_revision": point.model.revision,
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        EXPECTED_RECORDS: records,
        ANSWER_TOKENS: answer_tokens,
    }
    gpus = [f"{count} x {name}" for name, count in Counter(gpu_names() if on_gpu else ()).items()]
    if not point.backend.is_local:
        return Environment(f"a server's, seen from {_processor()}", details)
    return Environment(", ".join([*gpus, _processor(), *_threads(point)]), details)


def can_continue(stored: Environment | None, now: Environment) -> bool:
    """Whether records made then and now belong in one point."""
    same = ("versions", EXPECTED_RECORDS)
    return (
        stored is not None
        and stored.hardware == now.hardware
        and all(stored.details.get(key) == now.details[key] for key in same)
    )


def _threads(point: Point) -> list[str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = point.workload.threads or os.environ.get("MKL_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
    return [f"CPUs: {cores}"] + ([f"threads: {threads}"] if threads and str(threads) != str(cores) else [])


@cache
def _processor(info: Path = Path("/proc/cpuinfo")) -> str:
    """With its family and model, as a virtual machine gives several generations one name."""
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = facts.get("model name", platform.machine())
    return f"{name} ({facts['cpu family']}/{facts.get('model')})" if "cpu family" in facts else name


@cache
def _versions() -> dict[str, str]:
    found = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


@cache
def _git_state() -> dict[str, Any] | None:
    """Of harness's own checkout; None for an installed copy. Asked once, as a worker imports the code once."""
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "-C", str(checkout), "status", "--porcelain=v2", "--branch"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return None
    return {"commit": lines[0].split()[-1], "dirty": any(not line.startswith("#") for line in lines)}
