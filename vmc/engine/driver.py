"""What the runner needs of anything that goes step by step, such as training or an evolution."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from jaxtyping import PyTree

from vmc.engine.blocks import LogRow
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.storage.folder import RunFolder


class Logged(Protocol):
    """A driver's state. Its log has a row for each step that has been taken.

    A row is a dict of Python's own numbers, with its `step` from 1. If it has an `energy` and an
    `error`, the display shows them, with any `variance`.
    """

    @property
    def history(self) -> list[LogRow]: ...


class Progress(NamedTuple):
    """The simplest state, which a driver saves and restores by default."""

    arrays: PyTree
    history: list[LogRow]


S = TypeVar("S", bound=Logged)
# A long call makes this one now and then. It raises `Stopped` if a signal has come.
Pause = Callable[[], None]


class Driver(abc.ABC, Generic[S]):
    """The runner gives it a lock, checkpoints, signals, resuming and a display of its progress.

    end: the value of `progress_key`, in the rows of the log, at which it has finished.
    """

    name = "run"
    progress_key = "step"
    end: float

    @abc.abstractmethod
    def init(self) -> S: ...

    @abc.abstractmethod
    def step(self, state: S) -> S:
        """The state after a little more work. Its log may have grown, or have been taken back."""

    def is_finished(self, state: S) -> bool:
        return len(state.history) >= self.end

    def reviewed(self, state: S, pause: Pause) -> S:
        """The last state, after any check that is worth a checkpoint of its own."""
        return state

    def result(self, state: S, pause: Pause, resumed_from: list[int]) -> Any:
        """What the caller gets, and `write_result` saves."""
        return state

    def write_result(self, folder: RunFolder, result: Any) -> None:
        """By default the last checkpoint is all there is."""

    def save(self, folder: RunFolder, state: Any) -> None:
        record = {"history": state.history}
        folder.save_checkpoint(len(state.history), encode({"": state.arrays}, record))

    def restored(self, checkpoint: Checkpoint) -> Any:
        first: Any = self.init()
        return Progress(checkpoint.restored(first.arrays), checkpoint.record["history"])

    def is_before_a_wait(self, state: S) -> bool:
        """Whether the next step may take too long for a signal to wait."""
        return False

    def position(self, state: S) -> str:
        return f"step {len(state.history)}"

    def introduction(self, state: S) -> list[str]:
        """The lines before the display."""
        return []

    def news(self, before: S, after: S) -> str | None:
        """A line for a step that has changed the pace of those to come."""
        return None

    def is_shown(self, row: LogRow) -> bool:
        return True


# It gets the states around a step, and its new rows of the log. True ends the run there.
Listener = Callable[[Any, Any, list[LogRow]], bool | None]


def drive(driver: Driver[S], state: S, listeners: Sequence[Listener] = ()) -> S:
    """The state after all the steps that are left."""
    while not driver.is_finished(state):
        before, state = state, driver.step(state)
        rows = state.history[len(before.history) :]
        answers = [listener(before, state, rows) for listener in listeners]
        if any(answers):
            break
    return state
