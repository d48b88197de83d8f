"""The trajectory of one state: how long each step is, and when the model grows."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from vmc.engine.blocks import LogRow
from vmc.engine.result import finite_or_none
from vmc.engine.step import State
from vmc.evolution.correlations import KICK
from vmc.evolution.request import EvolutionRequest
from vmc.evolution.schedule import Schedule
from vmc.evolution.states.models import ModelSchedule
from vmc.evolution.states.starts import Start
from vmc.evolution.stepping.integrators import Attempt, Step, by_projection, by_tdvp
from vmc.evolution.stepping.variational_state import Drawn, VariationalState, effective_samples
from vmc.spaces.spins import SpinSpace
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import RunError

# The steps' errors may add up to this angle per site, or to this share of the residual's.
USUAL_TOLERANCE, SHARE_OF_RESIDUAL = 0.01, 0.3
# A larger model is tried at this error per site, and kept if it leaves this share of the residual.
GROWING_ESTIMATE, USEFUL_SHARE = 0.003, 0.8
# A step shorter than this share of the time may err as much as one of that length.
SHORT_SHARE = 1e-3
SAFETY, LEAST_FACTOR, MOST_FACTOR = 0.85, 0.2, 3.0
# In units of 1 / the energy scale.
FIRST_STEP, TINY_STEP, SHORTEST_STEP = 0.05, 1e-3, 1e-10
MOST_TINY_STEPS = 200
# With room for the correlation along a chain.
LEAP_ERRORS = 6
# Fitted to exact curves by scripts/benchmarks/evolution/trusted_time.py.
LEAST_SHOWN, SLOW_MOTION = 0.1, 0.1


class Stalled(RunError):
    """No step can meet the tolerance."""


class StepControl(NamedTuple):
    """The numbers that one step hands to the next.

    angle: Fubini and Study's, between the state and the exact one, if every error adds to it.
    error_estimate: the part of that angle which may show in the observables.
    noise: as in `Attempt`, or None if the model has no velocity yet.
    profile: as in `Attempt`, and then the effective samples behind it.
    stage: of the `ModelSchedule`.
    refused_at: the residual at which a larger model was last found to be of no use.
    """

    dt: float
    angle: float
    error_estimate: float
    time: float = 0.0
    residual: float = 0.0
    noise: float | None = None
    stage: int = 0
    refused_at: float = 0.0
    draws: int = 0
    tiny_steps: int = 0
    profile: tuple[list[float], float] | None = None

    def leap(self, profile: np.ndarray, samples: float, space: SpinSpace) -> float:
        """By how much, per site and beyond noise, fresh samples are not where the step has led.

        Their chains have then fallen onto a false peak of the model, which no residual shows.
        """
        if self.profile is None:
            return 0.0
        apart = (profile - self.profile[0]) / space.values[:, -1]
        noise = LEAP_ERRORS * math.sqrt(1 / samples + 1 / self.profile[1])
        return max(math.sqrt((apart**2).mean()) - noise, 0) / 2


class Point(NamedTuple):
    state: State
    velocity: PyTree
    control: StepControl


@dataclasses.dataclass(frozen=True, eq=False)
class Trajectory:
    """number: 0 for the state itself, and from 1 for the kicked copies of a correlation.

    start: what it begins as, or None for a model at given parameters.
    """

    request: EvolutionRequest
    schedule: Schedule
    models: ModelSchedule
    start: Start | None
    number: int

    @property
    def size(self) -> float:
        """The angle that counts as 1 for the tolerances, which is √sites for a whole state."""
        # A correlation is an overlap, and so feels a copy's errors at first order, over KICK.
        return math.sqrt(self.schedule.hamiltonian.n_sites) * (KICK if self.number else 1)

    @functools.cache  # noqa: B019 (a run has a few trajectories)
    def model(self, stage: int) -> VariationalState:
        (model, variables), sector = self.models.stages[stage], self.models.sector
        sampler, chunk_size = self.request.sampler, self.request.chunk_size
        hamiltonian = self.schedule.hamiltonian
        model = VariationalState.of(hamiltonian, model, variables, sector, sampler, chunk_size)
        may_reverse = not self.start or self.start.is_reversible(hamiltonian.space)
        return model if may_reverse else model.without_reversal()

    def first_state(self, stage: int) -> State:
        """With chains that have not settled."""
        chains = self.start.chains(self.schedule.hamiltonian.space) if self.start else None
        model, variables = self.model(stage), self.models.stages[stage].variables
        state = model.stage.first_state(self.request.seed, variables, chains)
        key = jax.random.fold_in(state.key, self.number)
        return state._replace(key=replicated(key, model.geometry.mesh))

    def point(self, state: State, angle: float) -> Point:
        """At time zero."""
        dt = FIRST_STEP / self.schedule.hamiltonian.energy_scale
        return Point(
            state, _at_rest(state, self.model(0)), StepControl(dt, angle, error_estimate=angle)
        )

    def stepped(self, point: Point, until: float) -> tuple[Point, LogRow]:
        """The point after one step, which does not pass `until`, and a line for the log."""
        point = self._with_velocity(self._grown(point))
        step, control = self._step(point), point.control
        goal, wish = self.schedule.stops(control.time, until)[0], control.dt
        is_tdvp = self.request.integration.method == "tdvp"
        while True:
            dt = (goal - control.time) / max(math.ceil((goal - control.time) / wish - 1e-9), 1)
            if not self.schedule.is_smooth(control.time, dt):
                wish = dt / 2
                continue
            attempt = by_tdvp(step, dt) if is_tdvp else by_projection(step, dt)
            excess = self._excess(attempt, dt)
            factor = min(max(SAFETY * excess ** (-1 / 3), LEAST_FACTOR), MOST_FACTOR)
            control = self._counted(control, dt, attempt)
            if excess <= 1:
                break
            wish = dt * factor

        weights, configs = jax.device_get((step.drawn.batch.weights, step.drawn.batch.configs))
        samples, space = float(effective_samples(weights)), self.schedule.hamiltonian.space
        leap = control.leap(weights @ configs, samples, space)
        error_rate, plan = self._error_rate(step, attempt), step.model.stage.step_plan
        is_covered = plan.batches.is_exact or step.model.geometry.orbit_sizes is not None
        control = control._replace(
            time=goal if dt > (goal - control.time) * (1 - 1e-9) else control.time + dt,
            dt=max(dt * factor, wish if factor >= 1 else 0),
            angle=control.angle + dt * math.hypot(attempt.residual, attempt.error),
            error_estimate=control.error_estimate + dt * error_rate + self.size * leap,
            profile=None if is_covered else (attempt.profile.tolist(), samples),
            residual=attempt.residual,
            noise=attempt.noise,
            draws=control.draws + 2,
        )
        state = step.drawn.state._replace(psi=step.drawn.state.psi.with_params(attempt.params))
        return Point(state, attempt.velocity, control), self._line(step, control, dt)

    def _step(self, point: Point) -> Step:
        state, velocity, control = point
        # The blur should follow the terms that are about to act, which at t may still be zero.
        ahead = min(control.time + control.dt / 2, self.schedule.end)
        model = self.model(control.stage).with_estimator(self.schedule.estimator(ahead))
        drawn, cutoff = model.drawn(state, control.draws), self.request.integration.cutoff
        noise = control.noise or 0.0
        return Step(
            self.schedule, model, drawn, control.time, velocity, noise, cutoff, control.draws + 1
        )

    def _excess(self, attempt: Attempt, dt: float) -> float:
        """Above 1 if the step is too long."""
        tolerance, time = self.request.integration.tolerance, self.schedule.end
        allowed = (
            (tolerance or USUAL_TOLERANCE) * self.size / time * max(SHORT_SHARE * time / dt, 1)
        )
        if tolerance is None:
            allowed = max(allowed, SHARE_OF_RESIDUAL * attempt.residual)
        is_finite = math.isfinite(attempt.residual + attempt.error + attempt.weight_change)
        return (
            max(attempt.error / allowed, attempt.weight_change**3, 1e-9) if is_finite else math.inf
        )

    def _error_rate(self, step: Step, attempt: Attempt) -> float:
        """A residual shows less in the observables if the model follows most of the motion."""
        speed = math.sqrt(_energy_and_variance(step.drawn)[1])
        speed = max(speed, SLOW_MOTION * self.schedule.hamiltonian.energy_scale * self.size)
        share = min(max(attempt.residual / speed, LEAST_SHOWN), 1)
        return math.hypot(share * attempt.residual, attempt.error)

    def _counted(self, control: StepControl, dt: float, attempt: Attempt) -> StepControl:
        length = dt * self.schedule.hamiltonian.energy_scale
        tiny_steps = control.tiny_steps + 1 if length < TINY_STEP else 0
        if tiny_steps > MOST_TINY_STEPS or (length < SHORTEST_STEP and tiny_steps > 1):
            integration = self.request.integration
            cause = "no step gives finite values"
            if math.isfinite(attempt.error):
                cause = f"the tolerance cannot be met with steps down to {dt:.1e}"
            cures = ["raise the tolerance"] if integration.tolerance else []
            cures += ['set method = "projected"'] if integration.method == "tdvp" else []
            cure = ", or ".join([*cures, "take more samples or another model"])
            raise Stalled(
                f"The evolution ends at t = {control.time:.6g}, as {cause}. To go on, {cure}."
            )
        return control._replace(tiny_steps=tiny_steps)

    def _with_velocity(self, point: Point) -> Point:
        """The first step's residual, too, must come from samples that its fit has not seen."""
        if point.control.noise is not None or self.request.integration.method != "tdvp":
            return point
        activity.doing("compiling the step")
        step = self._step(point)
        attempt = by_tdvp(step, 0.0)
        control = point.control._replace(noise=attempt.noise, draws=point.control.draws + 2)
        activity.doing("taking a step")
        return Point(step.drawn.state, attempt.velocity, control)

    def _grown(self, point: Point) -> Point:
        """The point in the next larger model, if the residual asks for one and that lowers it."""
        state, _, control = point
        growing = GROWING_ESTIMATE * self.size
        expected = LEAST_SHOWN * control.residual * self.schedule.end
        is_poor = control.error_estimate > growing and expected > growing
        is_last = control.stage + 1 == len(self.models.stages)
        if not is_poor or is_last or control.residual < 2 * control.refused_at:
            return point
        activity.doing("trying a larger model")
        stage = control.stage + 1
        model, fresh = self.model(stage), self.models.stages[stage].variables
        variables = jax.tree.map(_extended, jax.device_get(state.psi.variables), fresh)
        chains = np.asarray(state.walkers.configs)
        grown = model.stage.first_state(self.request.seed, variables, chains)
        walkers = grown.walkers._replace(power=state.walkers.power)
        grown = grown._replace(key=state.key, walkers=walkers)
        afresh = control._replace(stage=stage, residual=0.0, noise=None, refused_at=0.0)
        larger = self._with_velocity(Point(grown, _at_rest(grown, model), afresh))
        if (larger.control.noise or 0) > USEFUL_SHARE * (control.noise or 0):
            return point._replace(control=control._replace(refused_at=control.residual))
        return larger

    def _line(self, step: Step, control: StepControl, dt: float) -> LogRow:
        batch, energies = jax.device_get((step.drawn.batch, step.drawn.energies))
        energy, variance = _energy_and_variance(step.drawn)
        line = {
            "time": control.time,
            "dt": dt,
            "energy": energy + self.schedule.constant(step.time),
            "error": np.linalg.norm(batch.weights * (energies.real - energy)),
            "variance": variance,
            "acceptance": batch.acceptance.mean(),
            "residual": control.residual,
            "infidelity": infidelity_of(control.angle),
        }
        count = sum(leaf.size for leaf in jax.tree.leaves(step.drawn.state.psi.params))
        return {name: finite_or_none(value) for name, value in line.items()} | {"parameters": count}


def _energy_and_variance(drawn: Drawn) -> tuple[float, float]:
    weights, energies = jax.device_get((drawn.batch.weights, drawn.energies))
    energy = weights @ energies.real
    return energy, weights @ abs(energies - energy) ** 2


def infidelity_of(angle: float) -> float:
    return math.sin(min(angle, math.pi / 2)) ** 2


def _at_rest(state: State, model: VariationalState) -> PyTree:
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.psi.params)
    return replicated(zeros, model.geometry.mesh)


def _extended(old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """A larger layout keeps the numbers of a smaller one, and its further tables start at 1."""
    return old if old.shape == np.shape(fresh) else np.append(old, fresh[len(old) :])
