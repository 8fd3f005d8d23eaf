"""Other people's work on the machine: busy processes that come and go."""

import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SPELL_S = (1.0, 8.0)


@contextmanager
def other_work(seed: int = 0) -> Iterator[None]:
    """Busy and quiet spells of 1 to 8 s in turn, busy first. A busy one occupies from one core to all of them."""
    cores, began = len(os.sched_getaffinity(0)), time.time()
    processes = [
        multiprocessing.Process(target=_come_and_go, args=(rank, cores, seed, began), daemon=True)
        for rank in range(cores)
    ]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def _come_and_go(rank: int, cores: int, seed: int, at: float) -> None:
    schedule, parent = random.Random(seed), os.getppid()
    while os.getppid() == parent:
        takes_part = rank < schedule.randint(1, cores)
        at += schedule.uniform(*_SPELL_S)
        while takes_part and time.time() < at:
            pass
        at += schedule.uniform(*_SPELL_S)
        time.sleep(max(at - time.time(), 0))
