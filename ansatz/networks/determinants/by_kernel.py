"""Whole sweeps and ratios of a determinant, by a CPU's kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.updates import Carried
from ansatz.networks.determinants import amplitudes
from ansatz.networks.determinants.backflow import Backflow, Stencil
from ansatz.networks.determinants.greens_function import Operation
from ansatz.networks.determinants.jastrow import OccupationUpdates
from ansatz.networks.pairs.amplitudes import HOP_WORK, has_kernels
from samplers.mcmc.hops import Hops
from samplers.mcmc.metropolis import Draws, Sweep, WholeSweep
from samplers.mcmc.moves import Change, Moves

# Of the hidden units, or the columns of a Green's function, that a kernel takes at once.
LANES = 16
# The operands that a hop updates in place: the logs, the Green's functions and their columns.
TABLE = 12, 13, 14


@dataclasses.dataclass(frozen=True, eq=False)
class ByKernel:
    """What the updates of a determinant share, with backflow or without."""

    orbitals: amplitudes.Orbitals
    holes: np.ndarray
    stencil: Stencil
    backflow: Backflow | None

    @property
    def has_kernels(self) -> bool:
        return has_kernels(self.orbitals.dtype)

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        couplings = times.site_couplings if isinstance(times, OccupationUpdates) else None
        is_served = self.has_kernels and kind is Hops and (times is None or couplings is not None)
        return functools.partial(self._swept, site_couplings=couplings) if is_served else None

    def _called(
        self,
        operation: Operation,
        configs: Array,
        own: Any,
        results: Any,
        in_place: Any = (),
        work: int = 0,
    ) -> Any:
        dtype, stencil = self.orbitals.dtype, self.stencil
        sources, links = stencil.sources_and_links(self.holes)
        network: Any = [np.zeros((1, 1), np.float32)] * 3
        parts = 1
        if self.backflow:
            biases, embedding, readout = self.backflow
            embedding = jnp.pad(embedding, ((0, 0), (0, 0), (0, 1), (0, 0)))  # For no site.
            network, parts = list(map(_in_lanes, (biases, embedding, readout))), readout.shape[2]
        operands = (
            *(configs.astype(jnp.int32), self.orbitals, self.holes, sources, links.astype(dtype)),
            np.array(stencil.neighbours, np.int32),
            np.arange(len(stencil.neighbours), dtype=np.int32) % stencil.kinds,
            *network,
            np.array([1, 1j][:parts], dtype),
            *own,
        )
        work = work or stencil.width * amplitudes.work_of(self.orbitals)
        return amplitudes.worker(dtype)(operation, operands, results, work, in_place)

    def _swept(self, sweep: Sweep, configs: Array, site_couplings: Array | None = None) -> Draws:
        """All of a sweep in one kernel. site_couplings: of an `OccupationJastrow`."""
        moves: Any = sweep.moves
        needs = jnp.where(moves.lowest == moves.highest, moves.lowest, 0)
        size = 2 * len(self.holes)
        own = (
            jnp.stack([moves.sites, moves.shifts, needs], axis=-1).astype(jnp.int32),
            jnp.zeros((size, size)) if site_couplings is None else site_couplings.astype(float),
            sweep.candidates[:, 0].T,
            jnp.log1p(-sweep.uniform).T.astype(float),
            jnp.broadcast_to(sweep.beta, len(configs)).astype(float),
        )
        results = [
            jax.ShapeDtypeStruct(configs.shape, jnp.int32),
            jax.ShapeDtypeStruct((len(configs), 2), jnp.float64),
        ]
        after, outcomes = self._called(Operation.SWEEP, configs, own, results, in_place=(0,))
        acceptance = (outcomes[:, 1] / len(sweep.uniform)).astype(jnp.float32)
        return Draws(after.astype(configs.dtype), outcomes[:, 0], acceptance)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        return self.logs_and_ratios(configs, moves, wanted)[1]

    def logs_and_ratios(self, configs: Array, moves: Moves, wanted: Array) -> tuple[Array, Array]:
        """log ψ comes with the Green's function, at no cost."""
        own = jnp.stack([moves.sites, moves.shifts], axis=-1).astype(jnp.int32), wanted
        results = [
            jax.ShapeDtypeStruct((len(configs),), jnp.complex128),
            jax.ShapeDtypeStruct(wanted.shape, self.orbitals.dtype),
        ]
        return self._called(Operation.RATIOS, configs, own, results)

    def carried(self, table: Any, configs: Array, change: Change, moves: Moves) -> Carried:
        (rows, modes), count, dtype = configs.shape, self.orbitals.shape[1], self.orbitals.dtype
        width = count + -count % LANES + LANES // 2  # As in `elimination.new_matrix`.
        work = HOP_WORK * self.orbitals.size if table else 0
        table = table or (
            jnp.full(rows, jnp.nan, complex),  # For these logs the kernel solves anew.
            jnp.zeros((rows, modes, width), dtype),
            jnp.zeros((rows, modes), int),
        )
        listed = jnp.stack(jnp.broadcast_arrays(moves.sites, moves.shifts), axis=-1)
        made = jnp.stack([change.sites, change.new - change.old], axis=-1)
        listed, before, made = (x.astype(jnp.int32) for x in (listed, configs, made))
        own = jax.lax.collapse(listed, 0, 2), *table, before, made
        results = *table, jax.ShapeDtypeStruct((rows, len(moves.shifts)), dtype)
        after = change.apply(configs)
        *table, ratios = self._called(Operation.HOP, after, own, results, TABLE, work)
        return Carried(table[0], ratios, table)


def _in_lanes(array: Array) -> Array:
    widths = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % LANES)]
    return jnp.pad(array.astype(jnp.float32), widths)
