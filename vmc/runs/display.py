"""Showing a run: a live bar on a terminal or in a notebook, plain lines, and TensorBoard's log."""

import contextlib
import datetime
import math
import os
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from vmc.engine.blocks import LogRow
from vmc.engine.driver import Driver, Listener, Logged
from vmc.support import activity
from vmc.support.extras import need_extra
from vmc.support.formatting import with_error

PLAIN_LINES = 10
# Shorter than the silence that `activity` breaks, so that a step's line comes first.
SECONDS_PER_LINE = 15.0
# An evolution's first steps can be so short that the estimate passes any date.
LONGEST_WAIT = 10**7


@contextlib.contextmanager
def step_display(driver: Driver) -> Iterator[Listener]:
    """Yield the listener that shows the driver's news and its latest step."""
    if activity.notebook_bar() or not Console().is_interactive:
        yield _Display(driver, live=None).listen
        return
    with Live(Text("compiling…"), console=Console(), auto_refresh=False) as live:
        live.refresh()
        yield _Display(driver, live).listen


class _Display:
    """key: the entry of a row that runs up to `total`, which for an evolution is the time."""

    def __init__(self, driver: Driver, live: Live | None) -> None:
        self.total, self.key = driver.end, driver.progress_key
        self._driver, self._live = driver, live
        self._first: tuple[float, float] | None = None
        self._shown_part, self._shown_at = -1, 0.0

    def listen(self, before: Logged, after: Logged, rows: list[LogRow]) -> None:
        if news := self._driver.news(before, after):
            self._first, self.total = None, self._driver.end  # The pace has changed.
            print(news, file=sys.stderr if news.startswith("warning:") else sys.stdout, flush=True)
        if rows and self._driver.is_shown(rows[-1]):
            self._show(rows[-1])

    def _show(self, row: LogRow) -> None:
        done, line = row[self.key], self._describe(row)
        part = PLAIN_LINES * done // self.total
        if bar := activity.notebook_bar():
            bar.show(line, done / self.total)
        elif self._live:
            content = Group(ProgressBar(self.total, done, width=76), Text(line))
            self._live.update(content, refresh=True)
            activity.spoke()
        elif part > self._shown_part or time.monotonic() > self._shown_at + SECONDS_PER_LINE:
            print(line, flush=True)
            activity.spoke()
            self._shown_part, self._shown_at = part, time.monotonic()

    def _describe(self, row: LogRow) -> str:
        """The time left is at the pace of this stage, after the block that compiles it."""
        done, now = row[self.key], time.monotonic()
        self._first = self._first or (done, now)
        places = {"step": f"step {done}/{self.total}", "percent": f"{done}%"}
        parts = [places.get(self.key, f"t {done:.4g}/{self.total:g}")]
        has_energy = row.keys() >= {"energy", "error"}
        if has_energy and None in (row["energy"], row.get("variance", 0)):
            parts.append("energy not finite")
        elif has_energy:
            parts.append(f"E {with_error(row['energy'], row['error'] or 0)}")
            if (shown := "residual" if "residual" in row else "variance") in row:
                parts.append(f"{shown} {row[shown]:.2g}")
        if row.get("acceptance") is not None:
            parts.append(f"acceptance {row['acceptance']:.0%}")
        if self._first[0] < done < self.total:
            left = (now - self._first[1]) * (self.total - done) / (done - self._first[0])
            parts.append(f"{datetime.timedelta(seconds=math.ceil(min(left, LONGEST_WAIT)))} left")
        return "  ".join(parts)


@contextlib.contextmanager
def tensorboard_log(folder: str | os.PathLike[str], steps_done: int) -> Iterator[Listener]:
    """Yield the listener that writes each number of the log's new rows."""
    need_extra("tensorboardX", "tensorboard", "A TensorBoard log")
    from tensorboardX import SummaryWriter

    def write(before: Logged, after: Logged, rows: list[LogRow]) -> None:
        for row in rows:
            for name in ("energy", "error", "variance", "acceptance", "time", "residual"):
                if row.get(name) is not None:
                    writer.add_scalar(name, row[name], row["step"])

    # Steps that a killed run logged after its last checkpoint are taken back.
    with SummaryWriter(str(folder), purge_step=steps_done + 1, flush_secs=10) as writer:
        yield write
