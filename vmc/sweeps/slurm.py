"""Runs as Slurm job arrays, through submitit."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import submitit

from vmc.storage.file_shapes import Jobs
from vmc.storage.folder import read_json, write_json
from vmc.support.errors import InputError, Stopped
from vmc.support.signals import StopRequest, catching_signals
from vmc.sweeps.plan import Slurm
from vmc.sweeps.records import FAILURE, SweepFolder, mark_failed, standing
from vmc.sweeps.worker import Task, carry_out

LOGS, JOBS = "slurm", "jobs.json"
LARGEST_ARRAY = 1000
MOST_TIMEOUTS = 100
DEFAULT_SLOTS = 16
TIME_LIMIT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
SHORTEST_POLL, LONGEST_POLL, POLL_SHARE = 1.0, 30.0, 0.05
# A job's own variables, and those among them that say how to reach Slurm at all.
OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


def check_usable(out: Path) -> None:
    if not shutil.which("sbatch"):
        raise InputError(
            "[sweep.slurm] needs Slurm, and sbatch is not on the PATH. Run this on a login node, "
            "or remove the table to run on this machine."
        )
    if re.search(r"[%\\\x00-\x1f]", str(out)):
        raise InputError(
            f"Slurm misreads the path {str(out)!r}. Choose an --out with no %, backslash or line "
            "break."
        )


def _requeue(number: int) -> None:
    """For a job that is told of its time limit in the middle of a long step."""
    if number in TIME_LIMIT_SIGNALS:
        subprocess.run(["scontrol", "requeue", submitit.JobEnvironment().job_id], timeout=5)


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """New jobs inherit the environment, and their `srun` would take this job's size for theirs."""
    names = [name for name in os.environ if name.startswith(OF_A_JOB)]
    own = [name for name in names if not name.startswith(OF_THE_CLUSTER)]
    hidden = {name: os.environ.pop(name) for name in own} if "SLURM_JOB_ID" in names else {}
    try:
        yield
    finally:
        os.environ.update(hidden)


class _Job(submitit.helpers.Checkpointable):
    """Requeued, it starts over, and so resumes the run that it had reached."""

    def __call__(self, task: Task) -> None:
        with catching_signals(before_leaving=_requeue) as stop:
            try:
                for assignment in task:
                    if not (assignment.path / FAILURE).exists():
                        carry_out(assignment, lambda: bool(stop.number))
                return
            except Stopped:
                pass
        # After SIGTERM Slurm decides: it requeues a preempted job, and not a cancelled one.
        if stop.number in TIME_LIMIT_SIGNALS:
            signal.raise_signal(signal.SIGUSR2)  # submitit's handler is back, and requeues.
        sys.exit(75)


class Cluster:
    """Job numbers are kept on disk, so that a sweep run again submits nothing twice."""

    def __init__(
        self, folder: SweepFolder, settings: Slurm, workers: int | None, stop: StopRequest
    ) -> None:
        self.slots, self._folder, self._stop = workers or DEFAULT_SLOTS, folder, stop
        self._runs_per_job, self._listing = settings.runs_per_job, folder.path / LOGS / JOBS
        self._jobs: dict[str, list[str]] = {}
        if self._listing.exists():
            cure = "Wait until squeue lists none of this sweep's jobs, then delete it."
            self._jobs = read_json(self._listing, Jobs, cure)
        self._workers = workers
        self._options = {"requeue": True, "ntasks": 1, **settings.options}
        self._started, self._due = time.monotonic(), 0.0
        self._executor = submitit.SlurmExecutor(folder.path / LOGS, max_num_timeout=MOST_TIMEOUTS)
        self._executor.update_parameters(
            job_name=folder.path.name,
            partition=settings.partition,
            time=settings.minutes,
            gpus_per_node=settings.gpus or None,
            cpus_per_task=settings.cpus,
            mem=settings.memory,
            setup=settings.setup,
            signal_delay_s=min(settings.notice, 15 * settings.minutes),  # A quarter, in seconds.
            array_parallelism=workers or LARGEST_ARRAY,
            stderr_to_stdout=True,
        )

    def submit(self, tasks: list[Task]) -> None:
        bundles: list[Task] = []
        for task in tasks:
            if not bundles or len(bundles[-1]) >= self._runs_per_job:
                bundles.append([])
            bundles[-1] += task
        for start in range(0, len(bundles), LARGEST_ARRAY):
            array = bundles[start : start + LARGEST_ARRAY]
            options = self._options | self._dependency(len(array))
            self._executor.update_parameters(additional_parameters=options)
            try:
                with _outside_any_job():
                    jobs = self._executor.map_array(_Job(), array)
            except submitit.core.utils.FailedJobError as error:
                raise InputError(
                    f"Slurm refused the jobs. Correct [sweep.slurm]: {error}"
                ) from None
            for job, task in zip(jobs, array, strict=True):
                self._jobs[job.job_id] = [assignment.path.name for assignment in task]
            write_json(self._listing, self._jobs)
            print(f"submitted as Slurm job {jobs[0].job_id.split('_')[0]}", flush=True)

    def _dependency(self, new_jobs: int) -> dict[str, str]:
        """Slurm limits each array by itself, so one too many waits for the earlier ones to end."""
        if not (self._workers and self._jobs) or len(self._jobs) + new_jobs <= self._workers:
            return {}
        arrays = sorted({job.split("_")[0] for job in self._jobs})
        conditions = [self._options.get("dependency"), ":".join(["afterany", *arrays])]
        return {"dependency": ",".join(map(str, filter(None, conditions)))}

    def busy(self) -> set[str]:
        while self._jobs and time.monotonic() < self._due and not self._stop.number:
            time.sleep(0.1)
        if self._jobs:
            self._forget_ended()
        return {name for names in self._jobs.values() for name in names}

    def _forget_ended(self) -> None:
        """submitit asks sacct, which not every cluster has."""
        command = ["squeue", "--all", "--array", "--noheader", "--format=%i"]
        command.append(f"--user={os.getuid()}")
        if clusters := self._options.get("clusters") or os.environ.get("SBATCH_CLUSTERS"):
            command.append(f"--clusters={clusters}")
        # A user's own filters would hide jobs that are alive.
        unfiltered = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}
        queue = subprocess.run(command, capture_output=True, env=unfiltered)
        now = time.monotonic()
        self._due = now + min(max(POLL_SHARE * (now - self._started), SHORTEST_POLL), LONGEST_POLL)
        if queue.returncode:  # A busy controller often fails to answer.
            print(f"warning: {queue.stderr.decode(errors='replace').strip()}", file=sys.stderr)
            return
        for job in self._jobs.keys() - queue.stdout.decode().split():
            for path in map(self._folder.run, self._jobs.pop(job)):
                if standing(path).state in ("waiting", "stopped", "running"):
                    log = f"{LOGS}/{job}_0_log.out"
                    mark_failed(path, f"Slurm job {job} ended before this run did. See {log}.")
            write_json(self._listing, self._jobs)

    def close(self) -> None:
        """The jobs go on."""
