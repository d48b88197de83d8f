"""The overlaps S = ⟨O†O⟩ and the energies K = ⟨O†[H, O]⟩ of a basis, at each momentum."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.products import contract, row_products
from samplers.support.hardware import hardware
from samplers.support.limits import core_count
from vmc.spectra.amplitudes import Amplitudes, Crossings, amplitudes, can_cross
from vmc.spectra.tables import ExcitationTable
from vmc.support.devices import compiled, full_precision

# So many samples in a row share a bridge, and those that can cross it are taken in groups.
RUN, GROUP = 256, 32
CPU_GROUPS, GPU_GROUPS = 8, 128
# Past this density over |ψ|², a configuration is a node of ψ, where ratios have lost their digits.
NODE = 1e10
# The matrices of all momenta, in numbers. They take 16 bytes each.
MOST_MATRIX_ENTRIES = 10**8


class Samples(NamedTuple):
    """Of |ψ|², with weights whose mean is about 1."""

    configs: Int[np.ndarray, "samples modes"]
    weights: Float[np.ndarray, " samples"]


class Sums(NamedTuple):
    """Over some samples. means: of ψ*·Oψ and of ψ*·[H, O]ψ. norm: that of ψ."""

    overlaps: Inexact[Any, "*replicas momenta operators operators"]
    energies: Inexact[Any, "*replicas momenta operators operators"]
    means: Inexact[Any, "*replicas momenta 2 operators"]
    norm: Float[Any, "*replicas"]

    def at(self, momentum: int) -> tuple[np.ndarray, ...]:
        """S and K of the states (O − ⟨O⟩)ψ, and ⟨O⟩."""
        norm = np.asarray(self.norm, float)[..., None, None]
        overlaps, energies, means = (x[..., momentum, :, :] / norm for x in self[:3])
        mean, of_commutator = means[..., :1, :], means[..., 1:, :]
        left = mean.conj().swapaxes(-1, -2)
        return overlaps - left * mean, energies - left * of_commutator, mean[..., 0, :]


@dataclasses.dataclass(frozen=True)
class Estimator:
    """waves: the Fourier transform to the momenta that are wanted.

    from_start: whether all ratios are anchored before the bridge.
    """

    table: ExcitationTable
    psi: Wavefunction
    waves: np.ndarray
    from_start: bool

    @property
    def _groups_at_once(self) -> int:
        values = len(self.table.order) * self.waves.shape[1]
        row_bytes = 32 * values + 48 * len(self.table.moves) * self.table.moves.sites.shape[1]
        row_bytes += 0 if hardware().is_cpu else 8 * self.table.entries
        most = CPU_GROUPS if hardware().is_cpu else GPU_GROUPS
        return int(np.clip(hardware().rows_that_fit(row_bytes) // GROUP, 1, most))

    def sums(self, samples: Samples, rng: np.random.Generator, mixtures: Any = None) -> Sums:
        """mixtures: combinations of the operators to take, with axes (momentum, new, old)."""
        every = list(self._crossings(samples, rng))
        # One call keeps only one core busy. Each thread holds matrices of its own.
        entries = len(self.waves) * len(self.table.order) ** 2 if mixtures is None else 1
        most = min(core_count(), len(every), MOST_MATRIX_ENTRIES // entries)
        threads = max(most, 1) if hardware().is_cpu else 1
        with ThreadPoolExecutor(threads) as pool:
            each = pool.map if threads > 1 else map
            parts = each(lambda k: self._summed(every[k::threads], mixtures), range(threads))
            sums = jax.tree.map(lambda *own: functools.reduce(np.add, own), *parts)
        # In its own sector ψ's norm comes from the same weights, and most of their noise cancels.
        return sums if self.table.chances[-1] else sums._replace(norm=samples.weights.sum())

    def _summed(self, every: list[Crossings], mixtures: Any) -> Sums:
        total = None
        with full_precision():  # A thread does not inherit it.
            for crossings in every:
                found = amplitudes(self._table, self.psi, crossings, self.from_start)
                if not self.from_start and self.table.chances[-1] < 1:
                    found = self._mended(found, crossings)
                total = _added(total, found, self.waves, mixtures)
                if hardware().is_cpu:  # Calls that are queued run one after another.
                    jax.block_until_ready(total)
            return Sums(*jax.device_get(total))

    @functools.cached_property
    def _table(self) -> ExcitationTable:
        return jax.device_put(self.table)

    def _crossings(self, samples: Samples, rng: np.random.Generator) -> Iterator[Crossings]:
        configs, weights = (x.reshape(-1, RUN, *x.shape[1:]) for x in samples)
        # Evenly spread over the bridges, and yet each run's own is drawn by their chances.
        spread = (rng.permutation(len(weights)) + rng.random()) / len(weights)
        ends = np.cumsum(self.table.chances)
        bridges = np.searchsorted(ends / ends[-1], spread, "right").astype(np.int32)
        bridges[bridges == len(ends) - 1] = -1
        groups = []
        for own, shares, bridge in zip(configs, weights, bridges, strict=True):
            is_open = can_cross(self._table, own, bridge) if bridge >= 0 else True
            rows = np.flatnonzero(np.asarray(is_open) & (shares > 0))
            for start in range(0, len(rows), GROUP):
                some = rows[start : start + GROUP]
                padded = np.pad(shares[some], (0, GROUP - len(some)))
                groups.append((own[np.resize(some, GROUP)], padded, bridge))
        empty = configs[0, :GROUP], np.zeros(GROUP), np.int32(-1)
        size = self._groups_at_once
        for start in range(0, max(len(groups), 1), size):
            chosen = [*groups[start : start + size], *[empty] * size][:size]
            yield Crossings(*map(np.array, zip(*chosen, strict=True)))

    def _mended(self, found: Amplitudes, crossings: Crossings) -> Amplitudes:
        """With the groups that have met a node of ψ taken again, from before their bridge."""
        densities = np.asarray(found.densities).reshape(crossings.weights.shape)
        for group in np.flatnonzero((~(densities < NODE) & (crossings.weights > 0)).any(axis=1)):
            alone = Crossings(*(x[group : group + 1] for x in crossings))
            found = _replaced(found, amplitudes(self._table, self.psi, alone, True), group * GROUP)
        return found


@compiled(donate_argnums=0)
def _replaced(whole: Amplitudes, part: Amplitudes, start: int) -> Amplitudes:
    def put(old: Array, new: Array) -> Array:
        new = new if jnp.iscomplexobj(old) else new.real
        return jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), start, axis=-1)

    return jax.tree.map(put, whole, part)


@compiled(donate_argnums=0)
def _added(total: Sums | None, found: Amplitudes, waves: Array, mixtures: Array | None) -> Sums:
    def at_momenta(values: Array) -> Array:
        values = _product("kr,ros->kos", waves, values)
        return values if mixtures is None else _product("kno,kos->kns", mixtures, values)

    def of_momentum(pair: tuple[Array, Array]) -> tuple[Array, ...]:
        excited, commutator = pair
        means = (jnp.stack(pair) * found.state.conj()).sum(axis=-1)
        return (
            row_products(excited, excited).conj(),
            row_products(excited, commutator).conj(),
            means,
        )

    pair = at_momenta(found.excited), at_momenta(found.commutator)
    matrices = jax.lax.map(of_momentum, pair) if hardware().is_cpu else jax.vmap(of_momentum)(pair)
    sums = Sums._make([*matrices, (abs(found.state).astype(float) ** 2).sum()])
    if mixtures is not None:  # They are small, and the poles are taken from them.
        sums = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, float)), sums)
    return sums if total is None else jax.tree.map(jnp.add, total, sums)


def _product(subscripts: str, matrix: Array, values: Array) -> Array:
    """In single precision, and from real products, which take a CPU far less time."""

    def of_parts(left: Array, right: Array) -> Array:
        return contract(subscripts, left.astype(jnp.float32), right)

    if not (jnp.iscomplexobj(matrix) or jnp.iscomplexobj(values)):
        return of_parts(matrix, values)
    real, imaginary = of_parts(matrix.real, values.real), of_parts(matrix.imag, values.real)
    if jnp.iscomplexobj(values):
        real -= of_parts(matrix.imag, values.imag)
        imaginary += of_parts(matrix.real, values.imag)
    return jax.lax.complex(real, imaginary)
