"""Hands a sweep's missing points to the Hydra launcher that the config names."""

import sys
from dataclasses import dataclass

from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from harness.commands.hydra.errors import hydra_errors
from harness.commands.hydra.jobs import JOB_SETTINGS, make_jobs, run_job
from harness.core.errors import UserError
from harness.launch.remote import watching
from harness.plan.config import Settings
from harness.plan.devices import runs_here

_GOING_ON = "submitted jobs go on: follow them with `harness status`, or cancel them (on Slurm, `scancel -n harness`)"


@dataclass
class HydraLauncher:
    context: HydraContext
    main: DictConfig

    def __call__(self, point_ids: list[str], settings: Settings) -> None:
        for key in JOB_SETTINGS:
            self.main[key] = getattr(settings, key)
        with hydra_errors():
            launcher = Plugins.instance().instantiate_launcher(self.context, run_job, self.main)
        jobs = make_jobs(point_ids, self.main)
        if runs_here(self.main.hydra.launcher):
            for returned in launcher.launch(jobs, initial_job_idx=0):
                _ = returned.return_value  # raises what the job raised
            return
        logs = self.main.hydra.sweep.dir
        print(f"submitting {len(jobs)} job{'s' * (len(jobs) != 1)}, with logs under {logs}", file=sys.stderr)
        with watching(point_ids, settings):
            _submit(launcher, jobs)


def _submit(launcher: Launcher, jobs: list[list[str]]) -> None:
    try:
        returns = launcher.launch(jobs, initial_job_idx=0)
    except KeyboardInterrupt:
        print(_GOING_ON, file=sys.stderr)
        raise
    except Exception as error:  # each launcher has errors of its own, for a refused submission or a lost job
        raise UserError(f"the launcher stopped: {_first_lines(error)}; any other {_GOING_ON}") from error
    for returned in returns:
        if returned.status is JobStatus.FAILED:
            print(f"a job stopped early: {_first_lines(returned._return_value)}", file=sys.stderr)


def _first_lines(error: BaseException) -> str:
    return " ".join(str(error).strip().splitlines()[:2])
