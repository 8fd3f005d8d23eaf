"""Harness's launcher. Every Hydra program imports this file, so it imports harness only when it runs."""

from collections.abc import Sequence

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class WorkersLauncher(Launcher):
    """Runs all jobs' points on this machine, in one pool of warm workers."""

    def __init__(self) -> None:
        pass

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from harness.commands.hydra.jobs import run_jobs

        run_jobs(job_overrides, self._config)
        return [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]


_STORE = ConfigStore.instance()
_STORE.store(
    "harness",
    # Harness plans the sweep itself, so Hydra never builds this. Slurm's arrays hold 1,001 jobs by default.
    {"_target_": "harness.launch.rounds.run_rounds", "max_jobs": 1000, "params": None},
    group="hydra/sweeper",
    provider="harness",
)
_STORE.store("workers", {"_target_": f"{__name__}.WorkersLauncher"}, group="hydra/launcher", provider="harness")
