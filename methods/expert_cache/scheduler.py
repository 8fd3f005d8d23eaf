"""Every decision of the cache, for live runs and replay alike: what is evicted, copied next and computed next.

It holds no weights, no lock and no time of its own. Demands are given their slots when they are made, so without
prefetch nothing that it counts as a hit depends on when a copy ends.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from methods.expert_cache.counts import Counts, fresh_counts
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.knobs import Knobs
from methods.expert_cache.misses import MissRule
from methods.expert_cache.policies import POLICIES, Future, Policy


@dataclass(slots=True, eq=False)
class Load:
    """One stay of an expert in a slot."""

    key: int
    slot: int
    evicts: "Load | None"  # no piece may start while this is pinned
    started: int = 0  # pieces
    arrived: int = 0
    pinned: bool = False  # requested, and not yet computed
    requested_s: float = 0.0
    unused_bytes: int = 0


class Transfer(NamedTuple):
    """One uninterruptible copy, of the pieces from `first` up to `stop`."""

    load: Load
    first: int
    stop: int
    bytes: int
    requested_s: float
    speculative: bool


@dataclass(slots=True)
class _Pool:
    policy: Policy
    free: list[int]


@dataclass(slots=True)
class _Guess:
    keys: set[int]
    requested_s: float
    queued: deque[int] = field(default_factory=deque)  # best first


class Scheduler:
    def __init__(
        self,
        knobs: Knobs,
        geometry: Geometry,
        clock: Callable[[], float],
        future: Future | None = None,
        computes: MissRule | None = None,
        placed: Sequence[int] = (),
    ) -> None:
        """`placed` has keys, the most popular first. The cache starts with as many of them as fit."""
        self.knobs = knobs = knobs.with_switches()
        self.pieces = len(geometry.piece_bytes)
        self.loads: dict[int, Load] = {}
        self.stages = fresh_counts()
        self.counts = self.stages["decode"]
        self._stage = "decode"
        self._clock = clock
        self._experts = geometry.experts
        self._last_layer = geometry.layers - 1
        self._offsets = [0, *accumulate(geometry.piece_bytes)]
        capacities = geometry.capacities(knobs.cache_rate, knobs.per_layer_cache)
        pools = [
            _Pool(POLICIES[knobs.cache_policy](capacity, future or {}), list(range(stop - capacity, stop)))
            for capacity, stop in zip(capacities, accumulate(capacities), strict=True)
        ]
        self._pools = [pools[layer % len(pools)] for layer in range(geometry.layers)]
        wanted = knobs.num_predict_expert_per_layer or geometry.top_k
        self._guess_limits = [min(wanted, capacities[layer % len(pools)]) for layer in range(geometry.layers)]
        if knobs.limit_layer_0_num_predict >= 0:
            self._guess_limits[0] = min(self._guess_limits[0], knobs.limit_layer_0_num_predict)
        self._reach = knobs.max_prefetch_layer_distance or geometry.layers
        self._layer = -1  # the last one routed; -1 between passes
        self._requested: dict[int, Load] = {}  # by early preemption
        self._demands: deque[Load] = deque()
        self._guesses: dict[int, _Guess] = {}  # by layer
        self._awaited: set[int] = set()  # guessed for a layer that has yet to be routed
        self._computes = computes
        self._place(placed)

    def begin_pass(self, stage: str) -> None:
        self._stage = stage
        self.counts = self.stages[stage]

    def end_batch(self) -> dict[str, Counts]:
        """Drops what is still guessed, and hands over the counts. The cache keeps its contents."""
        self._guesses.clear()
        self._awaited.clear()
        stages = self.stages
        self.stages = fresh_counts()
        self.begin_pass(self._stage)
        return stages

    def route(self, layer: int, experts: Sequence[int], tokens: Sequence[int] = ()) -> list[int]:
        """The router has chosen these distinct, ascending experts. Returns their keys in the order to compute.

        It leaves out those that are to run in the slow tier, which it decides from the `tokens` that chose each.
        """
        first_key = layer * self._experts
        keys = [first_key + expert for expert in experts]
        self._layer = -1 if layer == self._last_layer else layer
        self.counts.uses += len(keys)
        if layer in self._guesses:
            self._settle(self._guesses.pop(layer), keys)
        if self._computes is not None:
            absent = [(count, key) for key, count in zip(keys, tokens, strict=True) if key not in self.loads]
            # Those that the most tokens chose take any empty slots, which would otherwise stay empty for ever.
            homeless = sorted(absent, key=lambda each: -each[0])[len(self._pools[layer].free) :]
            computed = {key for count, key in homeless if self._computes(count)}
            self.counts.computed += len(computed)
            keys = [key for key in keys if key not in computed]
        if self.knobs.reorder_experts:
            keys.sort(key=self._distance_from_ready)
        if self.knobs.early_preempt:
            places = {key: place for place, key in enumerate(keys)}
            self._requested = {key: self._demand(key, places) for key in keys}
        return keys

    def acquire(self, key: int) -> Load:
        """Computation has reached this expert. It may run once all pieces have arrived; then unpin it."""
        load = self._requested[key] if self.knobs.early_preempt else self._demand(key, {})
        if load.arrived < self.pieces:
            self.counts.waits += 1
        return load

    def is_ready(self, key: int) -> bool:
        """Whether `acquire` would give a load that has arrived whole."""
        load = self._requested[key] if self.knobs.early_preempt else self.loads.get(key)
        return load is not None and load.arrived == self.pieces

    def has_free_slot(self, key: int) -> bool:
        """Whether the expert has been requested, and its copy need not wait for another expert to run."""
        load = self._requested.get(key)
        return load is not None and not (load.evicts and load.evicts.pinned)

    def guess(self, layer: int, scores: Sequence[float]) -> None:
        """Queues the best of a layer's experts, by a predictor's scores."""
        policy = self._pools[layer].policy
        first_key = layer * self._experts
        policy.scored(first_key, scores)
        best = sorted(range(self._experts), key=scores.__getitem__, reverse=True)[: self._guess_limits[layer]]
        keys = [first_key + expert for expert in best]
        if not keys:
            return
        guess = self._guesses[layer] = _Guess(set(keys), self._clock())
        self.counts.guesses += len(keys)
        for key in keys:
            load = self.loads.get(key)
            self.counts.guess_hits += load is not None
            if load is not None and self.knobs.promote_hit_in_prefetch:
                policy.promoted(key)
                self._awaited.add(key)
                if load.started == self.pieces:
                    continue
            guess.queued.append(key)

    def next_transfer(self) -> Transfer | None:
        """What an idle link copies now. When that ends, set `load.arrived` to its `stop`."""
        demand = self._demands[0] if self._demands else None
        if demand is not None and demand.evicts is not None and demand.evicts.pinned:
            demand = None
        if self._guesses and (demand is None or not self.knobs.demand_first):
            for layer in sorted(self._guesses):
                guess = self._guesses[layer]
                if layer - self._layer > self._reach or (demand and demand.requested_s <= guess.requested_s):
                    break
                if guess.queued and (transfer := self._speculate(guess, self._pools[layer])):
                    return transfer
        if demand is None:
            return None
        return self._start(self._demands.popleft(), self.pieces, demand.requested_s, speculative=False)

    def _place(self, keys: Sequence[int]) -> None:
        for key in keys:
            if (pool := self._pools[key // self._experts]).free:
                load = self._admit(key, pool, None)
                load.started = load.arrived = self.pieces
        for key in reversed(self.loads):  # so that LRU evicts the least popular first
            self._pools[key // self._experts].policy.promoted(key)

    def _settle(self, guess: _Guess, keys: list[int]) -> None:
        self._awaited -= guess.keys
        foreseen = guess.keys.intersection(keys)
        self.counts.predicted_uses += len(keys)
        self.counts.foreseen += len(foreseen)
        self.counts.foreseen_in_time += sum(self._distance_from_ready(key) == 0 for key in foreseen)

    def _distance_from_ready(self, key: int) -> int:
        """0 complete, 1 in flight, 2 partial, 3 absent."""
        load = self.loads.get(key)
        if load is None:
            return 3
        return 0 if load.arrived == self.pieces else 1 if load.started > load.arrived else 2

    def _demand(self, key: int, places: dict[int, int]) -> Load:
        pool = self._pools[key // self._experts]
        load = self.loads.get(key)
        if load is None:
            load = self._admit(key, pool, None if pool.free else self._victim_for_demand(key, pool, places))
        else:
            self.counts.hits += 1
            load.unused_bytes = 0
        pool.policy.used(key)
        load.pinned = True
        if load.started < self.pieces:
            load.requested_s = self._clock()
            self._demands.append(load)
        return load

    def _victim_for_demand(self, key: int, pool: _Pool, places: dict[int, int]) -> int:
        """`places` is the order in which the experts requested together will run."""
        victims = pool.policy.victims()
        for victim in victims:
            if victim not in places and victim not in self._awaited:
                return victim

        def harm(victim: int) -> tuple[bool, int]:
            # A guess; else the first to have run, whose slot is free soonest; else the last that has yet to run.
            place = places.get(victim, -1)
            return (True, -place) if place > places.get(key, 0) else (False, place)

        return min(victims, key=harm)

    def _speculate(self, guess: _Guess, pool: _Pool) -> Transfer | None:
        while guess.queued:
            key = guess.queued[0]
            load = self.loads.get(key) or self._admit_guess(key, pool)
            if load is None:
                return None
            if load.started < self.pieces:
                # Chunks let a demand overtake a prefetch, which it cannot do where nothing overlaps.
                is_chunked = self.knobs.chunk_prefetch and self.knobs.overlaps
                stop = load.started + 1 if is_chunked else self.pieces
                return self._start(load, stop, guess.requested_s, speculative=True)
            guess.queued.popleft()
        return None

    def _admit_guess(self, key: int, pool: _Pool) -> Load | None:
        victim = None
        if not pool.free:
            unwanted = (other for other in pool.policy.victims() if other not in self._awaited)
            if (victim := next((other for other in unwanted if not self.loads[other].pinned), None)) is None:
                return None
        self._awaited.add(key)
        return self._admit(key, pool, victim)

    def _admit(self, key: int, pool: _Pool, victim: int | None) -> Load:
        if victim is None:
            load = Load(key, pool.free.pop(), None)
        else:
            evicted = self.loads.pop(victim)
            pool.policy.evict(victim)
            self.stages["decode"].wasted_bytes += evicted.unused_bytes  # only decoding guesses
            load = Load(key, evicted.slot, evicted)
        pool.policy.admit(key)
        self.loads[key] = load
        return load

    def _start(self, load: Load, stop: int, requested_s: float, speculative: bool) -> Transfer:
        first = load.started
        load.started = stop
        load.evicts = None
        size = self._offsets[stop] - self._offsets[first]
        self.counts.moved_bytes += size
        if speculative:
            load.unused_bytes += size
        return Transfer(load, first, stop, size, requested_s, speculative)
