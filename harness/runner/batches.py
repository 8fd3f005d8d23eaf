"""Runs a point's batches on a back end: beside the baseline if asked, guarded against drift, and past failures."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from harness.backends.base import Backend
from harness.core.request import Completion, Request
from harness.runner.drift import DriftGuard
from harness.runner.failures import all_failed, unless_out_of_memory

KILLED = "out of memory: the system killed the worker"


@dataclass
class Supervision:
    """What a worker adds to a job. A batch is named by its number within a repeat."""

    guard: DriftGuard | None = None
    announce: Callable[[int], None] = lambda batch: None  # told of each batch, so that a kill can be put down to it
    fatal_batches: Sequence[int] = ()  # those that had the worker killed for lack of memory


@dataclass
class Measured:
    completions: list[Completion]
    baseline: list[Completion] = field(default_factory=list)  # where it was timed beside them
    contention: float | None = None
    probe_ms: float | None = None


@dataclass
class BatchRunner:
    backend: Backend
    baseline: Backend | None  # for interleave=true
    requests: Callable[[int], list[Request]]  # of the batch with this number
    count: int  # batches in a repeat
    carries_state: bool
    supervision: Supervision

    def warm_up(self) -> None:
        """On the first batch that fits in memory."""
        for backend in filter(None, (self.backend, self.baseline)):
            for number in range(self.count):
                if number not in self.supervision.fatal_batches:
                    self.supervision.announce(number)
                    if unless_out_of_memory(partial(backend.warm_up, self.requests(number))) is None:
                        break

    def repeat(self, repeat: int, first: int = 0) -> Iterator[Measured]:
        """One pass over the batches, from the `first` on."""
        self.backend.reset()
        guard, elapsed_s = self.supervision.guard, 0.0
        for number in range(first, self.count):
            if self.baseline is not None:
                yield self._beside(self.baseline, number, baseline_first=(repeat + number) % 2 == 0)
                continue
            run = partial(self._generate, self.backend, number, self.requests(number))
            if guard is None:
                yield Measured(run())
            else:
                best = guard.measure(run, partial(self._rewind, number), elapsed_s * self.carries_state)
                elapsed_s += best.seconds
                yield Measured(best.result, contention=best.contention, probe_ms=best.probe_ms)

    def _beside(self, baseline: Backend, number: int, baseline_first: bool) -> Measured:
        generate = partial(self._generate, number=number, requests=self.requests(number))
        before = generate(baseline) if baseline_first else None
        return Measured(generate(self.backend), before or generate(baseline))

    def _rewind(self, number: int) -> None:
        """Restores the state before a batch, so that a cache does not meet a request for the second time."""
        self.backend.reset()
        for earlier in range(number if self.carries_state else 0):
            self._generate(self.backend, earlier, self.requests(earlier))

    def _generate(self, backend: Backend, number: int, requests: list[Request]) -> list[Completion]:
        if number in self.supervision.fatal_batches:
            return all_failed(requests, KILLED)
        self.supervision.announce(number)
        completions = unless_out_of_memory(partial(backend.generate, requests))
        if isinstance(completions, str):
            gc.collect()
            backend.reset()  # a method may have been stopped halfway through a change to its state
            return all_failed(requests, completions)
        return completions
