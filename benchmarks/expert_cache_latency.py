"""Replay's modelled times against emulated runs on Granite."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.comparison import Comparison
from benchmarks.expert_cache import FULL, LRU, decode_ms, granite_job, live_rows
from methods.expert_cache.recording import record_trace
from methods.expert_cache.replay import replay

_RATES = (0.25, 0.5, 0.75)
_FAST_GBPS, _SLOW_GBPS = _LINKS = (24.0, 12.0)


def run(data: Path) -> Iterator[Comparison]:
    job = granite_job(data, Path(), "limit=1", "max_new_tokens=13", "threads=1")
    trace, requests = record_trace(FULL, job), list(job.requests)
    decode_errors, prefill_errors, modelled = [], [], {}
    for rate, link, arm in product(_RATES, _LINKS, (LRU, FULL)):
        knobs = replace(arm, cache_rate=rate, link_gbps=link)
        [record], [row] = replay(knobs, trace), live_rows(job, knobs, requests)
        assert record.tpot_ms and record.ttft_ms
        emulated_ms = decode_ms(row) / (len(row.output) - 1)
        decode_errors.append(abs(record.tpot_ms / emulated_ms - 1))
        prefill_errors.append(abs(record.ttft_ms / (row.first_token_s * 1e3) - 1))
        modelled[rate, arm.prefetches, link] = record.tpot_ms
        what = f"modelled decode, {'full method' if arm.prefetches else 'LRU'}, rate {rate}, {link:g} Gbit/s"
        yield Comparison(what, "ms a token", record.tpot_ms, "emulated", emulated_ms)
    yield Comparison("largest error of the modelled decode time", "", max(decode_errors), target=0.2)
    yield Comparison("mean error of the modelled decode time", "", fmean(decode_errors))
    yield Comparison("largest error of the modelled prefill time", "", max(prefill_errors))
    slowing = min(modelled[rate, arm, _SLOW_GBPS] / modelled[rate, arm, _FAST_GBPS] for rate, arm, _ in modelled)
    yield Comparison(
        "least slowing of modelled decode by halving the link", "x", slowing, higher_is_better=True, target=1
    )
