"""The compiled programs that one step of each stage of a config calls, found without running them.

The engine's own code takes each step. Meanwhile its programs only note their arguments, and
return arrays of ones.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from vmc.config.file import is_evolution
from vmc.engine.step import Stream, advance, draw_batch
from vmc.engine.trained import Trained
from vmc.evolution.stepping.integrators import Step, by_tdvp
from vmc.evolution.stepping.projection import FIRST_DAMPING, Goal, closer
from vmc.families.pairs.family import PairFamily
from vmc.observables.averaging import Averaging
from vmc.observables.drawing import Draws
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.measuring import JOINED_SAMPLES
from vmc.observables.probes import probes_for
from vmc.operators.on_lattice import on_lattice
from vmc.operators.signs import choose_signs
from vmc.projection.control import MOST_FIRST_WALKERS
from vmc.projection.fitting import MOST_FEATURES
from vmc.projection.guides import most_hops
from vmc.projection.jastrow import JastrowGuide
from vmc.projection.step import WalkPlan, block_of_hops
from vmc.runs.evolution_folder import planned
from vmc.runs.load import read_run
from vmc.support.tables import Table
from vmc.sweeps.plan import read_sweep
from vmc.training.number_sectors import in_lowest_sector
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run

# The modules that hold or call the programs of a step.
WATCHED = ("vmc.engine.step", "vmc.observables", "vmc.evolution")


class Call(NamedTuple):
    function: Any
    arguments: tuple


Stages = Iterator[tuple[str, list[Call]]]


def _ones(shape: Any) -> Any:
    if jnp.issubdtype(shape.dtype, jax.dtypes.prng_key):
        return jax.random.key(0)
    return np.ones(shape.shape, shape.dtype)


@contextlib.contextmanager
def _noting() -> Iterator[list[Call]]:
    calls: list[Call] = []

    def stand_in(function: Any, *arguments: Any) -> Any:
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(arguments)):
            return function(*arguments)  # It is a part of another program.
        calls.append(Call(function, arguments))
        return jax.tree.map(_ones, function.eval_shape(*arguments))

    with contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        for module in [x for name, x in sys.modules.items() if name.startswith(WATCHED)]:
            for name, value in list(vars(module).items()):
                if isinstance(value, jax.stages.Wrapped):
                    replaced = functools.partial(stand_in, value)
                    patches.enter_context(mock.patch.object(module, name, replaced))
        yield calls


def calls_of(step: Callable[..., object], *arguments: Any) -> list[Call]:
    with _noting() as calls:
        step(*arguments)
    return calls


def stages_of(config: Table, modules: Path) -> Stages:
    """The name of each stage, and the calls of one of its steps. Of a sweep, its first run."""
    if "sweep" in config:
        sweep = read_sweep(config)
        config = sweep.config((sweep.listed or [{}])[0] | sweep.corner(0))
    if is_evolution(config):
        yield from _of_evolution(config, modules)
        return
    request = in_lowest_sector(read_run(config, modules, may_try=False), may_try=False)
    plan = plan_run(request)
    yield from _of_run(plan)
    # Trials would choose between a pair state with magnetic order and one without. Both count.
    family = plan.family
    is_open = isinstance(family, PairFamily) and not request.model
    if is_open and (pfaffian := cast(PairFamily, family).with_order(plan.hamiltonian)):
        ordered = plan_run(dataclasses.replace(request, model=pfaffian))
        yield from ((f"{name}, if ordered", calls) for name, calls in _of_run(ordered))


def _of_run(plan: RunPlan) -> Stages:
    for number, planned_stage in enumerate(plan.stages, 1):
        stage = planned_stage.prepared.tabulating(planned_stage.sector)
        params = plan.params if number == 1 else None
        state = stage.first_state(plan.request.seed, params)
        if stage.end > stage.start:
            yield f"training {number}", calls_of(advance, stage.step_plan, state, 1)
    measuring = stage.step_plan, state, Stream.MEASURING, 0, 0
    yield "final measurement", calls_of(draw_batch, *measuring)
    trained = Trained(stage, state, planned_stage.sector)
    yield from _of_measuring(plan, trained)
    if on_lattice(plan.hamiltonian) and not plan.lower:
        yield from _of_projection(trained)


def _of_measuring(plan: RunPlan, trained: Trained) -> Stages:
    hamiltonian = plan.hamiltonian
    with _noting():
        averaging = Averaging(trained, 0) if on_lattice(hamiltonian) else None
        draws, joined = Draws(trained, 0), Draws(trained, 0, joined=JOINED_SAMPLES)
        draw, joined_draw = next(draws), next(joined)
    yield "measure: sampling", calls_of(next, draws)
    if not averaging:
        return
    for probe in probes_for(trained, None, {}, None, False, 0, averaging.group):
        calls_of(probe.sums, joined_draw)  # The first draw may also set the probe up.
        yield f"measure: {type(probe).__name__}", calls_of(probe.sums, joined_draw)
    if plan.ends_with_lanczos or plan.request.own_model is None:
        lanczos = Lanczos(trained.spin_hamiltonian, Energy(), 0)
        yield "Lanczos step", calls_of(lanczos.sums, draw)


def _of_projection(trained: Trained) -> Stages:
    """One block of its most hops, under each guide that it may choose."""
    hamiltonian, mesh = trained.spin_hamiltonian, trained.stage.step_plan.mesh
    space, guides = hamiltonian.space, dict[str, Any](state=trained.state.psi)
    is_exact, size = choose_signs(hamiltonian, "auto").positive, space.n_sites * space.levels
    if is_exact and size <= MOST_FEATURES:
        weights = np.zeros((size, size), np.float32)
        guides["jastrow"] = JastrowGuide(weights, weights[0], space.levels)
    configs = np.resize(trained.state.walkers.configs, (MOST_FIRST_WALKERS, space.n_sites))
    for name, guide in guides.items():
        hops = most_hops(hamiltonian, name)
        plan = WalkPlan(hamiltonian.traceless_elements, guide, 1.0, is_exact, hops, mesh)
        arguments = plan, configs, jax.random.key(0), 0, 0.0
        yield f"projection: {name}", [Call(block_of_hops, arguments)]


def _of_evolution(config: Table, modules: Path) -> Stages:
    """For each size that the model may grow to."""
    plan, _ = planned(config, modules)
    trajectory, integration = plan.trajectories[0], plan.request.integration
    for size in range(len(plan.models.stages)):
        model = trajectory.model(size).with_estimator(plan.schedule.estimator(0.0))
        state = trajectory.first_state(size)
        with _noting() as calls:
            drawn = model.drawn(state, 0)
        yield f"real time {size + 1}: sampling", calls
        step = Step(plan.schedule, model, drawn, 0.0, state.psi.params, 1.0, integration.cutoff, 1)
        if integration.method == "tdvp":
            yield f"real time {size + 1}: step", calls_of(by_tdvp, step, 1e-3)
        else:
            goal = Goal(drawn.samples.logs, plan.schedule.estimator(0.0))
            fit = model.geometry, state.psi, drawn.samples, goal, FIRST_DAMPING
            yield f"real time {size + 1}: iteration", calls_of(closer, *fit)
