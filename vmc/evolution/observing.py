"""A row of the curve: the observables at one time, from fresh samples.

They are the state's own, with no mean over symmetries: a start need not have those of H.
"""

import functools
from typing import Any

import jax
import numpy as np

from ansatz.core.wavefunction import Wavefunction
from vmc.engine.step import State, Stream
from vmc.engine.trained import Trained, check_same_sites
from vmc.evolution.correlations import TwoTime
from vmc.evolution.exact_curve import ExactCurve, has_exact_curve
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.stepping.trajectory import Point
from vmc.evolution.stepping.variational_state import VariationalState, effective_samples
from vmc.observables.drawing import BatchSeries, Draws, tabulated
from vmc.observables.energies import Energy
from vmc.observables.jackknife import Arrays, Draw, Probe
from vmc.observables.measuring import draw_counts, estimated, sampled, sums_of
from vmc.observables.operator_table import OperatorTable
from vmc.observables.overlaps import Fidelity
from vmc.observables.particles import Densities
from vmc.observables.spins import SPINS, Magnetization
from vmc.support.devices import replicated
from vmc.support.errors import InputError

# A mean over the sites then has an error of at most about 0.001.
SAMPLED_SPINS, FEWEST_SAMPLES = 2**19, 4096
# They cost little where the chains read a table.
TABULATED_SAMPLES = 2**17
# The first row of a correlation sets the whole weight of its spectrum at each wave vector.
SUM_RULE_FACTOR = 32
OWN_COLUMNS = (
    "time",
    "trusted",
    "residual",
    "infidelity",
    "doubt",
    "effective_samples",
    "kick_residual",
)
ENDINGS = ("_error", "_exact", "_drift")


class _Draws:
    """Draws at one time, from the chains of the evolution, which they leave as they were."""

    def __init__(self, model: VariationalState, state: State, row: int) -> None:
        plan, self.size = model.stage.step_plan, model.stage.sampling.samples
        key = jax.random.fold_in(jax.random.fold_in(state.key, Stream.OBSERVING), row)
        first = model.retuned(state._replace(key=replicated(key, plan.mesh)), 0)[0]
        # They sample a mixture with |ψ|² itself here, and must settle in it.
        self._series = BatchSeries(plan, first, model.stage.sampling.thermalization)
        self.psi, self.is_sum = _readable(model, state), plan.batches.is_exact
        self.is_tabulated = plan.orbits is not None
        self.weights: list[np.ndarray] = []

    def __next__(self) -> Draw:
        batch, energies = self._series.next()
        self.weights.append(np.asarray(batch.weights))
        return Draw(self.psi, np.asarray(batch.configs), self.weights[-1], energies, self.is_sum)


def _readable(model: VariationalState, state: State) -> Wavefunction:
    psi, orbits = jax.device_get((state.psi, model.stage.step_plan.orbits))
    return tabulated(orbits, psi) if orbits else psi


class Observer:
    """Making one checks what is to be measured."""

    def __init__(self, plan: EvolutionPlan, point: Point) -> None:
        request, hamiltonian = plan.request, plan.hamiltonian
        model = plan.trajectories[0].model(point.control.stage)
        state = Trained(model.stage, point.state, plan.models.sector)
        self._plan, self._probes = plan, request.probes(state)[1:]
        always: list[Any] = [Magnetization] * hamiltonian.space.can_turn_spins
        always += [Densities] * hamiltonian.space.has_particles
        for kind in always:
            if not any(isinstance(probe, kind) for probe in self._probes):
                self._probes.insert(0, kind(hamiltonian))
        if request.fidelity_with:
            check_same_sites(state, request.fidelity_with)
        if axis := request.integration.correlation:
            spins = list(map(SPINS[axis], range(hamiltonian.n_sites)))
            self._spins = OperatorTable.of(spins, hamiltonian.space)
        self.notes: list[str] = []

    @functools.cached_property
    def _exact(self) -> ExactCurve | None:
        return ExactCurve(self._plan) if has_exact_curve(self._plan) else None

    def row(self, points: list[Point], rows: list[Arrays]) -> Arrays:
        """The one after these rows. Each value has its `_error`, and may have its `_exact`."""
        plan, time = self._plan, points[0].control.time
        each = zip(plan.trajectories, points, strict=True)
        models = [trajectory.model(point.control.stage) for trajectory, point in each]
        model = models[0].with_estimator(plan.schedule.estimator(time))
        draws = _Draws(model, points[0].state, len(rows))
        kicked = [_readable(own, x.state) for own, x in zip(models[1:], points[1:], strict=True)]
        row = self._sampled(draws, self._all_probes(kicked, rows, ""), len(rows))
        if not draws.is_sum:
            row["effective_samples"] = np.array(effective_samples(np.concatenate(draws.weights)))
        if self._exact:
            exact = self._exact.at(len(rows))
            known = [x for x in self._all_probes(exact.kicked, rows, "_exact") if x.has_exact]
            found = estimated(known, sums_of(known, exact.draw))
            row |= {f"{name}_exact": value for name, (value, _) in found.items()}
            row["variance_exact"] = np.array(exact.variance)
            row["infidelity_exact"] = np.array(self._exact.infidelity(exact, draws.psi))
        for name in row.keys() & {"energy", "energy_exact"}:
            row[name] = row[name] + plan.schedule.constant(time)
        return {"time": np.array(time)} | row

    def _all_probes(self, kicked: list[Wavefunction], rows: list[Arrays], end: str) -> list[Probe]:
        plan, probes = self._plan, [Energy(), *self._probes]
        if kicked:
            first = rows[0][f"s{plan.request.integration.correlation}{end}"] if rows else None
            probes.append(TwoTime(plan.hamiltonian, self._spins, plan.sources, kicked, first))
        return probes

    def _sampled(self, draws: _Draws, probes: list[Probe], row: int) -> Arrays:
        request, space = self._plan.request, self._plan.hamiltonian.space
        size = None if draws.is_sum else draws.size
        if other := request.fidelity_with:
            theirs = Draws(other, request.seed, role=1 + row)
            probes = [*probes, Fidelity(theirs, space, other.spin_hamiltonian.space, other.name)]
            size = size or (None if theirs.is_sum else theirs.size)
        measuring = request.measuring
        samples = max(SAMPLED_SPINS // space.n_sites, FEWEST_SAMPLES)
        samples *= SUM_RULE_FACTOR if self._plan.sources and not row else 1
        samples = measuring.samples or max(samples, TABULATED_SAMPLES if draws.is_tabulated else 0)
        counts = draw_counts(size, samples, measuring.max_samples)
        found, *_, short = sampled(draws, probes, measuring.precision, *counts)
        self.notes += [
            f"The error of {name} is above the precision asked for. Raise max_samples."
            for name in short
        ]
        values = {name: value for name, (value, _) in found.items()}
        return values | {f"{name}_error": error for name, (_, error) in found.items()}


def check_own_names(names: list[str]) -> None:
    for name in names:
        if name in (*OWN_COLUMNS, "correlation", "correlation_q") or name.endswith(ENDINGS):
            raise InputError(
                f"The name {name} is taken by a column of the curve, as are all that end in "
                f"{', '.join(ENDINGS)}. Give yours another."
            )
