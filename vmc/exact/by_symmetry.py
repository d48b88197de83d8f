"""The lowest energy of up to 32 spins ½, by Lanczos steps in each sector of their symmetries.

All sectors share one table of H between the orbits of the whole group. A sector's characters may
be those of a subgroup, and a state then has one amplitude on each orbit for each coset of that.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import sparse
from scipy.linalg import eigh_tridiagonal

from samplers.support.limits import core_count
from vmc.exact.orbit_table import MOST_SPINS, Block, OrbitTable
from vmc.operators.move_tables import proven_sign_rule
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support import activity
from vmc.support.devices import full_precision
from vmc.support.errors import RunError
from vmc.symmetry.groups import Sector
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

# Orbits × (moves + the room of the vectors). Each takes 7 bytes.
MOST_ENTRIES, VECTOR_ENTRIES = 8 * 10**8, 40
MOST_GROUP_ELEMENTS = 2048
MOST_STEPS = 2000
# In units of the energy scale: the residual of a level that has converged.
CONVERGED = 1e-6
# A sector is left once a lower level in it would hold under this part of its usual share of the
# random start.
UNLIKELY = 1e-8
EVERYTHING = Symmetry(momentum="auto", point_group="auto", spin_inversion="auto")


class Induced(NamedTuple):
    """The representation of the whole group that a sector's characters induce.

    A configuration that element g takes to the first of an orbit has, for each coset a, the
    amplitude phases[g, a] × that of the first for the coset cosets[g, a].
    """

    cosets: np.ndarray
    phases: np.ndarray

    @classmethod
    def of(cls, sector: Sector) -> "Induced":
        group = sector.group
        rows = group.cosets(np.arange(len(group)), sector.members)
        coset, phase = np.zeros(len(group), np.int32), np.zeros(len(group), complex)
        coset[rows], phase[rows] = np.arange(len(rows))[:, None], sector.characters[sector.members]
        inverses = [group.number(np.argsort(element)) for element in group.elements]
        products = np.transpose([group.times(first)[inverses] for first in rows[:, 0]])
        return cls(coset[products], np.real_if_close(phase[products], 1000))

    @property
    def traces(self) -> np.ndarray:
        return (self.phases * (self.cosets == np.arange(self.cosets.shape[1]))).sum(axis=1)


def is_in_reach(hamiltonian: LatticeHamiltonian) -> bool:
    space = hamiltonian.space
    if space.has_particles or space.is_constrained or space.site_levels != (2,) * space.n_sites:
        return False
    if space.n_sites > MOST_SPINS or not len(hamiltonian.elements.moves):
        return False
    order = len(Symmetries(hamiltonian, [EVERYTHING]).group)
    entries = space.dimension / order * (len(hamiltonian.elements.moves) + VECTOR_ENTRIES)
    return order <= MOST_GROUP_ELEMENTS and entries <= MOST_ENTRIES


def lowest_energy(hamiltonian: LatticeHamiltonian, symmetry: Symmetry, ceiling: float) -> float:
    """With the quantum numbers that are named. One above `ceiling` is only an upper bound."""
    symmetries, named = Symmetries(hamiltonian, [EVERYTHING]), symmetry.named
    symmetries.sector(named)
    open_: dict[str, Any] = {key: "auto" for key in EVERYTHING.asked if key not in named.asked}
    sectors = symmetries.refinements(Symmetry(**vars(named) | open_))
    if (angles := proven_sign_rule(hamiltonian)) is not None:  # A ground state is then positive.
        projector = Projector(symmetries, tuple(angles.tolist()))
        sectors = [each for each in sectors if projector.holds_rule(each)] or sectors
    distinct: dict[bytes, Induced] = {}
    for each in map(Induced.of, sectors):
        # Equal traces mean equal spectra, and so do conjugate ones if H is real.
        images = [each.traces] if hamiltonian.is_complex else [each.traces, each.traces.conj()]
        distinct.setdefault(min((x.round(6) + 0j).tobytes() for x in images), each)
    lowest, ceiling = math.inf, ceiling - hamiltonian.constant
    with ThreadPoolExecutor(core_count()) as pool:
        table = OrbitTable(hamiltonian, symmetries.group, pool)
        with full_precision():
            for number, block in enumerate(table.blocks):
                table.blocks[number] = jax.device_put(block)
            # The most symmetric come first. They are the cheapest, and the likeliest to be lowest.
            for number, each in enumerate(sorted(distinct.values(), key=lambda x: x.cosets.size)):
                activity.doing(f"diagonalising, at sector {number + 1} of {len(distinct)}")
                matrix = _SectorMatrix(table, each, hamiltonian.is_complex, pool)
                scale = hamiltonian.energy_scale
                lowest = min(lowest, _lowest_of(matrix, min(lowest, ceiling), scale))
    return lowest + hamiltonian.constant


@jax.jit
def _rows_times(block: Block, induced: Induced, vector: Array) -> Array:
    """The off-diagonal part. vector: with axes (orbit, coset)."""
    places = block.targets[..., None] * vector.shape[1] + induced.cosets[block.elements]
    weights = block.values[block.amounts][..., None] * induced.phases[block.elements]
    return (weights * vector.ravel().at[places].get(mode="promise_in_bounds")).sum(axis=1)


class _SectorMatrix:
    """H − E∞ in one sector, on vectors whose entries are weighted by the sizes of their orbits."""

    def __init__(
        self, table: OrbitTable, induced: Induced, is_complex: bool, pool: ThreadPoolExecutor
    ) -> None:
        self._table, self._induced, self._pool = table, jax.device_put(induced), pool
        self.shape = count, width = len(table.firsts), induced.cosets.shape[1]
        self.dtype = complex if is_complex or np.iscomplexobj(induced.phases) else float
        self._diagonal = np.concatenate([x.diagonal for x in table.blocks])[:count, None]
        orders = np.bincount(np.concatenate(table.fixing), minlength=count)
        self._scales = orders[:, None] ** 0.5
        # Where symmetries fix a configuration, its amplitudes must be their own mean over those.
        self._fixed = np.flatnonzero(orders > 1)
        elements = np.repeat(np.arange(len(table.fixing)), [*map(len, table.fixing)])
        orbits = np.concatenate(table.fixing)
        elements, orbits = elements[orders[orbits] > 1], orbits[orders[orbits] > 1]
        first = width * self._fixed.searchsorted(orbits)[:, None]
        places = (first + np.arange(width)).ravel(), (first + induced.cosets[elements]).ravel()
        shares = induced.phases[elements] / orders[orbits, None]
        self._mean = sparse.csr_array((shares.ravel(), places), (width * len(self._fixed),) * 2)

    def within(self, vector: np.ndarray) -> np.ndarray:
        vector[self._fixed] = (self._mean @ vector[self._fixed].ravel()).reshape(-1, self.shape[1])
        return vector

    def times(self, vector: np.ndarray) -> np.ndarray:
        amplitudes, blocks = jnp.asarray(vector * self._scales), self._table.blocks

        def of_blocks(numbers: np.ndarray) -> list[np.ndarray]:
            with jax.enable_x64(True):  # A thread does not inherit it.
                return [
                    np.asarray(_rows_times(blocks[k], self._induced, amplitudes)) for k in numbers
                ]

        parts = self._pool.map(of_blocks, np.array_split(range(len(blocks)), core_count()))
        moved = np.concatenate([rows for part in parts for rows in part])[: len(vector)]
        moved /= self._scales
        moved += self._diagonal * vector
        return moved


def _lowest_of(matrix: _SectorMatrix, ceiling: float, scale: float) -> float:
    """Its lowest eigenvalue, or some higher number once that is sure to lie above `ceiling`."""
    start = np.random.default_rng(0).normal(size=matrix.shape).astype(matrix.dtype)
    if (norm := np.linalg.norm(vector := matrix.within(start))) < 1e-6:
        return math.inf
    vector, before = vector / norm, np.zeros(1)
    diagonal, beside, polynomials = list[float](), [0.0], [0.0, 1.0]
    for _ in range(MOST_STEPS):
        after = matrix.times(vector)
        after -= beside[-1] * before
        diagonal.append(np.vdot(vector, after).real)
        after = matrix.within(after - diagonal[-1] * vector)
        (energy,), state = eigh_tridiagonal(diagonal, beside[1:], select="i", select_range=(0, 0))
        beside.append(float(np.linalg.norm(after)))
        if beside[-1] * abs(state[-1, 0]) < CONVERGED * scale:
            return float(energy)
        if ceiling < energy:
            # By Chebyshev and Markov, the start's weight below the ceiling is under 1 / Σ p², with
            # p the Lanczos polynomials there. A random start gives each level about 1 / size.
            rising = (ceiling - diagonal[-1]) * polynomials[-1] - beside[-2] * polynomials[-2]
            polynomials.append(rising / beside[-1])
            if np.square(polynomials).sum() > vector.size / UNLIKELY:
                return float(energy)
        before, vector = vector, after / beside[-1]
    raise RunError(f"The lowest level has not converged in {MOST_STEPS} steps. Use fewer sites.")
