"""A live progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ansatz.model import split_sign_rule
from vmc.job import Job
from vmc.result import with_error

Rows = list[dict[str, Any]]

PLAIN_LINES = 10
LONGEST_SILENCE = 60.0


@contextlib.contextmanager
def progress_display(job: Job, enabled: bool) -> Iterator[Callable[[Rows], None]]:
    """Yield the function that shows each block of steps."""
    if not enabled:
        yield lambda rows: None
        return
    print(_heading(job), flush=True)
    clock, console = _Clock(job.steps), Console()
    if not console.is_interactive:
        yield _plain_lines(clock)
        return
    with Live(Text("compiling…"), console=console, auto_refresh=False) as live:
        live.refresh()

        def show(rows: Rows) -> None:
            done = rows[-1]["step"]
            line = Text(clock.describe(rows[-1]))
            live.update(Group(ProgressBar(job.steps, done, width=76), line), refresh=True)

        yield show


def _heading(job: Job) -> str:
    network, angles = split_sign_rule(job.model)
    name = getattr(network, "__name__", type(network).__name__)
    terms = "states summed exactly" if job.plan.source.is_exact else "samples per step"
    return (
        f"{job.hamiltonian.space}: {job.hamiltonian.space.dimension_text} states\n"
        f"{name} with {job.parameter_count:,} parameters and {'a' if angles else 'no'} sign rule, "
        f"{job.sampling.samples:,} {terms}, on {job.plan.mesh.size} {jax.default_backend()}"
    )


class _Clock:
    """Estimates the time left from the steps after the first block, which includes compiling."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._first: tuple[int, float] | None = None

    def describe(self, row: dict[str, Any]) -> str:
        step, now = row["step"], time.monotonic()
        self._first = self._first or (step, now)
        parts = [f"step {step}/{self.steps}"]
        if row["energy"] is None or row["variance"] is None:
            parts.append("energy not finite")
        else:
            parts.append(f"E {with_error(row['energy'], row['error'] or 0)}")
            parts.append(f"variance {row['variance']:.2g}")
        if row["acceptance"] is not None:
            parts.append(f"acceptance {row['acceptance']:.0%}")
        if self._first[0] < step < self.steps:
            left = (now - self._first[1]) * (self.steps - step) / (step - self._first[0])
            parts.append(f"{datetime.timedelta(seconds=math.ceil(left))} left")
        return "  ".join(parts)


def _plain_lines(clock: _Clock) -> Callable[[Rows], None]:
    shown_part, shown_at = -1, 0.0

    def show(rows: Rows) -> None:
        nonlocal shown_part, shown_at
        part = PLAIN_LINES * rows[-1]["step"] // clock.steps
        if part > shown_part or time.monotonic() > shown_at + LONGEST_SILENCE:
            print(clock.describe(rows[-1]), flush=True)
            shown_part, shown_at = part, time.monotonic()

    return show
