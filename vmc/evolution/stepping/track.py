"""One state's way through time: how long each step is, and when the model grows."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from vmc.engine.result import finite_or_none
from vmc.engine.step import State
from vmc.evolution.request import EvolutionRequest
from vmc.evolution.schedule import Schedule
from vmc.evolution.states.models import Ladder
from vmc.evolution.stepping.integrators import Attempt, Step, by_projection, by_tdvp
from vmc.evolution.stepping.stages import Drawn, Movable, effective_samples
from vmc.spaces.spins import SpinSpace
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import RunError

# The steps' errors may add up to this angle per site, or to this share of the residual's.
USUAL_TOLERANCE, SHARE_OF_RESIDUAL = 0.01, 0.3
# A larger model is tried at this doubt per site, and kept if it leaves this share of the residual.
GROWING_DOUBT, USEFUL_SHARE = 0.003, 0.8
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


class Course(NamedTuple):
    """The numbers that one step hands to the next.

    angle: Fubini and Study's, between the state and the exact one, if every error adds to it.
    doubt: the part of that angle which may show in the observables.
    noise: as in `Attempt`, or None if the model has no velocity yet.
    profile: as in `Attempt`, and then the effective samples behind it.
    refused_at: the residual at which a larger model was last found to be of no use.
    """

    dt: float
    angle: float
    doubt: float
    time: float = 0.0
    residual: float = 0.0
    noise: float | None = None
    rung: int = 0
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
    course: Course


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """size: the angle that counts as 1 for the tolerances, which is √sites for a whole state."""

    request: EvolutionRequest
    schedule: Schedule
    ladder: Ladder
    size: float

    @functools.cache  # noqa: B019 (a run has a few tracks)
    def model(self, rung: int) -> Movable:
        (model, variables), sector = self.ladder.rungs[rung], self.ladder.sector
        sampler, chunk_size = self.request.sampler, self.request.chunk_size
        model = Movable.of(self.schedule.hamiltonian, model, variables, sector, sampler, chunk_size)
        start, space = self.request.start, self.schedule.hamiltonian.space
        return model if not start or start.is_reversible(space) else model.without_reversal()

    def point(self, state: State, angle: float) -> Point:
        """At time zero."""
        dt = FIRST_STEP / self.schedule.hamiltonian.energy_scale
        return Point(state, _at_rest(state, self.model(0)), Course(dt, angle, doubt=angle))

    def stepped(self, point: Point, until: float) -> tuple[Point, dict[str, Any]]:
        """The point after one step, which does not pass `until`, and a line for the log."""
        point = self._with_velocity(self._grown(point))
        step, course = self._step(point), point.course
        goal, wish = self.schedule.stops(course.time, until)[0], course.dt
        is_tdvp = self.request.integration.method == "tdvp"
        while True:
            dt = (goal - course.time) / max(math.ceil((goal - course.time) / wish - 1e-9), 1)
            if not self.schedule.is_smooth(course.time, dt):
                wish = dt / 2
                continue
            attempt = by_tdvp(step, dt) if is_tdvp else by_projection(step, dt)
            excess = self._excess(attempt, dt)
            factor = min(max(SAFETY * excess ** (-1 / 3), LEAST_FACTOR), MOST_FACTOR)
            course = self._counted(course, dt, attempt)
            if excess <= 1:
                break
            wish = dt * factor

        weights, configs = jax.device_get((step.drawn.batch.weights, step.drawn.batch.configs))
        samples, space = float(effective_samples(weights)), self.schedule.hamiltonian.space
        leap = course.leap(weights @ configs, samples, space)
        plan = step.model.stage.step_plan
        is_covered = plan.batches.is_exact or step.model.geometry.orbit_sizes is not None
        course = course._replace(
            time=goal if dt > (goal - course.time) * (1 - 1e-9) else course.time + dt,
            dt=max(dt * factor, wish if factor >= 1 else 0),
            angle=course.angle + dt * math.hypot(attempt.residual, attempt.error),
            doubt=course.doubt + dt * self._doubt(step, attempt) + self.size * leap,
            profile=None if is_covered else (attempt.profile.tolist(), samples),
            residual=attempt.residual,
            noise=attempt.noise,
            draws=course.draws + 2,
        )
        state = step.drawn.state._replace(psi=step.drawn.state.psi.with_params(attempt.params))
        return Point(state, attempt.velocity, course), self._line(step, course, dt)

    def _step(self, point: Point) -> Step:
        state, velocity, course = point
        # The blur should follow the terms that are about to act, which at t may still be zero.
        ahead = min(course.time + course.dt / 2, self.schedule.end)
        model = self.model(course.rung).with_estimator(self.schedule.estimator(ahead))
        drawn, cutoff = model.drawn(state, course.draws), self.request.integration.cutoff
        noise = course.noise or 0.0
        return Step(
            self.schedule, model, drawn, course.time, velocity, noise, cutoff, course.draws + 1
        )

    def _excess(self, attempt: Attempt, dt: float) -> float:
        """Above 1 if the step is too long."""
        tolerance, time = self.request.integration.tolerance, self.schedule.end
        allowed = (
            (tolerance or USUAL_TOLERANCE) * self.size / time * max(SHORT_SHARE * time / dt, 1)
        )
        if tolerance is None:
            allowed = max(allowed, SHARE_OF_RESIDUAL * attempt.residual)
        is_finite = math.isfinite(attempt.residual + attempt.error + attempt.strain)
        return max(attempt.error / allowed, attempt.strain**3, 1e-9) if is_finite else math.inf

    def _doubt(self, step: Step, attempt: Attempt) -> float:
        """A residual shows less in the observables if the model follows most of the motion."""
        speed = math.sqrt(_energy_and_variance(step.drawn)[1])
        speed = max(speed, SLOW_MOTION * self.schedule.hamiltonian.energy_scale * self.size)
        share = min(max(attempt.residual / speed, LEAST_SHOWN), 1)
        return math.hypot(share * attempt.residual, attempt.error)

    def _counted(self, course: Course, dt: float, attempt: Attempt) -> Course:
        length = dt * self.schedule.hamiltonian.energy_scale
        tiny_steps = course.tiny_steps + 1 if length < TINY_STEP else 0
        if tiny_steps > MOST_TINY_STEPS or (length < SHORTEST_STEP and tiny_steps > 1):
            integration = self.request.integration
            cause = "no step gives finite values"
            if math.isfinite(attempt.error):
                cause = f"the tolerance cannot be met with steps down to {dt:.1e}"
            cures = ["raise the tolerance"] if integration.tolerance else []
            cures += ['set method = "projected"'] if integration.method == "tdvp" else []
            cure = ", or ".join([*cures, "take more samples or another model"])
            raise Stalled(
                f"The evolution ends at t = {course.time:.6g}, as {cause}. To go on, {cure}."
            )
        return course._replace(tiny_steps=tiny_steps)

    def _with_velocity(self, point: Point) -> Point:
        """The first step's residual, too, must come from samples that its fit has not seen."""
        if point.course.noise is not None or self.request.integration.method != "tdvp":
            return point
        activity.doing("compiling the step")
        step = self._step(point)
        attempt = by_tdvp(step, 0.0)
        course = point.course._replace(noise=attempt.noise, draws=point.course.draws + 2)
        activity.doing("taking a step")
        return Point(step.drawn.state, attempt.velocity, course)

    def _grown(self, point: Point) -> Point:
        """The point in the next larger model, if the residual asks for one and that lowers it."""
        state, _, course = point
        growing = GROWING_DOUBT * self.size
        is_poor = (
            course.doubt > growing and LEAST_SHOWN * course.residual * self.schedule.end > growing
        )
        if (
            not is_poor
            or course.residual < 2 * course.refused_at
            or course.rung + 1 == len(self.ladder.rungs)
        ):
            return point
        activity.doing("trying a larger model")
        model, fresh = self.model(course.rung + 1), self.ladder.rungs[course.rung + 1].variables
        variables = jax.tree.map(_extended, jax.device_get(state.psi.variables), fresh)
        chains = np.asarray(state.walkers.configs)
        grown = model.stage.first_state(self.request.seed, variables, chains)
        walkers = grown.walkers._replace(power=state.walkers.power)
        grown = grown._replace(key=state.key, walkers=walkers)
        afresh = course._replace(rung=course.rung + 1, residual=0.0, noise=None, refused_at=0.0)
        larger = self._with_velocity(Point(grown, _at_rest(grown, model), afresh))
        if (larger.course.noise or 0) > USEFUL_SHARE * (course.noise or 0):
            return point._replace(course=course._replace(refused_at=course.residual))
        return larger

    def _line(self, step: Step, course: Course, dt: float) -> dict[str, Any]:
        batch, energies = jax.device_get((step.drawn.batch, step.drawn.energies))
        energy, variance = _energy_and_variance(step.drawn)
        line = {
            "time": course.time,
            "dt": dt,
            "energy": energy + self.schedule.constant(step.time),
            "error": np.linalg.norm(batch.weights * (energies.real - energy)),
            "variance": variance,
            "acceptance": batch.acceptance.mean(),
            "residual": course.residual,
            "infidelity": infidelity_of(course.angle),
        }
        count = sum(leaf.size for leaf in jax.tree.leaves(step.drawn.state.psi.params))
        return {name: finite_or_none(value) for name, value in line.items()} | {"parameters": count}


def _energy_and_variance(drawn: Drawn) -> tuple[float, float]:
    weights, energies = jax.device_get((drawn.batch.weights, drawn.energies))
    energy = weights @ energies.real
    return energy, weights @ abs(energies - energy) ** 2


def infidelity_of(angle: float) -> float:
    return math.sin(min(angle, math.pi / 2)) ** 2


def _at_rest(state: State, model: Movable) -> PyTree:
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.psi.params)
    return replicated(zeros, model.geometry.mesh)


def _extended(old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """A larger layout keeps the numbers of a smaller one, and its further tables start at 1."""
    return old if old.shape == np.shape(fresh) else np.append(old, fresh[len(old) :])
