"""Carries out a scheduler's transfers, in order, and no faster than `link_gbps`."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from time import perf_counter

import torch

from harness.engine import Fence
from methods.expert_cache.counts import Counts
from methods.expert_cache.runtime.slots import Slots
from methods.expert_cache.scheduler import Load, Scheduler, Transfer
from methods.expert_cache.timeline import Timeline

_SLEEP_ERROR_S = 2e-4
_MOST_QUEUED_GUESSES = 2  # one under way and one behind it. A demand cannot overtake either.


def wait_until(due_s: float) -> None:
    """Spins through the last stretch: a sleep ends late, which would slow the link below its setting."""
    if (spare_s := due_s - perf_counter() - _SLEEP_ERROR_S) > 0:
        time.sleep(spare_s)
    while perf_counter() < due_s:
        pass


class InlineLink:
    """Copies in the computing thread, so nothing overlaps. Computation talks to the scheduler through its link."""

    def __init__(self, scheduler: Scheduler, slots: Slots, timeline: Timeline | None) -> None:
        self._scheduler = scheduler
        self._slots = slots
        self._timeline = timeline
        self._seconds_per_byte = scheduler.knobs.seconds_per_byte

    def begin_pass(self, stage: str) -> None:
        self._scheduler.begin_pass(stage)

    def guess(self, layer: int, scores: Sequence[float]) -> None:
        self._scheduler.guess(layer, scores)

    def route(self, layer: int, experts: Sequence[int], tokens: Sequence[int]) -> list[int]:
        while transfer := self._scheduler.next_transfer():
            self._carry_out(transfer)
        return self._scheduler.route(layer, experts, tokens)

    def acquire(self, key: int) -> Load:
        """Pins the expert's slot, which may not be filled yet."""
        return self._scheduler.acquire(key)

    def acquire_if_ready(self, key: int) -> Load | None:
        """The expert's load, whole and pinned, or None if the experts before it should run first.

        A copy takes as long now as later, so it is made now if its slot is free.
        """
        if not (self._scheduler.is_ready(key) or self._scheduler.has_free_slot(key)):
            return None
        load = self._scheduler.acquire(key)
        self.wait_for(load)
        return load

    def is_whole(self, load: Load) -> bool:
        return load.arrived == self._scheduler.pieces

    def wait_for(self, load: Load) -> None:
        while not self.is_whole(load):
            transfer = self._scheduler.next_transfer()
            assert transfer is not None
            self._carry_out(transfer)

    def release(self, loads: Sequence[Load]) -> None:
        for load in loads:
            load.pinned = False

    def end_batch(self) -> dict[str, Counts]:
        return self._scheduler.end_batch()

    def close(self) -> None:
        """Returns once no copy is under way."""

    def _carry_out(self, transfer: Transfer) -> None:
        began = perf_counter()
        self._slots.fill(transfer, overlap=False).wait()
        wait_until(began + transfer.bytes * self._seconds_per_byte)
        transfer.load.arrived = transfer.stop
        self._stalled(began)
        if self._timeline:
            self._timeline.transfer(transfer, began, perf_counter())

    def _stalled(self, began: float) -> None:
        ended = perf_counter()
        self._scheduler.counts.stall_s += ended - began
        if self._timeline:
            self._timeline.stall(began, ended)


