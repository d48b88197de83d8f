"""Pair-product states of spins ½: fermions in pairs, projected on one for each site."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int, PyTree
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csgraph

from ansatz.networks.encoding import Table, check_configs, check_parameter_dtype, check_site_table
from ansatz.networks.pairs import amplitudes
from ansatz.networks.pairs.mean_field import pair_matrix
from ansatz.networks.pairs.total_spin import Rotations, projector
from ansatz.networks.pairs.updates import PairUpdates
from ansatz.networks.sharing import Sharing, sharing
from ansatz.numerics.inspection import tree_bytes
from ansatz.numerics.products import contract
from ansatz.numerics.sums import log_sum_and_shares

# ψ does not depend on the size of F, but the meaning of a diagonal shift does.
TYPICAL_ENTRY = 0.25
# Relative, between the entries of F that a larger cell unties. Under a projection exact copies
# would get the same gradient, and never part.
SPLIT_NOISE = 3e-3
MOST_SITES, MOST_ANGLES = 1024, 64
GRADIENT_COPIES = 8


class PairState(nn.Module):
    """ψ(s) = ⟨s| (Σ F[iσ, jτ] c†ᵢσ c†ⱼτ)^(N/2) |0⟩, with ⟨s| in the order of the sites.

    translations: a row for each shift by whole cells, which says where every site goes. Pairs that
        they carry into each other share a parameter.
    boundary_signs: a row for each translation, with −1 where a site crosses an antiperiodic edge.
    dtype: of the parameters. A real state has signs too; a complex one is holomorphic.
    total_sz: the sector of the configurations; for a determinant or a total spin, 0 by default.
    total_spin, spin_angles: project on this whole number, by a sum over this many angles.
    """

    translations: Table = ()
    boundary_signs: Table = ()
    dtype: Any = None
    total_sz: float | None = None
    total_spin: int | None = None
    spin_angles: int = 8

    spin: ClassVar[float] = 0.5
    mixes_sz: ClassVar[bool]  # Whether F also pairs parallel spins.
    has_parity: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            check_parameter_dtype(self.dtype)
        for name in ("translations", "boundary_signs"):
            rows = np.asarray(getattr(self, name), int).tolist()
            object.__setattr__(self, name, tuple(map(tuple, rows)))
        if self.boundary_signs and np.shape(self.boundary_signs) != np.shape(self.translations):
            raise ValueError("boundary_signs must have the shape of translations.")
        if not 1 <= self.spin_angles <= MOST_ANGLES:
            raise ValueError(
                f"spin_angles = {self.spin_angles} is not valid. Use 1 to {MOST_ANGLES}."
            )
        spin = self.total_spin
        if self.total_sz is None and (spin is not None or not self.mixes_sz):
            object.__setattr__(self, "total_sz", 0)
        if spin is not None and (spin % 1 or self._sz % 1 or spin < abs(self._sz)):
            raise ValueError(
                f"total_spin = {spin} does not fit total_sz = {self._sz:g}. Use a whole "
                "number that is at least |total_sz|, on an even number of sites."
            )
        super().__post_init__()

    @property
    def _sz(self) -> float:
        return self.total_sz or 0

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        shared, dtype = self._sharing(configs.shape[-1]), self._dtype()
        pairs = self.param(
            "pairs", nn.initializers.normal(TYPICAL_ENTRY), (shared.parameter_count,), dtype
        )
        # As a variable, so that states that differ only in their boundaries compile once.
        signs = self.variable("boundary", "signs", jnp.asarray, shared.signs, np.float32).value

        rows = jnp.reshape(configs, (-1, configs.shape[-1]))
        values, numbers, signs, weights = self._terms(pairs, signs, rows.shape[1])
        logs = amplitudes.log_amplitudes(values, numbers, signs, self._padded(rows))
        log_psi, _ = log_sum_and_shares(logs + np.log(weights + 0j).astype(logs.dtype))
        return log_psi.reshape(configs.shape[:-1])

    @nn.nowrap
    def _dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.dtype or float)

    @nn.nowrap
    def _partners(self, sites: int) -> int:
        """The number of further sites whose fixed spins pair with those that are left over."""
        if self.mixes_sz or self.total_spin is not None:
            return sites % 2
        return round(2 * abs(self._sz))

    @nn.nowrap
    def _padded(self, configs: Array) -> Array:
        widths = (0, 0), (0, self._partners(configs.shape[1]))
        return jnp.pad(configs, widths, constant_values=1 if self._sz < 0 else -1)

    @nn.nowrap
    def _sharing(self, sites: int) -> Sharing:
        per_site, parity = (2, -1) if self.mixes_sz else (1, 0)
        partners = self._partners(sites)
        if not self.translations:  # So that the size of F alone says how it is numbered.
            sites, partners = sites + partners, 0
        return sharing(self.translations, self.boundary_signs, sites, per_site, parity, partners)

    @nn.nowrap
    def _rotations(self, total_spin: int) -> Rotations:
        turns = self.spin_angles if self.mixes_sz else 1
        return projector(total_spin, round(self._sz), self.spin_angles, turns)

    @nn.nowrap
    def _terms(self, pairs: Array, signs: Array, sites: int) -> tuple[Array, Array, Array, Any]:
        """Each term's F as values[numbers] · signs, in the widest precision, and its weight."""
        pairs = pairs.astype(jnp.promote_types(pairs.dtype, jax.dtypes.canonicalize_dtype(float)))
        numbers, signs = jnp.asarray(self._sharing(sites).numbers), signs.astype(pairs.real.dtype)
        if self.total_spin is None:
            return pairs[None], numbers, signs, np.ones(1)
        matrix = pairs[numbers] * signs
        if not self.mixes_sz:
            matrix = jnp.kron(matrix, jnp.array([[0, 1], [0, 0]], signs.dtype))
            matrix -= matrix.T
        rotations, weights = self._rotations(self.total_spin)
        turns = jnp.asarray(rotations, jnp.result_type(matrix, rotations.dtype.type(0).item()))
        turned = contract("kab,ibjd,kcd->kiajc", turns, matrix.reshape(sites, 2, sites, 2), turns)
        numbers = jnp.arange(matrix.size, dtype=jnp.int32).reshape(matrix.shape)
        return turned.reshape(len(turns), -1), numbers, jnp.ones(matrix.shape, signs.dtype), weights

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        sites = configs.shape[-1]
        check_configs(configs, 0.5)
        if self.translations:
            check_site_table("translations", self.translations, len(self.translations[0]), configs)
        if sites > MOST_SITES:
            raise ValueError(f"A pair state takes at most {MOST_SITES:,} sites. Use a network.")
        if (self.total_spin or 0) > sites / 2:
            raise ValueError(
                f"total_spin = {self.total_spin} is impossible on {sites} sites. Use at most "
                f"{sites // 2}."
            )
        fixes_sz = not self.mixes_sz or self.total_spin is not None
        if fixes_sz and ((sites / 2 + self._sz) % 1 or abs(self._sz) > sites / 2):
            raise ValueError(
                f"total_sz = {self._sz:g} is impossible on {sites} sites. Give the model the "
                "total_sz of the Hamiltonian."
            )

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> PairUpdates:
        signs = variables["boundary"]["signs"]
        values, numbers, signs, weights = self._terms(
            variables["params"]["pairs"], signs, self._sites(signs)
        )
        is_skew = self.mixes_sz or self.total_spin is not None
        pairs = amplitudes.jittered(values[:, numbers] * signs, is_skew)
        return PairUpdates(pairs, weights, self._padded, is_skew, self.has_parity)

    @nn.nowrap
    def _sites(self, signs: Array) -> int:
        """The number of sites, from the size of F. It may count the partner of an odd spin."""
        if self.translations:
            return len(self.translations[0])
        return len(signs) // 2 if self.mixes_sz else len(signs) - self._partners(0)

    @nn.nowrap
    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> float:
        """A translation reorders the fermions, and carries some across the boundary."""
        row, sites = tuple(permutation.tolist()), len(permutation)
        if flip or row not in self.translations or self._partners(sites):
            return 0
        graph = coo_array((np.ones(sites), (np.arange(sites), permutation)))
        swaps = sites - csgraph.connected_components(graph)[0]
        crossings = self.boundary_signs[self.translations.index(row)] if self.boundary_signs else 1
        return float((-1) ** swaps * np.prod(crossings))

    @nn.nowrap
    def has_real_amplitudes(self) -> bool:
        is_turned = self.mixes_sz and self.total_spin is not None
        return not (is_turned or jnp.issubdtype(self._dtype(), jnp.complexfloating))

    @nn.nowrap
    def row_bytes(self, variables: PyTree) -> int:
        """A projection on the total spin also holds the slopes in each of its turned matrices."""
        terms = 0 if self.total_spin is None else len(self._rotations(self.total_spin).weights)
        tables = 8 * terms * tree_bytes(variables["boundary"])
        return GRADIENT_COPIES * (tree_bytes(variables["params"]) + tables)

    @nn.nowrap
    def _variables(self, matrix: np.ndarray, sites: int) -> PyTree:
        shared = self._sharing(sites)
        pairs = shared.fitted(matrix)
        if abs(pairs[shared.numbers] * shared.signs - matrix).max() > 1e-4 * abs(matrix).max():
            raise ValueError(
                "The state does not repeat with the model's translations and boundary signs. Use "
                "a larger cell, or the same boundaries in both."
            )
        if not jnp.issubdtype(self._dtype(), jnp.complexfloating):
            if abs(pairs.imag).max() > 1e-8 * abs(pairs).max():
                raise ValueError("The state is complex, and the model real. Use a complex dtype.")
            pairs = pairs.real
        pairs = pairs * TYPICAL_ENTRY / np.sqrt(np.mean(abs(pairs) ** 2))
        return {
            "params": {"pairs": pairs.astype(self._dtype())},
            "boundary": {"signs": shared.signs.astype(np.float32)},
        }

    @nn.nowrap
    def with_pairs(self, matrix: np.ndarray) -> PyTree:
        """The variables for this F. Without translations, it includes any partners' sites."""
        sites = len(matrix) // (1 + self.mixes_sz)
        return self._variables(matrix, len(self.translations[0]) if self.translations else sites)

    @nn.nowrap
    def from_mean_field(
        self, hopping: ArrayLike, pairing: ArrayLike | None = None, field: ArrayLike | None = None
    ) -> PyTree:
        """The variables of the ground state of a mean field, to pass as `params`.

        H = −Σ tᵢⱼ c†ᵢ·cⱼ + Σ (Δᵢⱼ c†ᵢ↑ c†ⱼ↓ + h.c.) − Σ hᵢ·Sᵢ, with `hopping` t and `pairing` Δ of
        shape (sites, sites), and `field` h of shape (sites, 3). For a Pfaffian, t and Δ may have
        the shape (sites, 2, sites, 2), with spin up first.
        """
        sites = len(np.atleast_1d(hopping))
        self.check_configs(jnp.ones((1, sites), jnp.int32))
        ups = None if self.mixes_sz else (sites + self._partners(sites) * np.sign(self._sz)) / 2
        matrix = pair_matrix(hopping, pairing, field, None if ups is None else int(ups))
        return self._variables(matrix if self.mixes_sz else matrix[::2, 1::2], sites)

    @nn.nowrap
    def grown_from(
        self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int
    ) -> PyTree:
        """The variables for the F of a state of a smaller cell, a real one, or a determinant."""
        if not isinstance(smaller, PairState) or (smaller.mixes_sz and not self.mixes_sz):
            return None
        pairs, signs = variables["params"]["pairs"], variables["boundary"]["signs"]
        matrix = np.asarray(pairs)[smaller._sharing(sites).numbers] * np.asarray(signs)
        if self.mixes_sz and not smaller.mixes_sz:
            matrix = np.kron(matrix, [[0, 1], [0, 0]])
            matrix = matrix - matrix.T
        if matrix.shape != self._sharing(sites).numbers.shape:
            return None
        grown = self._variables(matrix, sites)
        if len(self.translations) < len(smaller.translations):
            own = np.asarray(grown["params"]["pairs"])
            noise = SPLIT_NOISE * np.random.default_rng(0).normal(size=own.shape)
            grown["params"]["pairs"] = (own * (1 + noise)).astype(own.dtype)
        return grown


class PairDeterminant(PairState):
    """ψ(s) = ± det F[up sites, down sites]: every pair has one spin up and one down.

    A symmetric F makes each pair a singlet. The sign is that of the order of the fermions.
    """

    mixes_sz = False


class PairPfaffian(PairState):
    """ψ(s) = Pf F[(i, sᵢ), (j, sⱼ)]: any pairing, as for order in the plane or no conserved Sᶻ.

    It reads `total_sz` only to project on a total spin.
    """

    mixes_sz = True


class BogoliubovState(PairPfaffian):
    """A Pfaffian whose spins are the occupations of fermions, with their parity fixed by F."""

    has_parity = True
