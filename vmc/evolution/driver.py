"""From a plan to a curve: begin, and then step and measure in turn."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ansatz.derivatives.batched import log_amplitudes
from vmc.driving.blocks import LogRow
from vmc.engine.step import State
from vmc.evolution.fitting import USUAL_STEPS, fitted, sampled_infidelity
from vmc.evolution.observing import Observer
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.stepping.stages import Movable
from vmc.evolution.stepping.track import Point, Stalled
from vmc.evolution.trust import judged
from vmc.observables.jackknife import Arrays
from vmc.operators.hamiltonian import Hamiltonian
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import InputError

# Per site.
START_INFIDELITY = 1e-7
NUDGE, PROBED_CHAINS = 1e-5, 16


@dataclasses.dataclass(frozen=True)
class Evolving:
    """All that changes during an evolution, and so what a checkpoint holds.

    points: one for each track. rows: of the curve. history: a line for each step.
    distrust: why the trust has ended, if it has. stalled: why no step can be taken, if so.
    """

    points: list[Point]
    rows: list[Arrays]
    history: list[LogRow]
    notes: list[str]
    distrust: str | None = None
    stalled: str | None = None

    ends_stage = False

    @property
    def steps_done(self) -> int:
        return len(self.history)


# It is given the new lines of the log, which a new row of the curve has none of.
Listener = Callable[[Evolving, list[LogRow]], None]


def begin(plan: EvolutionPlan) -> Evolving:
    points = [_first_point(plan, number) for number in range(len(plan.tracks))]
    return Evolving(points, [], [], list(plan.request.notes))


def first_state(plan: EvolutionPlan, number: int, rung: int) -> State:
    """Of one track, with chains that have not settled."""
    track, start = plan.tracks[number], plan.starts[number]
    chains = start.chains(plan.hamiltonian.space) if start else None
    model, variables = track.model(rung), track.ladder.rungs[rung].variables
    state = model.stage.first_state(plan.request.seed, variables, chains)
    return state._replace(
        key=replicated(jax.random.fold_in(state.key, number), model.geometry.mesh)
    )


def _first_point(plan: EvolutionPlan, number: int) -> Point:
    activity.doing("compiling the sampler and preparing the start")
    track, start, hamiltonian = plan.tracks[number], plan.starts[number], plan.hamiltonian
    model, state = track.model(0), first_state(plan, number, 0)
    if target := plan.targets[number]:
        soft, tolerance = (
            target.state(hamiltonian.space, soft=True),
            START_INFIDELITY * track.size**2,
        )
        found = fitted(model, state, soft.logs, USUAL_STEPS, tolerance).state
        # The chains have followed the fit, and may be trapped where its early states peaked.
        state = found._replace(walkers=state.walkers)
    state = model.settled(state)
    if track.ladder.layouts and start and start.is_product:
        return track.point(state, angle=0.0)
    if _has_zeros(hamiltonian, state):
        state = model.settled(_nudged(hamiltonian, model, state))
    if not start or not (target or start.is_changed(hamiltonian.space)):
        return track.point(state, angle=0.0)
    infidelity, _ = sampled_infidelity(
        model, state, start.state(hamiltonian.space, soft=False).logs
    )
    return track.point(state, math.asin(math.sqrt(min(infidelity, 1))))


def _has_zeros(hamiltonian: Hamiltonian, state: State) -> bool:
    """Whether Hψ has weight where ψ is exactly zero. No sample could see that motion."""
    psi, table = jax.device_get(state.psi), hamiltonian.elements

    def around(configs: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        elements = table.off_diagonal(configs).T
        moved = np.asarray(table.moves.changes(configs).apply(configs[:, None]))
        moved = np.where((elements != 0)[..., None], moved, configs[:, None])
        logs = log_amplitudes(psi, moved.reshape(-1, configs.shape[1]))
        return moved, elements, np.asarray(logs, complex).reshape(elements.shape)

    if not len(table.moves):
        return False
    chains = np.asarray(state.walkers.configs)
    moved, _, logs = around(chains[np.linspace(0, len(chains) - 1, PROBED_CHAINS, dtype=int)])
    if not len(zeros := moved[~np.isfinite(logs.real)]):
        return False
    _, elements, logs = around(np.resize(zeros, (PROBED_CHAINS, chains.shape[1])))
    largest = np.nan_to_num(logs.real.max(axis=1, keepdims=True), neginf=0)
    terms = elements * np.nan_to_num(np.exp(logs - largest))
    return bool((abs(terms.sum(axis=1)) > 1e-3 * abs(terms).sum(axis=1)).any())


def _nudged(hamiltonian: Hamiltonian, model: Movable, state: State) -> State:
    rng = np.random.default_rng(0)

    def nudged(leaf: np.ndarray) -> np.ndarray:
        return (leaf + NUDGE * rng.choice([-1, 1], leaf.shape)).astype(leaf.dtype)

    params = replicated(jax.tree.map(nudged, jax.device_get(state.psi.params)), model.geometry.mesh)
    state = state._replace(psi=state.psi.with_params(params))
    if _has_zeros(hamiltonian, state):
        raise InputError(
            "The state is exactly zero on configurations that H leads to, whatever its parameters "
            "are, and so it cannot follow. Use a model with no zeros, such as kind = 'rbm'."
        )
    return state


def evolve(
    plan: EvolutionPlan, run: Evolving, observer: Observer, listeners: Sequence[Listener]
) -> Evolving:
    """To the last row, or until no step can be taken."""

    def told(run: Evolving, lines: list[LogRow]) -> Evolving:
        for listener in listeners:
            listener(run, lines)
        return run

    for time in plan.request.integration.times[len(run.rows) :]:
        for number, track in enumerate(plan.tracks):
            while run.points[number].course.time < time:
                activity.doing(f"stepping from t = {run.points[number].course.time:.4g}")
                try:
                    point, line = track.stepped(run.points[number], time)
                except Stalled as reason:
                    return dataclasses.replace(run, stalled=str(reason))
                line = {"step": run.steps_done + 1, **line} | ({"copy": number} if number else {})
                points = [point if k == number else old for k, old in enumerate(run.points)]
                run = told(
                    dataclasses.replace(run, points=points, history=[*run.history, line]), [line]
                )
        run = told(with_row(plan, run, observer), [])
    return run


def with_row(plan: EvolutionPlan, run: Evolving, observer: Observer) -> Evolving:
    activity.doing(f"measuring at t = {run.points[0].course.time:.4g}")
    row, reason = judged(plan, run.points, observer.row(run.points, run.rows), run.rows)
    notes = list(dict.fromkeys(run.notes + observer.notes))
    return dataclasses.replace(
        run, rows=[*run.rows, row], notes=notes, distrust=run.distrust or reason
    )