class BackgroundLink(InlineLink):
    """Copies in a thread of its own, and on a GPU on a stream of its own."""

    def __init__(self, scheduler: Scheduler, slots: Slots, timeline: Timeline | None) -> None:
        super().__init__(scheduler, slots, timeline)
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._handed: SimpleQueue[Transfer | None] = SimpleQueue()
        self._busy = False
        self._closed = False
        self._wanted: Load | None = None
        self._failure: BaseException | None = None
        threads = torch.get_num_threads()
        started = threading.Event()
        self._copier = threading.Thread(target=self._serve, args=[started], name="expert copier", daemon=True)
        self._copier.start()
        started.wait()
        torch.set_num_threads(threads)  # the copier's own setting also changed the default for new threads

    def guess(self, layer: int, scores: Sequence[float]) -> None:
        with self._lock:
            self._scheduler.guess(layer, scores)
            self._wake()

    def route(self, layer: int, experts: Sequence[int], tokens: Sequence[int]) -> list[int]:
        with self._lock:
            keys = self._scheduler.route(layer, experts, tokens)
            self._wake()
        return keys

    def acquire(self, key: int) -> Load:
        with self._lock:
            self._raise_failure()
            load = self._scheduler.acquire(key)
            self._wake()
        return load

    def acquire_if_ready(self, key: int) -> Load | None:
        with self._lock:
            return self._scheduler.acquire(key) if self._scheduler.is_ready(key) else None

    def wait_for(self, load: Load) -> None:
        with self._lock:
            if not self.is_whole(load):
                began = perf_counter()
                self._wanted = load
                self._progress.wait_for(lambda: self.is_whole(load) or self._failure)
                self._stalled(began)
            self._raise_failure()

    def release(self, loads: Sequence[Load]) -> None:
        with self._lock:
            super().release(loads)
            self._wake()

    def end_batch(self) -> dict[str, Counts]:
        with self._lock:
            stages = self._scheduler.end_batch()
            self._progress.wait_for(lambda: not self._busy or self._failure)
            self._raise_failure()
        return stages

    def close(self) -> None:
        self._closed = True
        self._handed.put(None)
        self._copier.join()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _wake(self) -> None:
        if not self._busy and (transfer := self._scheduler.next_transfer()):
            self._busy = True
            self._handed.put(transfer)

    @torch.inference_mode()
    def _serve(self, started: threading.Event) -> None:
        # A team of OpenMP threads of its own would fight the computing one. The first call ends torch's lazy set-up.
        torch.get_num_threads()
        torch.set_num_threads(1)
        started.set()
        try:
            while transfer := self._handed.get():
                self._copy_until_idle(transfer)
        except BaseException as error:
            with self._lock:
                self._failure = error
                self._progress.notify()

    def _copy_until_idle(self, transfer: Transfer | None) -> None:
        due_s = perf_counter()
        while transfer and not self._closed:
            began = perf_counter()
            self._slots.fill(transfer, overlap=True).wait()
            # Counted from when the link fell free, so that late wake-ups do not add up to a slower link.
            due_s = max(due_s, transfer.requested_s) + transfer.bytes * self._seconds_per_byte
            copied_s = perf_counter()
            if due_s > copied_s:
                time.sleep(due_s - copied_s)
            due_s = max(due_s, copied_s)
            if self._timeline:
                self._timeline.transfer(transfer, began, perf_counter())
            with self._lock:
                load = transfer.load
                load.arrived = transfer.stop
                transfer = self._scheduler.next_transfer()
                self._busy = transfer is not None
                if load is self._wanted or not self._busy:
                    self._progress.notify()


class QueuedLink(BackgroundLink):
    """For a GPU's link at full speed. A copy is queued before the last has ended, so that none waits for Python.

    Whichever thread finds work queues it. The copier thread only watches the copies end.
    """

    def __init__(self, scheduler: Scheduler, slots: Slots, timeline: Timeline | None) -> None:
        self._queued: deque[tuple[Transfer, Fence, float]] = deque()  # with the time at which each was queued
        super().__init__(scheduler, slots, timeline)

    def close(self) -> None:
        super().close()
        for _, copied, _ in self._queued:
            copied.wait()

    def _wake(self) -> None:
        while sum(each.speculative for each, _, _ in self._queued) < _MOST_QUEUED_GUESSES and not self._closed:
            if (transfer := self._scheduler.next_transfer()) is None:
                return
            self._queued.append((transfer, self._slots.fill(transfer, overlap=True), perf_counter()))
            if not self._busy:
                self._busy = True
                self._handed.put(transfer)

    def _copy_until_idle(self, transfer: Transfer | None) -> None:
        ended_s = 0.0
        is_busy = True
        while is_busy and not self._closed:
            transfer, copied, queued_s = self._queued[0]
            copied.wait()
            began_s = max(queued_s, ended_s)
            ended_s = perf_counter()
            if self._timeline:
                self._timeline.transfer(transfer, began_s, ended_s)
            with self._lock:
                self._queued.popleft()
                transfer.load.arrived = transfer.stop
                self._wake()
                self._busy = is_busy = bool(self._queued)
                if transfer.load is self._wanted or not is_busy:
                    self._progress.notify()


def open_link(scheduler: Scheduler, slots: Slots, timeline: Timeline | None) -> InlineLink:
    if not scheduler.knobs.overlaps:
        return InlineLink(scheduler, slots, timeline)
    runs_freely = slots.queues_copies and not scheduler.knobs.seconds_per_byte
    return (QueuedLink if runs_freely else BackgroundLink)(scheduler, slots, timeline)
