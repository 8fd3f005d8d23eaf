"""The worker process: it runs the points that it is sent, and keeps its model loaded between them.

It writes only the text log. Its parent stores each message and then answers, so that no write overlaps a timed batch.
"""

import faulthandler
import gc
import json
import os
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.core.errors import UserError
from harness.core.records import LOG_FILE, Outcome
from harness.launch.environment import can_continue, describe_environment
from harness.launch.frozen_cache import FrozenModelCache
from harness.plan.points import restore_point, stand_in_labels
from harness.runner.job import Job, ModelCache
from harness.store.writing import PointWriter


def serve(parent: Connection, models: ModelCache, artifacts: Path) -> None:
    while True:
        task = json.loads(parent.recv_bytes())
        folder = PointWriter(Path(task["folder"]))
        try:
            _log_to(folder.path / LOG_FILE)
            outcome = _run(Job(restore_point(folder.path.name, task["config"]), models, artifacts), folder, parent)
            _tell(parent, outcome=asdict(outcome))
        except Exception as error:
            trace = traceback.format_exc()
            try:
                print(trace, file=sys.stderr, flush=True)
            finally:
                _tell(parent, outcome=asdict(Outcome("failed", _one_line(error), trace)))
            return
        gc.collect()


def _run(job: Job, folder: PointWriter, parent: Connection) -> Outcome:
    point = job.point
    total = job.total if stand_in_labels(point.methods) is None else None  # a foreign file's length is not known
    environment = describe_environment(point, total)
    sound, stored = folder.resumable()
    start = job.restart_index(sound) if total and can_continue(stored, environment) else 0
    print(f"{environment.details['started']} on {environment.hardware}: from record {start}")
    _tell(parent, environment=asdict(environment), start=start)
    made = start
    for records in job.records(start):
        _tell(parent, records=[json.dumps(vars(record), separators=(",", ":")) for record in records])
        made += len(records)
    if total is not None and made != total:
        raise RuntimeError(f"the point made {made} records, not {total}")
    return Outcome("ok", figures=job.figures)


def _tell(parent: Connection, **message: Any) -> None:
    parent.send_bytes(json.dumps(message).encode())
    if "outcome" not in message:
        parent.recv_bytes()


def _one_line(error: Exception) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return first if isinstance(error, UserError) else f"{type(error).__name__}: {first}".rstrip(": ")


def _log_to(path: Path) -> None:
    """By descriptor, so that native code's output and a crash's stack land there too."""
    with path.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())


def _end_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, so the read returns when the parent is gone, however it went."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    channel, lifeline, artifacts = sys.argv[1:4]
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # prints the stack of a hung worker, then ends it
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning before a requeue is for the parent
    os.set_inheritable(int(channel), False)
    threading.Thread(target=_end_with_parent, args=(int(lifeline),), daemon=True).start()
    serve(Connection(int(channel)), FrozenModelCache(spread="--spread" in sys.argv[4:]), Path(artifacts))


if __name__ == "__main__":
    main()
