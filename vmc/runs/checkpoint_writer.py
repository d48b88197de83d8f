"""Keeping a folder's log and checkpoints up with its run, and stopping when asked."""

import time
from collections.abc import Callable

from vmc.engine.blocks import LogRow
from vmc.engine.driver import Driver, Logged
from vmc.storage.folder import RunFolder
from vmc.support.errors import Stopped
from vmc.support.processes import by_leader, largest
from vmc.support.signals import GRACE

# Seconds between checkpoints: this share of the time so far, within these bounds.
SHORTEST_GAP, LONGEST_GAP, SHARE_AT_RISK = 2.0, 60.0, 0.1
LARGEST_SAVING_SHARE = 0.01
# A step is saved by itself only if it takes this many times as long as saving does.
SLOW_IN_SAVES = 10


class CheckpointWriter:
    """Saves a run at once, and from then on as its `record` is called.

    save_every: the seconds between checkpoints, or None to let them follow the run's length.
    """

    def __init__(
        self,
        folder: RunFolder,
        driver: Driver,
        run: Logged,
        should_stop: Callable[[], bool],
        save_every: float | None,
    ) -> None:
        self._folder, self._driver = folder, driver
        self._should_stop, self._save_every = should_stop, save_every
        self._started = self._last_block = time.monotonic()
        by_leader(lambda: folder.write_log(run.history, append=False))
        self.save(run)

    def record(self, before: Logged, run: Logged, rows: list[LogRow]) -> None:
        """The `Listener` that logs a block, and saves if that is due."""
        if rows:
            by_leader(lambda: self._folder.write_log(rows, append=True))
        elif len(run.history) < len(before.history):  # It has rolled back.
            by_leader(lambda: self._folder.write_log(run.history, append=False))
        # A signal does not wait for a slow step, nor for the next stage to compile.
        block_seconds = time.monotonic() - self._last_block
        is_slow = block_seconds > max(GRACE / 3, SLOW_IN_SAVES * self._saving_seconds)
        is_exposed = is_slow or self._driver.is_before_a_wait(run)
        is_due = time.monotonic() >= self._due or (is_exposed and self._save_every is None)
        if largest(is_due or self._should_stop()):
            self.save(run)
            self.stop_if_asked()
        self._last_block = time.monotonic()

    def save(self, run: Logged) -> None:
        before, self._saved_step = time.monotonic(), len(run.history)
        by_leader(lambda: self._driver.save(self._folder, run))
        now = time.monotonic()
        self._saving_seconds = now - before
        gap = min(max(SHARE_AT_RISK * (now - self._started), SHORTEST_GAP), LONGEST_GAP)
        gap = max(gap, self._saving_seconds / LARGEST_SAVING_SHARE)
        self._due: float = now + (gap if self._save_every is None else self._save_every)

    def stop_if_asked(self) -> None:
        """Raise `Stopped` if a signal has come. Call it only while the checkpoint is current."""
        if largest(self._should_stop()):
            raise Stopped(f"Saved at step {self._saved_step}. Run the same command to go on.")
