"""The live cache."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter

from torch.utils.hooks import RemovableHandle

from harness.core.errors import require
from harness.engine import Batch, Engine, ExpertSource, Pass, Routing
from methods.expert_cache.counts import Counts, row_figures, row_ratios
from methods.expert_cache.knobs import Knobs
from methods.expert_cache.misses import miss_rule
from methods.expert_cache.replay.trace import Trace
from methods.expert_cache.runtime.blocks import decoder_blocks
from methods.expert_cache.runtime.host import measure_costs, run_in_slow_tier, tokens_by_expert
from methods.expert_cache.runtime.learned import LearnedPredictor
from methods.expert_cache.runtime.link import InlineLink, open_link
from methods.expert_cache.runtime.predictors import Predictor, RouterPredictor, Scores, Sink
from methods.expert_cache.runtime.slots import Slots
from methods.expert_cache.scheduler import Scheduler, Transfer
from methods.expert_cache.timeline import SLOW_TIER_SPAN, Timeline
from methods.expert_cache.weights.encodings import one_slot
from methods.expert_cache.weights.slow_tier import SlowTier, pieces_of


class CacheRuntime(ExpertSource):
    def __init__(
        self,
        engine: Engine,
        knobs: Knobs,
        timeline: Timeline | None = None,
        trace: Trace | None = None,
        placed: Sequence[int] = (),
    ) -> None:
        """`trace` is the future that the `min` policy reads, and `placed` is as for the scheduler."""
        self._knobs = knobs
        self._device = engine.device
        self._timeline = timeline
        self._trace = trace
        self._tier: SlowTier = engine.model.slow_tier
        costs, copy_s = measure_costs(engine) if knobs.on_miss == "auto" else (None, 0.0)
        copy_s = max(copy_s, sum(self._tier.geometry.piece_bytes) * knobs.seconds_per_byte)
        self._computes = miss_rule(knobs.on_miss, costs, copy_s)
        self._placed = placed
        capacities = self._tier.geometry.capacities(knobs.cache_rate, knobs.per_layer_cache)
        self.slots = Slots(self._tier, sum(capacities), engine.device)
        self._predictor = build_predictor(engine, knobs, self._guess)
        self.layer_inputs = self._predictor.layer_inputs
        self._hooks = _time_modules(engine, timeline) if timeline and knobs.module_trace_event else []
        self.alters_model = bool(self._hooks)
        self._stage = "aside"
        self._pass_began = 0.0
        self._foretold: Iterator[list[int]] | None = None  # unset in warm-up, which is in no trace
        self._link = self._new_link()

    def reset(self) -> None:
        self._link.close()
        self._link = self._new_link()
        self._foretold = self._trace.routings() if self._trace else None

    def prepare(self, batch: Batch) -> None:
        self._predictor.prepare(batch)

    def before_pass(self, current: Pass) -> None:
        self._stage = current.stage
        self._pass_began = perf_counter()
        if current.stage != "aside":
            self._link.begin_pass(current.stage)
        self._predictor.before_pass(current)

    def before_layer(self, current: Pass, layer: int) -> None:
        self._predictor.before_layer(current, layer)

    def run_experts(self, layer: int, routing: Routing) -> None:
        if self._stage == "aside":
            self._run_aside(layer, routing)
            return
        if self._foretold:
            require(
                next(self._foretold, None) == routing.experts,
                "cache_policy=min needs a trace of this very run, and the routing has left the one recorded",
            )
        for slots in self.serve(layer, routing, together=self._timeline is None):
            self.slots.run(routing, slots)

    def serve(self, layer: int, routing: Routing, together: bool) -> Iterator[dict[int, int]]:
        """The chosen experts, each with its slot, which holds it whole until more are asked for.

        With `together`, each comes with the experts after it that can be had now, so that one call runs them all.
        """
        link = self._link
        first_key = layer * self._tier.geometry.experts
        keys = deque(link.route(layer, routing.experts, tokens_by_expert(routing) if self._computes else ()))
        if self._stage == "decode":
            self._predictor.routed(layer, routing)
        if len(keys) < len(routing.experts):  # first, so that they overlap the copies
            began = perf_counter()
            computed = [expert for expert in routing.experts if first_key + expert not in keys]
            run_in_slow_tier(self._tier, layer, routing, computed)
            if self._timeline:
                self._timeline.module(SLOW_TIER_SPAN, began, perf_counter())
        while keys:
            loads = [link.acquire(keys.popleft())]
            link.wait_for(loads[0])
            while together and keys and (load := link.acquire_if_ready(keys[0])):
                loads.append(load)
                keys.popleft()
            began = perf_counter()
            yield {load.key - first_key: load.slot for load in loads}
            if self._timeline:
                self._timeline.expert(loads[0].key, began, perf_counter())
            link.release(loads)

    def after_pass(self, current: Pass) -> None:
        self._predictor.after_pass(current)
        if self._timeline:
            self._timeline.forward_pass(current.stage, self._pass_began, perf_counter())

    def end_batch(self) -> dict[str, Counts]:
        return self._link.end_batch()

    def finish(self, batch: Batch) -> None:
        stages = self.end_batch()
        for row in batch.rows:
            row.ratios |= row_ratios(stages, len(batch.rows))
            row.figures |= row_figures(stages, len(batch.rows))
            row.mark_active(True)
        if self._timeline:
            self._timeline.flush()

    def close(self) -> None:
        self._link.close()
        self.slots.free()
        for hook in self._hooks:
            hook.remove()

    def _new_link(self) -> InlineLink:
        if self._timeline:
            self._timeline.restart(perf_counter())
        future = self._trace.future if self._trace else None
        scheduler = Scheduler(self._knobs, self._tier.geometry, perf_counter, future, self._computes, self._placed)
        for load in scheduler.loads.values():
            self.slots.fill(Transfer(load, 0, scheduler.pieces, 0, 0.0, speculative=False), overlap=False).wait()
        return open_link(scheduler, self.slots, self._timeline)

    def _guess(self, _moment: int, predict: Callable[[], Scores]) -> None:
        for layer, scores in predict().items():
            self._link.guess(layer, scores)

    def _run_aside(self, layer: int, routing: Routing) -> None:
        """Through a slot that exists only for this call, so that the cache is left as it was."""
        tier = self._tier
        stacks = tier.empty_slots(1, self._device)
        targets = pieces_of(one_slot(stacks, 0))
        for expert in routing.experts:
            for target, source in zip(targets, tier.pieces[layer * tier.geometry.experts + expert], strict=True):
                target.copy_(source, non_blocking=True)
            tier.encoding.run(routing, stacks, {expert: 0})


def smallest_cache(engine: Engine) -> CacheRuntime:
    """For recording: room for one token's experts, loaded on demand, resident ones first."""
    geometry = engine.model.slow_tier.geometry
    rate = geometry.top_k / geometry.experts
    return CacheRuntime(engine, Knobs(cache_rate=rate, num_predict_expert_per_layer=0, reorder_experts=True))


def build_predictor(engine: Engine, knobs: Knobs, sink: Sink) -> Predictor:
    if not knobs.prefetches:
        return Predictor()
    if knobs.predictor_file is None:
        return RouterPredictor(engine, knobs.stride(), sink)
    return LearnedPredictor(engine, knobs.stride(), knobs.predictor_file, sink)


def _time_modules(engine: Engine, timeline: Timeline) -> list[RemovableHandle]:
    began: dict[str, float] = {}

    def enter(name: str, *_: object) -> None:
        began[name] = perf_counter()

    def leave(name: str, *_: object) -> None:
        timeline.module(name, began[name], perf_counter())

    hooks = []
    for path, block in decoder_blocks(engine.model).items():
        for name, module in block.named_children():
            hooks.append(module.register_forward_pre_hook(partial(enter, f"{path}.{name}")))
            hooks.append(module.register_forward_hook(partial(leave, f"{path}.{name}")))
    return hooks
