"""A live progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from vmc.engine.blocks import LogRow
from vmc.support import activity
from vmc.support.formatting import with_error

PLAIN_LINES = 10
# Shorter than the silence that `activity` breaks, so that a step's line comes first.
SECONDS_PER_LINE = 15.0
# An evolution's first steps can be so short that the estimate passes any date.
LONGEST_WAIT = 10**7


class Display(NamedTuple):
    """show: draws the latest row of the log. restart_clock: is for when the pace has changed."""

    show: Callable[[LogRow], None]
    restart_clock: Callable[[], None]


@contextlib.contextmanager
def step_display(total: float, key: str = "step") -> Iterator[Display]:
    """key: the entry of a row that runs up to `total`, which for an evolution is the time."""
    clock = _Clock(total, key)
    if bar := activity.notebook_bar():
        yield Display(lambda row: bar.show(clock.describe(row), row[key] / total), clock.restart)
        return
    with _live_bar(clock) if Console().is_interactive else _plain_lines(clock) as show:
        yield Display(show, clock.restart)


class _Clock:
    """Estimates the time left at the pace of this stage, after the block that compiles it."""

    def __init__(self, total: float, key: str) -> None:
        self.total, self.key = total, key
        self._first: tuple[float, float] | None = None

    def restart(self) -> None:
        self._first = None

    def describe(self, row: LogRow) -> str:
        done, now = row[self.key], time.monotonic()
        self._first = self._first or (done, now)
        parts = [
            f"step {done}/{self.total}" if self.key == "step" else f"t {done:.4g}/{self.total:g}"
        ]
        if "energy" in row and None in (row["energy"], row["variance"]):
            parts.append("energy not finite")
        elif "energy" in row:
            parts.append(f"E {with_error(row['energy'], row['error'] or 0)}")
            shown = "residual" if "residual" in row else "variance"
            parts.append(f"{shown} {row[shown]:.2g}")
        if row.get("acceptance") is not None:
            parts.append(f"acceptance {row['acceptance']:.0%}")
        if self._first[0] < done < self.total:
            left = (now - self._first[1]) * (self.total - done) / (done - self._first[0])
            parts.append(f"{datetime.timedelta(seconds=math.ceil(min(left, LONGEST_WAIT)))} left")
        return "  ".join(parts)


@contextlib.contextmanager
def _live_bar(clock: _Clock) -> Iterator[Callable[[LogRow], None]]:
    with Live(Text("compiling…"), console=Console(), auto_refresh=False) as live:
        live.refresh()

        def draw(row: LogRow) -> None:
            bar = ProgressBar(clock.total, row[clock.key], width=76)
            live.update(Group(bar, Text(clock.describe(row))), refresh=True)
            activity.spoke()

        yield draw


@contextlib.contextmanager
def _plain_lines(clock: _Clock) -> Iterator[Callable[[LogRow], None]]:
    shown_part, shown_at = -1, 0.0

    def draw(row: LogRow) -> None:
        nonlocal shown_part, shown_at
        part, line = PLAIN_LINES * row[clock.key] // clock.total, clock.describe(row)
        if part > shown_part or time.monotonic() > shown_at + SECONDS_PER_LINE:
            print(line, flush=True)
            activity.spoke()
            shown_part, shown_at = part, time.monotonic()

    yield draw
