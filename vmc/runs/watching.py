"""Training or evolving while the user watches: on the terminal, and in TensorBoard."""

import contextlib
import os
import sys
from collections.abc import Sequence

import jax

from vmc.driving.blocks import LogRow
from vmc.driving.display import Display, step_display
from vmc.driving.tensorboard import tensorboard_log
from vmc.evolution import driver
from vmc.evolution.observing import Observer
from vmc.evolution.plan import EvolutionPlan
from vmc.runs.outline import evolution_outline, introduction
from vmc.strategy.steering import train
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.loop import Listener
from vmc.training.plan import RunPlan
from vmc.training.state import RunState


def train_watched(
    plan: RunPlan,
    run: RunState,
    listeners: Sequence[Listener],
    *,
    verbose: bool,
    tensorboard: str | os.PathLike[str] | None,
    stepwise: bool = False,
) -> RunState:
    """`train`, with progress shown if `verbose`, and logged if `tensorboard` names a folder."""
    watchers: list[Listener] = []
    with contextlib.ExitStack() as stack:
        if tensorboard is not None:
            write = stack.enter_context(tensorboard_log(tensorboard, run.steps_done))
            watchers.append(lambda run, rows: write(rows))
        if verbose:
            lines = introduction(plan, run.stage, run.stage_index, run.steps_done)
            print(*lines, _heading(plan, run), sep="\n", flush=True)
            display = stack.enter_context(step_display(plan.total_steps))
            watchers.append(_Narrator(plan, display, run.stage_index))
        return train(plan, run, [*watchers, *listeners], stepwise)


def evolve_watched(
    plan: EvolutionPlan,
    run: driver.Evolving,
    observer: Observer,
    listeners: Sequence[driver.Listener],
    verbose: bool,
    tensorboard: str | os.PathLike[str] | None,
) -> driver.Evolving:
    watchers: list[driver.Listener] = []
    with contextlib.ExitStack() as stack:
        if tensorboard is not None:
            write = stack.enter_context(tensorboard_log(tensorboard, run.steps_done))
            watchers.append(lambda run, lines: write(lines))
        if verbose:
            print(*evolution_outline(plan), sep="\n", flush=True)
            display = stack.enter_context(step_display(plan.schedule.end, "time"))
            watchers.append(_EvolutionNarrator(display))
        return driver.evolve(plan, run, observer, [*watchers, *listeners])


class _EvolutionNarrator:
    """Shows the steps of the state itself, and each larger model."""

    def __init__(self, display: Display) -> None:
        self._display, self._parameters = display, 0

    def __call__(self, run: driver.Evolving, lines: list[LogRow]) -> None:
        for line in (line for line in lines if "copy" not in line):
            if 0 < self._parameters < line["parameters"]:
                self._display.restart_clock()
                print(f"the model has grown to {line['parameters']:,} parameters", flush=True)
            self._parameters = line["parameters"]
            self._display.show(line)


def _heading(plan: RunPlan, run: RunState) -> str:
    step_plan, stages = run.stage.step_plan, len(plan.stages)
    terms = "states summed exactly" if step_plan.batches.is_exact else "samples per step"
    devices = f"{step_plan.mesh.size} {jax.default_backend()}"
    text = f"{run.stage.sampling.samples:,} {terms}, on {devices}"
    if run.sector.labels:
        text += f", in the sector {Symmetry.of(run.sector)}"
    return f"stage {run.stage_index + 1}/{stages}: {text}" if stages > 1 else text


class _Narrator:
    """The `Listener` that shows each block of steps, each new stage and each rollback."""

    def __init__(self, plan: RunPlan, display: Display, stage_index: int) -> None:
        self._plan, self._display, self._stage_index = plan, display, stage_index

    def __call__(self, run: RunState, rows: list[LogRow]) -> None:
        if run.stage_index != self._stage_index:
            self._stage_index = run.stage_index
            self._display.restart_clock()
            print(_heading(self._plan, run), flush=True)
        if rows:
            self._display.show(rows[-1])
        else:
            self._display.restart_clock()
            _, text, is_restart = run.rollbacks[-1]
            print(text if is_restart else f"warning: {text}", file=sys.stderr, flush=True)
