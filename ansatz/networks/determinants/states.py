"""A determinant of orbitals or of pairs, with neural backflow if it is asked for."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int, PyTree
from scipy.linalg import solve_triangular

from ansatz.networks.determinants import amplitudes
from ansatz.networks.determinants.backflow import Backflow, Stencil, row_weights
from ansatz.networks.determinants.beside_bosons import LowRankFermionUpdates, without_bosons
from ansatz.networks.determinants.updates import BackflowUpdates, DeterminantUpdates
from ansatz.networks.encoding import Table, check_configs
from ansatz.networks.pairs.amplitudes import JITTER
from ansatz.numerics.products import contract

GRADIENT_COPIES = 6
# Hidden units start with inputs of about this size, most of it from their own site and one other.
FIRST_SPREAD, FAINT_INPUT = 1.0, 0.3
# A factor on the inputs, whose gradient goes through a readout that starts at zero and stays small.
INPUT_GAIN = 6.0


class Determinant(nn.Module):
    """ψ(s) = det Φ[occupied modes], times a sign that makes it the amplitude of a free state.

    Training changes Φ = (1 + X) Φ₀ from the orbitals Φ₀ of a mean field. With no translations it
    is simply Φ₀ + X.

    sites, spins: a site has one mode, or two.
    numbers: of all particles, or of those with spin up and down, each in orbitals of their own.
    is_paired: the modes with spin down count when they are empty, and orbitals mix them with those
        with spin up. That is a BCS state at fixed numbers, and so a product of pairs.
    translations, boundary_signs: of the sites, as in `PairState`. They leave X as it is.
    hidden, stencil: with hidden units, each row of Φ is mixed with others as `Backflow` says.
    beside_bosons: whether a configuration has an entry of bosons on each site, which it skips.
    """

    sites: int
    spins: int
    numbers: tuple[int, ...]
    is_paired: bool = False
    translations: Table = ()
    boundary_signs: Table = ()
    dtype: Any = jnp.float32
    hidden: int = 0
    stencil: Stencil | None = None
    beside_bosons: bool = False

    spin: ClassVar[float] = 0.5

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch modes"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        configs = without_bosons(configs, self.spins) if self.beside_bosons else configs
        shape = self.sites * self.spins // self._blocks, self.orbital_count
        if self.translations:
            shape = self.sites * self.spins // len(self.translations), shape[0]
        params = {"changes": self.param("changes", nn.initializers.zeros, shape, self.dtype)}
        params |= self._backflow_parameters() if self.hidden else {}
        reference = self.variable("reference", "orbitals", self._random_orbitals).value
        rows = jnp.reshape(configs, (-1, configs.shape[-1]))
        orbitals = self._orbitals(params["changes"], reference)
        return self._log_psi(orbitals, self._backflow(params), rows).reshape(configs.shape[:-1])

    @property
    def orbital_count(self) -> int:
        return (
            self.numbers[0] + self.sites - self.numbers[1] if self.is_paired else sum(self.numbers)
        )

    @property
    def _blocks(self) -> int:
        return 1 if self.is_paired else len(self.numbers)

    @property
    def _is_complex(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.complexfloating))

    @nn.nowrap
    def _holes(self) -> np.ndarray:
        return np.arange(self.sites * self.spins, dtype=np.int32) % 2 * self.is_paired

    @nn.nowrap
    def _mask(self) -> np.ndarray:
        """Where Φ may be nonzero."""
        rows = np.arange(self.sites * self.spins)[:, None] % self._blocks
        return rows == (np.arange(self.orbital_count) >= self.numbers[0]) % self._blocks

    @nn.nowrap
    def _stencil(self) -> Stencil:
        return self.stencil if self.hidden and self.stencil else Stencil.of_lone_sites(self.sites)

    @nn.nowrap
    def _repeated(self, rows: Array, reference: Array) -> Array:
        """X Φ₀, from the rows of X for one cell. With two blocks they join no two spins."""
        moved, spins, blocks = np.array(self.translations), np.arange(self.spins), self._blocks
        signs = np.repeat(self.boundary_signs or np.ones_like(moved), self.spins, axis=1)
        firsts = np.unique(moved.min(axis=0))
        firsts, moved = (
            (self.spins * x[..., None] + spins).reshape(*x.shape[:-1], -1) for x in (firsts, moved)
        )
        images = reference[moved.astype(np.int32)] * signs[..., None].astype(np.float32)
        rows = rows.reshape(-1, blocks, rows.shape[1])
        images = images.reshape(len(moved), -1, blocks, images.shape[2])
        products = contract("abm,tmbc->tabc", rows, images).reshape(len(reference), -1)
        order = np.argsort(moved[:, firsts].ravel()).astype(np.int32)
        return products[order] * signs[:, firsts].reshape(-1, 1)[order].astype(np.float32)

    @nn.nowrap
    def _wide_dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(complex if self._is_complex else float)

    @nn.nowrap
    def _random_orbitals(self) -> Array:
        mask = self._mask()
        orbitals = jax.random.normal(self.make_rng("params"), mask.shape, self._wide_dtype())
        return orbitals * mask / math.sqrt(self.sites)

    @nn.nowrap
    def _orbitals(self, changes: Array, reference: Array) -> Array:
        """Φ in the widest precision, with the jitter of `pairs.amplitudes.jittered`."""
        mask, dtype = self._mask(), self._wide_dtype()
        if self.translations:
            changes = self._repeated(changes, reference.astype(changes.dtype))
        elif self._blocks == 2:
            changes = jnp.where(mask, jnp.repeat(changes, 2, axis=0), 0)
        size = JITTER * math.sqrt(jnp.finfo(dtype).eps / self.sites)
        noise = size * mask * np.random.default_rng(0).uniform(-1, 1, mask.shape)
        return reference.astype(dtype) + noise.astype(dtype) + changes.astype(dtype)

    @nn.nowrap
    def _backflow_parameters(self) -> dict[str, Array]:
        stencil, dtype = self._stencil(), jnp.finfo(self.dtype).dtype
        outputs, parts = 1 + self.spins * stencil.width, 1 + self._is_complex
        shapes = {
            "biases": (max(stencil.classes) + 1, self.hidden),
            "embedding": (stencil.kinds, stencil.width, 2**self.spins, self.hidden),
            "readout": (stencil.kinds, outputs, parts, self.hidden),
        }

        def first_embedding(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            """A unit attends most to its own site, and to one other in turn."""
            slots, units = np.arange(stencil.width)[:, None, None], np.arange(self.hidden)
            is_attended = (slots == 0) | (slots == units % stencil.width)
            sizes = FIRST_SPREAD / INPUT_GAIN / 2**0.5 * np.where(is_attended, 1, FAINT_INPUT)
            return sizes.astype(dtype) * jax.random.normal(key, shape, dtype)

        starts = {"embedding": first_embedding}
        return {
            name: self.param(name, starts.get(name, nn.initializers.zeros), shape, dtype)
            for name, shape in shapes.items()
        }

    @nn.nowrap
    def _backflow(self, params: PyTree) -> Backflow | None:
        if not self.hidden:
            return None
        biases = params["biases"][np.array(self._stencil().classes, np.int32)]
        readout = params["readout"] / math.sqrt(self.hidden)
        return Backflow(INPUT_GAIN * biases, INPUT_GAIN * params["embedding"], readout)

    @nn.nowrap
    def _log_psi(self, orbitals: Array, backflow: Backflow | None, configs: Array) -> Array:
        stencil, holes = self._stencil(), self._holes()
        sources, links = stencil.sources_and_links(holes)
        logs, changes = 0, jnp.zeros((len(configs), *links.shape), orbitals.dtype)
        if backflow:
            logs, changes = backflow(stencil, configs)  # type: ignore[assignment]
        weights = row_weights(changes, jnp.asarray(links.astype(orbitals.dtype)))
        arrays = jnp.asarray(holes), jnp.asarray(sources)
        return logs + amplitudes.log_amplitudes(orbitals, *arrays, weights, configs)

    @nn.nowrap
    def orbitals_of(self, variables: PyTree) -> Array:
        """Φ, before any backflow."""
        return self._orbitals(variables["params"]["changes"], variables["reference"]["orbitals"])

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> DeterminantUpdates | LowRankFermionUpdates:
        orbitals, backflow = self.orbitals_of(variables), self._backflow(variables["params"])
        shared = orbitals, self._holes(), self._stencil(), backflow
        own = DeterminantUpdates(*shared) if backflow is None else BackflowUpdates(*shared)
        return LowRankFermionUpdates(own, self.spins) if self.beside_bosons else own

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        if configs.shape[-1] != (modes := self.sites * (self.spins + self.beside_bosons)):
            raise ValueError(
                f"The determinant has {modes} modes, and a configuration has "
                f"{configs.shape[-1]}. Build the model for this Hamiltonian."
            )
        check_configs(without_bosons(configs, self.spins) if self.beside_bosons else configs, 0.5)

    @nn.nowrap
    def has_real_amplitudes(self) -> bool:
        return not self._is_complex

    @nn.nowrap
    def row_bytes(self, variables: PyTree) -> int:
        modes = self.sites * self.spins
        return GRADIENT_COPIES * modes * self.orbital_count * self._wide_dtype().itemsize

    @nn.nowrap
    def with_orbitals(self, fresh: PyTree, orbitals: np.ndarray) -> PyTree:
        """Fresh variables, for the state that these columns span."""
        triangle = np.linalg.cholesky(orbitals.conj().T @ orbitals)
        orthonormal = solve_triangular(triangle, orbitals.conj().T, lower=True).conj().T
        return {**fresh, "reference": {"orbitals": orthonormal.astype(self._wide_dtype())}}

    @nn.nowrap
    def grown_from(
        self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int
    ) -> PyTree:
        """The variables for the state of one with less backflow, another cell, or a real one."""
        if not isinstance(smaller, Determinant) or smaller._is_complex > self._is_complex:
            return None
        is_alike = smaller.is_paired == self.is_paired and smaller._blocks >= self._blocks
        if not is_alike or smaller.orbital_count != self.orbital_count:
            return None
        orbitals = np.asarray(smaller.orbitals_of(variables))
        grown = self.with_orbitals(jax.device_get(fresh), orbitals)
        if not smaller.hidden:
            return grown
        ours, theirs = self._stencil(), smaller._stencil()
        is_within = theirs.neighbours == tuple(row[: theirs.width] for row in ours.neighbours)
        if self.hidden < smaller.hidden or not is_within or ours[2:] != theirs[2:]:
            return None
        return grown | {"params": self._widened(grown["params"], variables["params"], smaller)}

    @nn.nowrap
    def _widened(self, fresh: PyTree, old: PyTree, smaller: "Determinant") -> PyTree:
        """The old hidden units come first, and the new ones have no readout yet."""
        params, hidden = jax.tree.map(np.array, fresh), smaller.hidden
        ours, theirs = self._stencil().width, smaller._stencil().width
        params["biases"][:, :hidden] = old["biases"]
        params["embedding"][..., :hidden] = 0
        params["embedding"][:, :theirs, :, :hidden] = old["embedding"]
        outputs = [0, *(1 + ours * np.arange(self.spins)[:, None] + np.arange(theirs)).ravel()]
        readout = np.asarray(old["readout"]) * math.sqrt(self.hidden / hidden)
        params["readout"][:, outputs, : readout.shape[2], :hidden] = readout
        return params
