"""Made-up traces, and runs of tiny models."""

import torch

from harness.core.dataset import Sample
from harness.engine import Feed
from methods.expert_cache import ExpertCache
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.replay.simulation import replay
from methods.expert_cache.replay.trace_builder import TraceBuilder
from methods.expert_cache.runtime.cache import CacheRuntime
from tests.support.running import random_prompt

QUESTIONS = ["Hello there.", "Why is the sky blue, and the sunset red?", "Count to ten."]
SAMPLES = [Sample(str(index), question, max_new_tokens=6 + 3 * index) for index, question in enumerate(QUESTIONS)]


def on_demand(**knobs):
    return ExpertCache(num_predict_expert_per_layer=0, **knobs)


def logits(engine, knobs=None):
    """Of a prefill and of two decoding passes, one with several tokens."""
    runtimes = [CacheRuntime(engine, knobs)] if knobs else []
    store, prompt = engine.new_store([0]), random_prompt(24)
    with engine.attached(runtimes):
        steps = [("prefill", prompt[:20]), ("decode", prompt[20:21]), ("decode", prompt[21:])]
        found = torch.cat([engine.forward(store, [Feed(0, tokens)], stage, "all").logits for stage, tokens in steps])
    for runtime in runtimes:
        runtime.close()
    return found


def made_trace(passes, experts, lead_s=0.0, run_s=0.0, guesses=None):
    """One request. `passes[p][layer]` lists experts; `guesses[p]` lists (moment, layer, scores). Pieces are 1 GB."""
    builder = TraceBuilder()
    builder.begin_pass("prefill")
    for _ in passes[0]:
        builder.layer([], 0.0, [])
    builder.end_pass(0.0)
    for index, layers in enumerate(passes):
        builder.begin_pass("decode")
        for moment, layer, scores in guesses[index] if guesses else ():
            builder.guess(moment, layer, scores, 0.0)
        for chosen in layers:
            builder.layer(sorted(chosen), lead_s, [run_s] * len(chosen))
        builder.end_pass(0.0)
    builder.end_batch(rows=1)
    geometry = Geometry(len(passes[0]), experts, len(passes[0][0]), (10**9,) * 3)
    return builder.build(geometry, {}, [{"sample_id": "made", "new_tokens": len(passes) + 1}], 0.0)


def replayed(knobs, trace):
    [record] = replay(knobs, trace)
    return record


def misses(knobs, trace):
    hits, uses = replayed(knobs, trace).ratios["decode_hit_rate"]
    return uses - hits


def rate(records, name):
    return sum(record.ratios[name][0] for record in records) / sum(record.ratios[name][1] for record in records)
