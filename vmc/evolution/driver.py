"""From a plan to a curve: the start, and then steps and measurements in turn."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from ansatz.derivatives.batched import log_amplitudes
from vmc.engine.blocks import LogRow
from vmc.engine.driver import Driver, Pause, drive
from vmc.engine.step import State
from vmc.evolution.fitting import USUAL_STEPS, fitted, sampled_infidelity
from vmc.evolution.observing import Observer
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.result import Evolution, concluded
from vmc.evolution.second_opinion import confirmed
from vmc.evolution.state import Evolving, as_checkpoint, resume
from vmc.evolution.stepping.trajectory import Point, Stalled, Trajectory
from vmc.evolution.stepping.variational_state import VariationalState
from vmc.evolution.trust import judged
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.storage.checkpoint import Checkpoint
from vmc.storage.curve import write_curve
from vmc.storage.folder import RESULT, RunFolder, write_json
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import InputError

# Per site.
START_INFIDELITY = 1e-7
NUDGE, PROBED_CHAINS = 1e-5, 16


class EvolutionDriver(Driver[Evolving]):
    """Call it inside `full_precision`. It ends at the last row, or when no step can be taken."""

    name, progress_key = "evolution", "time"

    def __init__(self, plan: EvolutionPlan) -> None:
        self.plan, self.end, self._times = plan, plan.schedule.end, plan.request.integration.times

    def init(self) -> Evolving:
        """With its first row, so that bad observables are refused at once."""
        points = list(map(_first_point, self.plan.trajectories))
        self._observer = Observer(self.plan, points[0])
        return self._with_row(Evolving(points, [], [], list(self.plan.request.notes)))

    def step(self, run: Evolving) -> Evolving:
        """A step of the first state that is short of the next row, or else that row."""
        time = self._times[len(run.rows)]
        number = next((k for k, x in enumerate(run.points) if x.control.time < time), None)
        if number is None:
            return self._with_row(run)
        activity.doing(f"stepping from t = {run.points[number].control.time:.4g}")
        try:
            point, line = self.plan.trajectories[number].stepped(run.points[number], time)
        except Stalled as reason:
            return dataclasses.replace(run, stalled=str(reason))
        line = {"step": len(run.history) + 1, **line} | ({"copy": number} if number else {})
        points = [point if k == number else old for k, old in enumerate(run.points)]
        return dataclasses.replace(run, points=points, history=[*run.history, line])

    def _with_row(self, run: Evolving) -> Evolving:
        activity.doing(f"measuring at t = {run.points[0].control.time:.4g}")
        measured = self._observer.row(run.points, run.rows)
        row, reason = judged(self.plan, run.points, measured, run.rows)
        notes = list(dict.fromkeys(run.notes + self._observer.notes))
        return dataclasses.replace(
            run, rows=[*run.rows, row], notes=notes, distrust=run.distrust or reason
        )

    def is_finished(self, run: Evolving) -> bool:
        return bool(run.stalled) or len(run.rows) == len(self._times)

    def reviewed(self, run: Evolving, pause: Pause) -> Evolving:
        def followed(plan: EvolutionPlan) -> Evolving:
            second = EvolutionDriver(plan)
            return drive(second, second.init(), [lambda *_: pause()])

        return confirmed(self.plan, run, followed)

    def result(self, run: Evolving, pause: Pause, resumed_from: list[int]) -> Evolution:
        return concluded(self.plan, run, resumed_from)

    def write_result(self, folder: RunFolder, result: Evolution) -> None:
        """One that has stalled keeps its curve, and has no result.json."""
        write_curve(folder.path, result.columns, result.spectrum)
        folder.write_log(result.history, append=False)
        if not result.stalled:
            write_json(folder.path / RESULT, result.summary())

    def save(self, folder: RunFolder, run: Evolving) -> None:
        folder.save_checkpoint(len(run.history), as_checkpoint(run))
        so_far = concluded(self.plan, run, [])
        write_curve(folder.path, so_far.columns, so_far.spectrum)

    def restored(self, checkpoint: Checkpoint) -> Evolving:
        run = resume(self.plan, checkpoint)
        self._observer = Observer(self.plan, run.points[0])
        return run

    def position(self, run: Evolving) -> str:
        return f"t = {run.points[0].control.time:.6g}"

    def introduction(self, run: Evolving) -> list[str]:
        return self.plan.outline()

    def news(self, before: Evolving, after: Evolving) -> str | None:
        old, new = (run.points[0].control.stage for run in (before, after))
        if new == old:
            return None
        count = self.plan.models.layouts[new].parameter_count
        return f"the model has grown to {count:,} parameters"

    def is_shown(self, row: LogRow) -> bool:
        return "copy" not in row


def _first_point(trajectory: Trajectory) -> Point:
    activity.doing("compiling the sampler and preparing the start")
    start, hamiltonian = trajectory.start, trajectory.schedule.hamiltonian
    model, state = trajectory.model(0), trajectory.first_state(0)
    if start and trajectory.models.needs_fit:
        soft = start.state(hamiltonian.space, soft=True)
        tolerance = START_INFIDELITY * trajectory.size**2
        found = fitted(model, state, soft.logs, USUAL_STEPS, tolerance).state
        # The chains have followed the fit, and may be trapped where its early states peaked.
        state = found._replace(walkers=state.walkers)
    state = model.settled(state)
    if trajectory.models.layouts and start and start.is_product:
        return trajectory.point(state, angle=0.0)
    if _has_zeros(hamiltonian, state):
        state = model.settled(_nudged(hamiltonian, model, state))
    if not start or not (trajectory.models.needs_fit or start.is_changed(hamiltonian.space)):
        return trajectory.point(state, angle=0.0)
    exact = start.state(hamiltonian.space, soft=False)
    infidelity, _ = sampled_infidelity(model, state, exact.logs)
    return trajectory.point(state, math.asin(math.sqrt(min(infidelity, 1))))


def _has_zeros(hamiltonian: LatticeHamiltonian, state: State) -> bool:
    """Whether Hψ has weight where ψ is exactly zero. No sample could see that motion."""
    psi, table = jax.device_get(state.psi), hamiltonian.elements

    def around(configs: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        moved, elements = (np.asarray(each)[:, 1:] for each in table.neighbours(configs))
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


def _nudged(hamiltonian: LatticeHamiltonian, model: VariationalState, state: State) -> State:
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
