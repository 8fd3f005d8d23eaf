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

_RATES = (0.25, 0.5)
_LINKS = (24.0, 12.0)


def run(data: Path) -> Iterator[Comparison]:
    job = granite_job(data, Path(), "limit=1", "max_new_tokens=13", "threads=1")
    requests = list(job.requests)
    live_rows(job, LRU, requests)
    decode_errors, prefill_errors, slowings = [], [], []
    for rate, arm in product(_RATES, (LRU, FULL)):
        fast, slow = (replace(arm, cache_rate=rate, link_gbps=link) for link in _LINKS)
        # Recorded between the two runs that it is to predict, so that the machine's drift is not taken for error.
        [on_fast], trace, [on_slow] = (
            live_rows(job, fast, requests),
            record_trace(FULL, job),
            live_rows(job, slow, requests),
        )
        modelled = []
        for knobs, row in ((fast, on_fast), (slow, on_slow)):
            [record] = replay(knobs, trace)
            assert record.tpot_ms and record.ttft_ms
            emulated_ms = decode_ms(row) / (len(row.output) - 1)
            decode_errors.append(abs(record.tpot_ms / emulated_ms - 1))
            prefill_errors.append(abs(record.ttft_ms / (row.first_token_s * 1e3) - 1))
            modelled.append(record.tpot_ms)
            name = "full method" if arm.prefetches else "LRU"
            what = f"modelled decode, {name}, rate {rate}, {knobs.link_gbps:g} Gbit/s"
            yield Comparison(what, "ms a token", record.tpot_ms, "emulated", emulated_ms)
        slowings.append(modelled[1] / modelled[0])
    yield Comparison("largest error of the modelled decode time", "", max(decode_errors), target=0.2)
    yield Comparison("mean error of the modelled decode time", "", fmean(decode_errors))
    yield Comparison("largest error of the modelled prefill time", "", max(prefill_errors))
    yield Comparison(
        "least slowing of modelled decode by halving the link", "x", min(slowings), higher_is_better=True, target=1
    )
