"""Hands jobs to a launcher that runs them elsewhere, and reports each point as its folder shows it ending."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher

from harness.core.errors import UserError
from harness.launch.progress import Progress
from harness.launch.queue import Queue

_POLL_S = 3.0
_GOING_ON = "submitted jobs go on: follow them with `harness status`, or cancel them (on Slurm, `scancel -n harness`)"


def launch_elsewhere(launcher: Launcher, jobs: list[list[str]], queue: Queue, logs: str) -> None:
    print(f"submitting {len(jobs)} job{'s' * (len(jobs) != 1)}, with logs under {logs}", file=sys.stderr)
    try:
        with _watching(queue):
            returns = launcher.launch(jobs, initial_job_idx=0)
    except KeyboardInterrupt:
        print(_GOING_ON, file=sys.stderr)
        raise
    except Exception as error:  # each launcher has errors of its own, for a refused submission or a lost job
        raise UserError(f"the launcher stopped: {_first_lines(error)}; any other {_GOING_ON}") from error
    for returned in returns:
        if returned.status is JobStatus.FAILED:
            print(f"a job stopped early: {_first_lines(returned._return_value)}", file=sys.stderr)


@contextmanager
def _watching(queue: Queue) -> Iterator[None]:
    over = threading.Event()

    def watch() -> None:
        waiting, last_look = {task.id: task for task in queue}, False
        with Progress(len(waiting)) as progress:
            while waiting and not last_look:
                last_look = over.wait(_POLL_S)
                for task in list(waiting.values()):
                    if (outcome := queue.outcome(task)) is not None:
                        progress.ended_elsewhere(waiting.pop(task.id), outcome, queue.folder(task.id).path)
                progress.tick()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _first_lines(error: BaseException) -> str:
    return " ".join(str(error).strip().splitlines()[:2])
