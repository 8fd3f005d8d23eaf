"""The ordering that a GPU needs, on a stand-in whose copies and kernels are only queued, and run late."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from types import SimpleNamespace

import pytest
import torch

from harness.engine import Device
from methods.expert_cache import ExpertCache
from methods.expert_cache.runtime.cache import CacheRuntime
from tests.methods.expert_cache.support import on_demand


class Stream:
    """Runs what is queued in order, each after a random delay."""

    def __init__(self, seed, most_delay_s):
        self._worker, self._chance, self._most_delay_s = ThreadPoolExecutor(1), random.Random(seed), most_delay_s

    def queue(self, work):
        self._worker.submit(time.sleep, self._chance.random() * self._most_delay_s)
        self._worker.submit(work)

    def fence(self):
        return SimpleNamespace(wait=self._worker.submit(lambda: None).result)


class LateDevice(Device):
    def __init__(self, fault=None, queues=True):
        super().__init__("cpu")
        self.queues = queues
        self.compute, self._copies, self._fault = (
            Stream(0, 4e-3 if fault == "no hold" else 1e-3),
            Stream(1, 2e-4),
            fault,
        )

    def fence(self):
        return self.compute.fence()

    def copy_lane(self):
        return self

    def copy(self, target, source, after):
        if self._fault != "no hold":
            self._copies.queue(after.wait)
        self._copies.queue(lambda: target.fill_(torch.nan))
        self._copies.queue(lambda: target.copy_(source))
        return SimpleNamespace(wait=lambda: None) if self._fault == "no wait" else self._copies.fence()


def reads(engine, resident, knobs, device):
    """For each kernel, whether its slot held the right weights when it came to run."""
    engine, found, chance = copy(engine), [], random.Random(0)
    engine.device = device
    runtime = CacheRuntime(engine, knobs)
    for _ in range(8):
        runtime.before_pass(SimpleNamespace(stage="decode"))
        for layer, truth in enumerate(resident.expert_layers):

            def run_all(stacks, slots, truth=truth):
                def check(expert, slot):
                    found.append(
                        all(stacks[name][slot].equal(wanted) for name, wanted in truth.weights(expert).items())
                    )

                device.compute.queue(lambda: [check(*each) for each in slots.items()])

            experts = sorted(chance.sample(range(8), 3))
            runtime.run_experts(layer, SimpleNamespace(experts=experts, hidden=torch.randn(1, 32), run_all=run_all))
    runtime.end_batch()
    device.fence().wait()
    runtime.close()
    assert len(found) == 8 * 3 * 3
    return found


@pytest.mark.parametrize(
    "knobs",
    [
        ExpertCache(cache_rate=1 / 8),
        ExpertCache(cache_rate=0.25, per_layer_cache=False),
        ExpertCache(cache_rate=0.25, early_preempt=False, chunk_prefetch=False),
        on_demand(cache_rate=1 / 8),
    ],
    ids=ExpertCache.setup_label,
)
@pytest.mark.parametrize("queues", [True, False])
def test_no_kernel_reads_an_incomplete_or_overwritten_slot(offloaded, engine_for, knobs, queues):
    assert all(reads(offloaded(), engine_for("mixtral"), knobs, LateDevice(queues=queues)))


def test_all_of_a_layer_s_missing_experts_are_queued_before_the_first_has_arrived(offloaded):
    engine, queued, may_end = copy(offloaded()), [], threading.Event()
    engine.device = device = LateDevice()
    device.copy = lambda target, source, after: queued.append(source) or may_end
    runtime = CacheRuntime(engine, ExpertCache(cache_rate=0.5))
    runtime.before_pass(SimpleNamespace(stage="prefill"))
    runtime._link.route(0, [1, 4, 6], ())
    may_end.set()
    assert len(queued) == 3 * len(runtime._tier.pieces[0])
    runtime.close()


@pytest.mark.parametrize("fault", ["no hold", "no wait"])
def test_the_stand_in_shows_a_missing_fence(offloaded, engine_for, fault):
    assert not all(reads(offloaded(), engine_for("mixtral"), ExpertCache(cache_rate=1 / 8), LateDevice(fault)))
