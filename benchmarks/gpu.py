"""The engine and every method on a GPU, with random weights of real shapes. It needs no network and no data.

It takes about 40 GB of GPU memory and 32 GB of pinned host memory. Random weights make times true and
acceptance or hit rates meaningless, so it reports times and bytes alone.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.comparison import Comparison
from benchmarks.engine import against_generate, comparisons
from benchmarks.shapes import LLAMA3_8B, QWEN15_MOE
from harness.engine import Device
from harness.engine.model.synthetic import save_weightless_model
from harness.plan import plan_points
from harness.runner.job import Job, ModelCache

_UNITS = {"ttft_ms": "ms", "tpot_ms": "ms", "peak_memory_bytes": "bytes"}
DENSE_POINTS = (
    "method=snapkv snapkv.max_capacity_prompt=512",
    "method=prompt_cache prompt_cache.store=device",
    "method=cachegen",
    "method=banditspec",
    "method=none compile=true",
)
MOE_POINTS = (
    "method=expert_cache cache_rate=0.375 expert_cache.num_predict_expert_per_layer=0",
    "method=expert_cache cache_rate=0.375",
)


def run(data: Path) -> Iterator[Comparison]:
    Device("cuda")
    with tempfile.TemporaryDirectory() as scratch:
        yield from compare("Llama-3-8B's shape", LLAMA3_8B, 4096, DENSE_POINTS, Path(scratch) / "dense")
        yield from compare("Qwen1.5-MoE's shape", QWEN15_MOE, 512, MOE_POINTS, Path(scratch) / "moe")


def compare(
    name: str, model: tuple[str, dict[str, Any]], length: int, points: Sequence[str], folder: Path, device: str = "cuda"
) -> Iterator[Comparison]:
    models = ModelCache()
    common = [f"model.id='{save_weightless_model(folder / 'model', *model)}'", "model.random_weights=true"]
    common += ["dataset=needle", f"dataset.length={length}", "limit=3", "max_new_tokens=24", "ignore_eos=true"]
    common += [f"device={device}", "dtype=bfloat16", "kl=false", "baseline=false"]

    def job_for(overrides: str) -> Job:
        (point,) = plan_points([*common, *overrides.split()])
        return Job(point, models, folder / "artifacts")

    yield from comparisons(name, _against_generate(job_for("method=none")), None)
    baseline = _medians(job_for("method=none"))
    for overrides in points:
        for figure, value in _medians(job_for(overrides)).items():
            yield Comparison(f"{name}, {overrides}, {figure}", _UNITS[figure], value, "method=none", baseline[figure])


def _against_generate(job: Job) -> dict[str, dict[str, float]]:
    # The stock model borrows the engine's weights, so that a second copy is neither drawn nor held.
    stock = job.source.skeleton()
    stock.load_state_dict(job.engine.model.state_dict(), assign=True)
    return against_generate(job.engine, stock.to(job.engine.device.torch), next(job.requests).prompt, rounds=3)


def _medians(job: Job) -> dict[str, float]:
    records = [record for batch in job.records() for record in batch]
    return {figure: median(getattr(record, figure) for record in records) for figure in _UNITS}
