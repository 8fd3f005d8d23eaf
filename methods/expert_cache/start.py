"""Builds what a point runs: a live cache, accelerate's offloading, or a replay."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.core.errors import require
from harness.core.records import SampleRecord
from harness.runner.job import Job
from methods.expert_cache.counts import size_figures
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.knobs import Knobs
from methods.expert_cache.replay.simulation import replay
from methods.expert_cache.replay.trace_files import artifact, trace_for
from methods.expert_cache.timeline import Timeline

if TYPE_CHECKING:
    from harness.engine import Runtime


def start_live(knobs: Knobs, job: Job) -> "Runtime":
    from methods.expert_cache.runtime.cache import CacheRuntime
    from methods.expert_cache.runtime.layer_offload import OffloadMeter

    if knobs.mode == "accelerate":
        job.figures |= {"cache_setup": knobs.setup_label(), "offloaded_layers": job.engine.model.offloaded_blocks}
        return OffloadMeter(job.engine, knobs.seconds_per_byte)
    trace = trace_for(knobs, job) if knobs.cache_policy == "min" else None
    return CacheRuntime(job.engine, knobs, _describe(knobs, job, job.engine.model.slow_tier.geometry), trace)


def start_replay(knobs: Knobs, job: Job) -> Iterator[SampleRecord]:
    trace = trace_for(knobs, job)
    require(
        not knobs.prefetches or trace.predicts,
        "the trace holds no predictions: set expert_cache.num_predict_expert_per_layer=0",
    )
    records = list(replay(knobs, trace, _describe(knobs, job, trace.geometry)))
    return (replace(record, repeat=repeat) for repeat in range(job.point.workload.repeats) for record in records)


def _describe(knobs: Knobs, job: Job, geometry: Geometry) -> Timeline | None:
    """Writes the point's own columns, and opens its timeline if it asks for one."""
    job.figures |= {"cache_setup": knobs.setup_label(), "copier": "background" if knobs.overlaps else "inline"}
    job.figures |= size_figures(geometry, knobs.cache_rate)
    if not (knobs.trace_event or knobs.module_trace_event):
        return None
    path = artifact(job, f"timeline-{job.point.id}.json")
    job.figures["timeline"] = path.name
    return Timeline(path, geometry.experts)
