"""Runs on this machine: a process for each GPU or core, which keeps what it has compiled."""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from vmc.support.blas import ONE_ACCELERATE_THREAD
from vmc.support.errors import Stopped
from vmc.support.signals import StopRequest, catching_signals
from vmc.sweeps.records import mark_failed
from vmc.sweeps.worker import Machine, Task, carry_out

SPAWN = multiprocessing.get_context("spawn")
BYTES_PER_WORKER = 2 * 10**9
POLL_SECONDS = 0.5


@dataclasses.dataclass
class _Worker:
    """task: what is left of it, the first run being under way."""

    process: Any
    line: Connection
    task: Task


class Local:
    def __init__(self, workers: int | None, machine: Machine, runs: int, stop: StopRequest) -> None:
        self._cores = sorted(_affinity() or range(os.cpu_count() or 1))
        fitting, gpus = max(machine.memory // BYTES_PER_WORKER, 1), machine.gpus
        self.slots = min(workers or gpus or min(machine.cores, fitting), max(runs, 1))
        self._card_share = machine.card_share
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = visible.split(",")[:gpus] if visible else list(map(str, range(gpus)))
        self._workers: dict[int, _Worker] = {}
        self._queue: collections.deque[Task] = collections.deque()
        self._stop = stop

    def submit(self, tasks: list[Task]) -> None:
        self._queue += tasks
        for slot in range(self.slots):
            if self._queue and not (slot in self._workers and self._workers[slot].task):
                worker = self._workers[slot] = self._workers.get(slot) or self._started(slot)
                worker.task = list(self._queue.popleft())
                _send(worker)

    def busy(self) -> set[str]:
        lines = [worker.line for worker in self._workers.values() if worker.task]
        ready = wait(lines, POLL_SECONDS) if lines else []
        for slot, worker in list(self._workers.items()):
            if worker.line in ready and not self._stop.number:
                self._collect(slot, worker)
        self.submit([])
        tasks = [*self._queue, *(worker.task for worker in self._workers.values())]
        return {assignment.path.name for task in tasks for assignment in task}

    def _collect(self, slot: int, worker: _Worker) -> None:
        done = worker.task.pop(0)
        try:
            worker.line.recv()
            _send(worker)
        except (EOFError, OSError):
            self._workers.pop(slot).process.join()
            code = worker.process.exitcode
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            mark_failed(done.path, f"Its process {how}. If memory ran out, use fewer workers.")
            self._queue.extendleft([worker.task] if worker.task else [])

    def close(self) -> None:
        """Runs under way save and stop."""
        for worker in self._workers.values():
            worker.line.close()
            if worker.task:  # Only a signal reaches one that is deep in a step.
                worker.process.terminate()
        for worker in self._workers.values():
            worker.process.join()

    def environment(self, slot: int) -> dict[str, str]:
        """A worker's card, and its part of the memory, by which it sizes its chunks."""
        if not self._gpus:
            return {}
        card = slot % len(self._gpus)
        sharing = len(range(card, self.slots, len(self._gpus)))
        # JAX refuses both names at once.
        older = "XLA_PYTHON_CLIENT_MEM_FRACTION"
        share = older if older in os.environ else "XLA_CLIENT_MEM_FRACTION"
        return {"CUDA_VISIBLE_DEVICES": self._gpus[card], share: str(self._card_share / sharing)}

    def _started(self, slot: int) -> _Worker:
        cores = self._cores[slot % len(self._cores) :: self.slots]
        ours, theirs = SPAWN.Pipe()
        process = SPAWN.Process(target=_serve, args=(theirs,))
        with bequeathing(self.environment(slot), cores):
            process.start()
        theirs.close()
        return _Worker(process, ours, [])


@contextlib.contextmanager
def bequeathing(environment: dict[str, str], cores: list[int] | None = None) -> Iterator[None]:
    """A process that starts meanwhile is born with these variables and cores.

    It could not set them itself: it first imports the user's script, which may start JAX.
    """
    environment = ONE_ACCELERATE_THREAD | environment
    before, own_cores = {name: os.environ.get(name) for name in environment}, _affinity()
    try:
        os.environ.update(environment)
        if cores and own_cores:
            os.sched_setaffinity(0, cores)
        yield
    finally:
        if cores and own_cores:
            os.sched_setaffinity(0, own_cores)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _send(worker: _Worker) -> None:
    with contextlib.suppress(BrokenPipeError):  # The next wait finds that it has died.
        if worker.task:
            worker.line.send(worker.task[0])


def _serve(line: Connection) -> None:
    """During a run the line has something to read only if the sweep has closed it, or died."""
    with catching_signals() as stop, contextlib.suppress(EOFError, OSError, Stopped):
        while True:
            carry_out(line.recv(), lambda: bool(stop.number) or line.poll())
            line.send(None)
