"""Gives each request its time of arrival, and has a back end serve them all."""

import heapq
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from harness.backends.base import Backend
from harness.core.digest import derived_seed
from harness.core.request import Completion, Load, Request
from harness.core.workload import Workload

_OPEN_LOOP_WARM_UP_REQUESTS = 4


class UnderLoad(Backend):
    """To the runner, all the requests of a repeat are one batch. They arrive alike in every repeat and baseline."""

    def __init__(self, backend: Backend, workload: Workload) -> None:
        self._backend, self._workload = backend, workload
        memory = workload.kv_memory_gb
        self._load = Load(workload.concurrency, None if memory is None else round(memory * 1e9))

    def warm_up(self, requests: Sequence[Request]) -> None:
        # A whole batch might not fit where the budget admits requests one by one.
        together = 1 if self._load.kv_memory_bytes else self._load.concurrency or _OPEN_LOOP_WARM_UP_REQUESTS
        self._backend.warm_up(requests[:together])

    def reset(self) -> None:
        self._backend.reset()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        times = arrival_times(requests, self._workload)
        order = sorted(range(len(requests)), key=times.__getitem__)
        served = self._backend.serve([replace(requests[at], arrival_s=times[at]) for at in order], self._load)
        if self._workload.arrivals == "closed_loop":
            _arrive_as_clients_come_free(served, self._load.concurrency or len(served))
        by_place = dict(zip(order, served, strict=True))
        return [by_place[at] for at in range(len(requests))]


def arrival_times(requests: Sequence[Request], workload: Workload) -> list[float]:
    if workload.arrivals == "trace":
        times = [request.sample.meta["arrival_s"] if request.sample else 0.0 for request in requests]
        first_s = min(times)  # above 0 where `offset` leaves the trace's start out
        return [time_s - first_s for time_s in times]
    if workload.request_rate is None:
        return [0.0] * len(requests)
    return random_arrivals(len(requests), workload.request_rate, workload.burstiness, workload.seed)


def random_arrivals(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Gamma gaps, scaled so that the last request is due at count / rate: a short run still has the stated rate."""
    generator = random.Random(derived_seed(seed, "arrivals"))
    gaps = [1.0 if math.isinf(burstiness) else generator.gammavariate(burstiness, 1) or 1e-300 for _ in range(count)]
    ends = list(accumulate(gaps))
    return [end / ends[-1] * count / rate for end in ends]


def _arrive_as_clients_come_free(served: Sequence[Completion], clients: int) -> None:
    free_at = [0.0] * min(clients, len(served))
    for completion in served:
        freed_s = heapq.heappop(free_at)
        completion.arrival_s = min(freed_s, completion.first_token_s)
        heapq.heappush(free_at, max(freed_s, completion.last_token_s))
