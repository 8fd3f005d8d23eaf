"""This tree against an earlier commit, through the command that users run: the same tokens, and how much faster.

$HARNESS_COMMIT names the commit. By default it is the first release.
"""

import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import harness
from benchmarks.comparison import Comparison

_ROOT = Path(__file__).resolve().parents[1]
_FIRST_RELEASE = "9fbfd92"
_SWEEPS = {
    "Granite": "cache_rate=0.25",
    "SmolLM2-135M": "model=smollm2-135m dataset=needle max_prompt_tokens=1024 limit=2 max_new_tokens=32 "
    "ignore_eos=true kl=false method=snapkv,prompt_cache,cachegen,banditspec snapkv.max_capacity_prompt=256",
}
_ORDER = ("earlier", "ours")


def run(data: Path) -> Iterator[Comparison]:
    commit = os.environ.get("HARNESS_COMMIT", _FIRST_RELEASE)
    with TemporaryDirectory() as scratch:
        trees = {"ours": _ROOT, "earlier": _checked_out(commit, Path(scratch) / "tree")}
        for model, overrides in _SWEEPS.items():
            runs = [_samples(trees[name], overrides, Path(scratch) / f"{model}{n}") for n, name in enumerate(_ORDER)]
            samples = pd.concat([each.assign(tree=name) for each, name in zip(runs, _ORDER, strict=True)])
            for method, own in samples.groupby("method"):
                if (own.groupby("sample_id")["output_text"].nunique() > 1).any():
                    raise AssertionError(f"{method} on {model} gives other tokens than at {commit}")
                for column, what in (("ttft_ms", "first token"), ("tpot_ms", "decode")):
                    means = own.groupby("tree")[column].mean()
                    target = 2 if (method, what) == ("expert_cache", "decode") and commit == _FIRST_RELEASE else 1
                    yield Comparison(
                        f"{model}, {method}, {what}", "ms", means["ours"], commit, means["earlier"], target=target
                    )


def _checked_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=_ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _samples(tree: Path, overrides: str, output: Path) -> pd.DataFrame:
    command = [sys.executable, "-m", "harness", "-m", *overrides.split(), "interleave=false", f"output={output}"]
    environment = os.environ | {"PYTHONPATH": str(tree), "HARNESS_PATIENCE": "0"}
    subprocess.run(command, cwd=tree, env=environment, capture_output=True, check=True)
    return harness.load(output, samples=True)
