"""A live progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import math
import sys
import time
from collections.abc import Callable, Iterator

import jax
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ansatz.core.wrappers import unwrap
from vmc.support import activity
from vmc.support.formatting import with_error
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.plan import Job
from vmc.training.state import Progress, Row

Rows = list[Row]

PLAIN_LINES = 10
# Shorter than the silence that `activity` breaks, so that a step's line comes first.
SECONDS_PER_LINE = 15.0


@contextlib.contextmanager
def progress_display(
    job: Job, start: Progress, enabled: bool
) -> Iterator[Callable[[Progress, Rows], None]]:
    """Yield the function that shows each block of steps."""
    if not enabled:
        yield lambda progress, rows: None
        return
    space, name, rule = job.hamiltonian.space, unwrap(job.model).network.name, job.signs.angles
    print(f"{space}: {space.dimension_text} states")
    print(f"{name} with {job.parameter_count:,} parameters and {'a' if rule else 'no'} sign rule")
    if job.starts_from_product:
        print("starting from the best product state")
    print(_heading(job, start), flush=True)
    clock, stage = _Clock(job.ends[-1]), start.stage

    def announce(progress: Progress) -> None:
        nonlocal stage
        if progress.stage != stage:
            stage = progress.stage
            clock.restart()
            print(_heading(job, progress), flush=True)

    with _live_bar(clock) if Console().is_interactive else _plain_lines(clock) as draw:

        def show(progress: Progress, rows: Rows) -> None:
            announce(progress)
            if rows:
                draw(rows[-1])
            else:
                clock.restart()
                print(f"warning: {progress.rollbacks[-1].warning}", file=sys.stderr, flush=True)

        yield show


def _heading(job: Job, progress: Progress) -> str:
    leg, stages = progress.leg, len(job.stages)
    terms = "states summed exactly" if leg.plan.source.is_exact else "samples per step"
    text = f"{leg.sampling.samples:,} {terms}, on {leg.plan.mesh.size} {jax.default_backend()}"
    if progress.sector.labels:
        text += f", in the sector {Symmetry.of(progress.sector)}"
    return f"stage {progress.stage + 1}/{stages}: {text}" if stages > 1 else text


class _Clock:
    """Estimates the time left at the pace of this stage, after the block that compiles it."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._first: tuple[int, float] | None = None

    def restart(self) -> None:
        self._first = None

    def describe(self, row: Row) -> str:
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


@contextlib.contextmanager
def _live_bar(clock: _Clock) -> Iterator[Callable[[Row], None]]:
    with Live(Text("compiling…"), console=Console(), auto_refresh=False) as live:
        live.refresh()

        def draw(row: Row) -> None:
            bar = ProgressBar(clock.steps, row["step"], width=76)
            live.update(Group(bar, Text(clock.describe(row))), refresh=True)
            activity.spoke()

        yield draw


@contextlib.contextmanager
def _plain_lines(clock: _Clock) -> Iterator[Callable[[Row], None]]:
    shown_part, shown_at = -1, 0.0

    def draw(row: Row) -> None:
        nonlocal shown_part, shown_at
        part, line = PLAIN_LINES * row["step"] // clock.steps, clock.describe(row)
        if part > shown_part or time.monotonic() > shown_at + SECONDS_PER_LINE:
            print(line, flush=True)
            activity.spoke()
            shown_part, shown_at = part, time.monotonic()

    yield draw
