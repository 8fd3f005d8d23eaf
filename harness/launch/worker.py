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
from contextlib import closing
from dataclasses import asdict
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.core.errors import UserError
from harness.core.records import Environment, Outcome
from harness.launch.environment import can_continue, describe_environment
from harness.launch.frozen_cache import FrozenModelCache
from harness.plan.points import restore_point, stand_in_labels
from harness.runner.batches import Supervision
from harness.runner.drift import DriftGuard
from harness.runner.failures import exceeds, require_few_failed
from harness.runner.job import Job
from harness.runner.model_cache import ModelCache
from harness.store.encoding import encode
from harness.store.writing import PointWriter


def serve(parent: Connection, models: ModelCache, artifacts: Path) -> None:
    guard_for = cache(DriftGuard)
    while True:
        task = json.loads(parent.recv_bytes())
        folder = PointWriter(Path(task["folder"]))
        supervision = Supervision(guard_for(task["patience"]), lambda batch: _tell(parent, batch=batch), task["fatal"])
        # Bad input, such as a hook's wrong result, is refused in good order. Any other error may leave the model or
        # its device in any state.
        reusable = True
        try:
            _log_to(folder)
            point = restore_point(folder.path.name, task["config"])
            outcome = _run(Job(point, models, artifacts, supervision), folder, parent, task["max_failed"])
        except Exception as error:
            outcome, reusable = (
                Outcome("failed", _one_line(error), traceback.format_exc()),
                isinstance(error, UserError),
            )
        try:
            if outcome.traceback:
                print(outcome.traceback, file=sys.stderr, flush=True)
        finally:
            _tell(parent, outcome=asdict(outcome), reusable=reusable)
        if not reusable:
            return
        gc.collect()


def _run(job: Job, folder: PointWriter, parent: Connection, max_failed: float) -> Outcome:
    if stand_in_labels(job.point.methods) is None:
        total, environment = job.total, describe_environment(job.point, job.total, job.answer_tokens)
    else:  # a foreign file's length is not known
        total, environment = None, describe_environment(job.point, None, None)
    kept = _kept_records(job, folder, environment, max_failed) if total else []
    made, errors = len(kept), [record.get("error") or "" for record in kept if record.get("status") == "failed"]
    print(f"{environment.details['started']} on {environment.hardware}: from record {made}")
    _tell(parent, environment=asdict(environment), start=made)
    with closing(job.records(made)) as batches:
        for records in batches:
            _tell(parent, records=list(map(encode, records)))
            made += len(records)
            errors += [record.error or "" for record in records if record.status == "failed"]
            if total:
                require_few_failed(errors, total, max_failed)
    if total is not None and made != total:
        raise RuntimeError(f"the point made {made} records, not {total}")
    outcome = Outcome("ok", figures=job.figures)
    encode(outcome)  # a metric that cannot be stored should fail this point, not the sweep
    return outcome


def _kept_records(job: Job, folder: PointWriter, now: Environment, max_failed: float) -> list[dict[str, Any]]:
    """The stored records from which the point can go on as if it had never stopped."""
    stored = folder.read()
    if not can_continue(stored.environment, now):
        return []
    records = stored.records[: job.count_in_order(stored.records)]
    failed = [place for place, record in enumerate(records) if record.get("status") == "failed"]
    if failed and exceeds(len(failed), job.total, max_failed):  # they failed the point, so they get another try
        records = records[: failed[0]]
    return records[: job.restart_index(len(records))]


def _tell(parent: Connection, **message: Any) -> None:
    parent.send_bytes(json.dumps(message).encode())
    if "outcome" not in message:
        parent.recv_bytes()


def _one_line(error: Exception) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    return first if isinstance(error, UserError) else f"{type(error).__name__}: {first}".rstrip(": ")


def _log_to(folder: PointWriter) -> None:
    """By descriptor, so that native code's output and a crash's stack land there too."""
    with folder.open_log() as log:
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
