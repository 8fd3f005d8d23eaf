import gc
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from harness.plan.devices import gpu_obstacle

if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = "1"  # workers that each took every core would spin against one another
os.environ["HARNESS_PATIENCE"] = "0"  # tests keep the machine busy, and must not wait for one another
if gpu_obstacle():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def needs():
    """`needs(found, what)` skips without a tool or data, unless skips are forbidden."""

    def check(found, what):
        if not found:
            (pytest.fail if os.environ.get("HARNESS_TEST_NO_SKIPS") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="module", autouse=True)
def settled_heap():
    """Every engine and point collects garbage, which would walk all that earlier tests imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Frozen objects are never freed, and Triton would print each of its own as a leak below the tests' summary."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def shared_data(needs):
    """The sample data, read in place."""
    folder = Path(os.environ.get("HARNESS_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")
    needs(folder.is_dir(), f"the sample data in {folder}: set HARNESS_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def llama_server(needs):
    needs(path := shutil.which("llama-server"), "llama-server on PATH: docs/serving.md says how to get one")
    return path


@pytest.fixture(scope="session")
def slurm(needs):
    """The words to put before a command, so that it runs beside a one-node cluster with no network."""
    needs(shutil.which("slurmctld", path="/usr/sbin"), "Slurm: run .ci/slurm.sh install")
    return [Path(__file__).resolve().parents[1] / ".ci" / "slurm.sh", "run"]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, seed=0, **config)` is a saved model's folder."""
    from tests.support.tiny import save_tiny_model

    @cache
    def build(family="llama", seed=0, **overrides):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, seed, **overrides)

    return build


@pytest.fixture(scope="session")
def engine_for(tiny_model):
    """`engine_for(name)` is a shared engine, for a tiny model's family or a hub id."""
    from tests.support.running import load_engine

    return cache(lambda name="llama": load_engine(name if "/" in name else tiny_model(name)))
