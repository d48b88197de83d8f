"""Two-time correlations, and the dynamical structure factor.

Beside ψ, a kicked copy φ = (1 + εA)ψ evolves. Time keeps their overlap, so at any ε

    ⟨B(t) A⟩ − ⟨B(t)⟩⟨A⟩ = (1/ε + ⟨A⟩) (⟨ψ|B|φ⟩/⟨ψ|φ⟩ − ⟨B⟩).

Neither the norm nor the phase of either state enters, and φ has no zeros that ψ lacks.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from vmc.evolution.request import Axis, Integration
from vmc.lattices.zone import wave_vectors
from vmc.observables.jackknife import Arrays, Draw
from vmc.observables.operator_table import OperatorTable
from vmc.observables.spins import SPINS
from vmc.operators.algebra import Operator
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.errors import InputError
from vmc.support.tables import Table

# ε‖A‖
KICK = 0.1
MOST_SOURCES = 64
# The window falls to exp(−½ · 3²) at the last time.
WINDOW_WIDTHS = 3
# The frequencies reach this many energy scales above zero, and a quarter of that below.
FREQUENCY_RANGE, FREQUENCIES = 4, 401


def source_sites(hamiltonian: LatticeHamiltonian, integration: Integration) -> list[int]:
    """Those asked for, or else the sites of the cell in the middle."""
    sources, crystal, sites = integration.sources, hamiltonian.crystal, hamiltonian.n_sites
    if not integration.correlation:
        return []
    if hamiltonian.space.has_particles:
        raise InputError("A correlation in time is for spins, and these are particles. Remove it.")
    if sources is None and crystal:
        apart = (crystal.cells - crystal.cells.mean(axis=0)) * ~crystal.periodic
        first = (apart**2).sum(axis=1).argmin() * len(crystal.basis)
        sources = list(range(first, first + len(crystal.basis)))
    sources = sources or [sites // 2]
    if max(sources) >= sites or len(set(sources)) < len(sources) or len(sources) > MOST_SOURCES:
        raise InputError(
            f"sources = {sources} is not valid. Name up to {MOST_SOURCES} of the sites 0 to "
            f"{sites - 1}, each once."
        )
    return sources


def _strength(hamiltonian: LatticeHamiltonian, site: int) -> float:
    return 2 * KICK / hamiltonian.space.values[site, -1]


def kick(hamiltonian: LatticeHamiltonian, axis: Axis, site: int) -> Operator:
    return 1 + _strength(hamiltonian, site) * SPINS[axis](site)


@dataclasses.dataclass
class TwoTime:
    """C[j, r] = ⟨Sᵃᵣ(t) Sᵃⱼ⟩ − ⟨Sᵃᵣ(t)⟩⟨Sᵃⱼ⟩, for each source j and site r.

    C(q) is the mean over j of Σᵣ exp(−iq·(r − j)) C[j, r].
    kicked: the copy of each source, at this time. first: ⟨Sᵃ⟩ at time zero, or None at that time.
    """

    hamiltonian: LatticeHamiltonian
    table: OperatorTable
    sources: list[int]
    kicked: list[Wavefunction]
    first: np.ndarray | None
    about: Table = dataclasses.field(default_factory=dict)
    has_exact: bool = True
    _shifts: np.ndarray | None = None

    def sums(self, draw: Draw) -> Arrays:
        own, *others = (log_amplitudes(psi, draw.configs) for psi in (draw.psi, *self.kicked))
        logs = np.transpose(others) - np.asarray(own)[:, None]
        if self._shifts is None:
            self._shifts = np.average(logs.real, axis=0, weights=draw.weights)
        ratios, spins = np.exp(logs - self._shifts), self.table.local_values(draw).conj()
        return {
            "kicked": draw.block_sums(ratios),
            "unkicked spins": draw.block_sums(spins),
            "kicked spins": draw.block_sums(ratios[:, :, None] * spins[:, None]),
        }

    def values(self, means: Arrays) -> Arrays:
        spins, sources, crystal = means["unkicked spins"], self.sources, self.hamiltonian.crystal
        first = spins.real if self.first is None else self.first[None]
        factors = first[:, sources] + [1 / _strength(self.hamiltonian, j) for j in sources]
        changes = means["kicked spins"] / means["kicked"][..., None] - spins[:, None]
        values = {"correlation": factors[..., None] * changes}
        if crystal:
            phases = np.exp(-1j * wave_vectors(crystal) @ crystal.positions.T)
            each = values["correlation"] @ phases.T / phases.T[sources]
            values["correlation_q"] = each.mean(axis=1)
        return values


class Spectrum(NamedTuple):
    """S(q, ω) and its error, with axes (q, ω). exact: the same transform of the exact curve.

    broadening: the standard deviation of the Gaussian into which the window turns a sharp line.
    line_error: by how much a line may be misplaced, from the residual. It errs high.
    """

    wave_vectors: np.ndarray
    frequencies: np.ndarray
    value: np.ndarray
    error: np.ndarray
    exact: np.ndarray | None
    broadening: float
    line_error: float


def spectrum(curve: Arrays, hamiltonian: LatticeHamiltonian) -> Spectrum | None:
    """S(q, ω) = Re ∫₀ᵀ exp(iωt) C(q, t) w(t) dt / π, with a Gaussian window w.

    It takes the rows past the trusted time too. A phase that drifts there only moves a line.
    """
    times, crystal, scale = curve["time"], hamiltonian.crystal, hamiltonian.energy_scale
    if not crystal or "correlation_q" not in curve or len(times) < 3:
        return None
    broadening = WINDOW_WIDTHS / times[-1]
    highest = min(FREQUENCY_RANGE * scale + WINDOW_WIDTHS * broadening, np.pi / times[1])
    frequencies = np.linspace(-max(highest / 4, min(4 * broadening, highest)), highest, FREQUENCIES)
    widths = np.diff(np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:]]))
    weights = widths * np.exp(-((broadening * times) ** 2) / 2) / np.pi
    transform = weights[:, None] * np.exp(1j * np.outer(times, frequencies))

    def transformed(name: str) -> np.ndarray:
        return (curve[name].T @ transform).real

    value = transformed("correlation_q")
    error = np.sqrt(curve["correlation_q_error"].T ** 2 @ abs(transform) ** 2)
    exact = transformed("correlation_q_exact") if "correlation_q_exact" in curve else None
    line_error = float(weights @ curve["kick_residual"] / weights[1:].sum())
    return Spectrum(wave_vectors(crystal), frequencies, value, error, exact, broadening, line_error)
