"""The live cache."""

from collections.abc import Callable
from time import perf_counter

from harness.engine import Batch, Engine, ExpertSource, Pass, Routing
from methods.expert_cache.counts import row_figures, row_ratios
from methods.expert_cache.knobs import ExpertCache
from methods.expert_cache.link import BackgroundLink, InlineLink
from methods.expert_cache.policies import Future
from methods.expert_cache.predictors import Scores, build_predictor
from methods.expert_cache.scheduler import Scheduler
from methods.expert_cache.slots import Slots
from methods.expert_cache.slow_tier import SlowTier, pieces_of
from methods.expert_cache.timeline import Timeline


class CacheRuntime(ExpertSource):
    def __init__(
        self, engine: Engine, knobs: ExpertCache, timeline: Timeline | None = None, future: Future | None = None
    ) -> None:
        self._knobs, self._device, self._timeline, self._future = knobs, engine.device, timeline, future
        self._tier: SlowTier = engine.model.slow_tier
        geometry = self._tier.geometry
        slots = sum(geometry.capacities(knobs.cache_rate, knobs.per_layer_cache))
        self._slots = Slots(self._tier, slots, engine.device)
        self._predictor = build_predictor(engine, knobs, self._guess)
        self._stage, self._pass_began = "aside", 0.0
        self._link = self._new_link()

    def reset(self) -> None:
        self._link.close()
        self._link = self._new_link()

    def prepare(self, batch: Batch) -> None:
        self._predictor.prepare(batch)

    def before_pass(self, current: Pass) -> None:
        self._stage, self._pass_began = current.stage, perf_counter()
        if current.stage != "aside":
            self._link.begin_pass(current.stage)
        self._predictor.before_pass(current)

    def run_experts(self, layer: int, routing: Routing) -> None:
        if self._stage == "aside":
            self._run_aside(layer, routing)
            return
        link, slots, first_key = self._link, self._slots, layer * self._tier.geometry.experts
        keys = link.route(layer, routing.experts)
        if self._stage == "decode":
            self._predictor.routed(layer, routing)
        for key in keys:
            load = link.acquire(key)
            began = perf_counter()
            routing.run(key - first_key, slots.weights(load.slot))
            if self._timeline:
                self._timeline.expert(key, began, perf_counter())
            slots.mark_read(load.slot)
            link.release(load)

    def after_pass(self, current: Pass) -> None:
        if self._timeline and current.stage != "aside":
            self._timeline.forward_pass(current.stage, self._pass_began, perf_counter())

    def finish(self, batch: Batch) -> None:
        stages = self._link.end_batch()
        for row in batch.rows:
            row.ratios |= row_ratios(stages, len(batch.rows))
            row.figures |= row_figures(stages, len(batch.rows))
            row.mark_active(True)
        if self._timeline:
            self._timeline.flush()

    def close(self) -> None:
        self._link.close()
        self._predictor.close()

    def _new_link(self) -> InlineLink:
        if self._timeline:
            self._timeline.restart(perf_counter())
        scheduler = Scheduler(self._knobs, self._tier.geometry, perf_counter, self._future)
        return (BackgroundLink if self._knobs.overlaps else InlineLink)(scheduler, self._slots, self._timeline)

    def _guess(self, _moment: int, predict: Callable[[], Scores]) -> None:
        for layer, scores in predict().items():
            self._link.guess(layer, scores)

    def _run_aside(self, layer: int, routing: Routing) -> None:
        """Through a slot that exists only for this call, so that the cache is left as it was."""
        tier = self._tier
        [slot] = tier.empty_slots(1, self._device)
        for expert in routing.experts:
            sources = tier.pieces[layer * tier.geometry.experts + expert]
            for target, source in zip(pieces_of(slot), sources, strict=True):
                target.copy_(source, non_blocking=True)
            routing.run(expert, tier.encoding.decode(slot))
