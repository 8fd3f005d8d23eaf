"""`harness tune` with a quarter of the time that the full grid takes, over 61 settings on SmolLM2-135M.

The grid is measured once. Each search then runs live in an empty folder, and its winner is looked up in the grid.
"""

import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparison import Comparison
from harness.plan import plan_points
from harness.results.limits import Limits
from harness.results.sources import read

_MAX_KL = 0.1
_SEEDS = 5
_NEAR = 0.95
_AXES = (
    "method=banditspec,snapkv,snapkv+banditspec,cachegen,cachegen+banditspec,cachegen+snapkv",
    *("snapkv.kept_fraction=0.25,0.5,0.75", "snapkv.policy=vote,recent", "snapkv.window_size=8"),
    *("cachegen.codec=uniform", "cachegen.bins=4,8,16,32,64,128", "cachegen.bandwidth_gbps=0.1"),
)
_WORKLOAD = (
    *("model=smollm2-135m", "dataset=longbench", "dataset.task=multi_news"),
    *("limit=10", "max_prompt_tokens=64", "max_new_tokens=4", "interleave=false"),
)


def run(data: Path) -> Iterator[Comparison]:
    with TemporaryDirectory() as scratch:
        grid = Path(scratch, "grid")
        grid_s = measure_grid(data, grid)
        yield Comparison("the full grid", "s", grid_s)
        shares = shares_of_best(grid)
        yield Comparison(f"settings within 5% of the best, of {len(shares)}", "", _count_near(list(shares.values())))
        reached = []
        for seed in range(_SEEDS):
            winner, seconds = search(data, Path(scratch, str(seed)), grid_s / 4, seed)
            reached.append(shares.get(winner, 0) if seconds <= grid_s / 4 else 0)
            yield Comparison(f"seed {seed}: time", "s", seconds)
            yield Comparison(f"seed {seed}: its winner's speed-up in the grid", "of the best", shares.get(winner, 0))
        yield Comparison(
            "seeds within 5% of the best, in time", "", _count_near(reached), higher_is_better=True, target=4
        )


def measure_grid(data: Path, output: Path) -> float:
    began = time.perf_counter()
    _harness("-m", *_overrides(data, output)).check_returncode()
    return time.perf_counter() - began


def shares_of_best(grid: Path) -> dict[str | None, float]:
    """Each point's speed-up over the best one's. A point that breaks the limit has 0."""
    rows = [row for row in read([grid]).rows() if row["point"] != row["baseline"]]
    speedups = {row["point"]: 0 if Limits(max_kl=_MAX_KL).breach(row) else row["speedup"] for row in rows}
    return {point: speedup / max(speedups.values()) for point, speedup in speedups.items()}


def search(data: Path, output: Path, budget_s: float, seed: int) -> tuple[str | None, float]:
    """The winner's point in the grid, if there is a winner, and the seconds that the command took."""
    began = time.perf_counter()
    options = ["--max-kl", str(_MAX_KL), "--minutes", str(budget_s / 60), "--search-seed", str(seed)]
    done = _harness("tune", *_overrides(data, output), *options)
    seconds = time.perf_counter() - began
    return None if done.returncode else plan_points(shlex.split(done.stdout.splitlines()[-1])[1:])[-1].id, seconds


def _overrides(data: Path, output: Path) -> list[str]:
    return [*_WORKLOAD, f"dataset.path={data / 'longbench'}", *_AXES, f"output={output}"]


def _harness(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "harness", *arguments], stdout=subprocess.PIPE, text=True, check=False)


def _count_near(shares: list[float]) -> int:
    return sum(share >= _NEAR for share in shares)
