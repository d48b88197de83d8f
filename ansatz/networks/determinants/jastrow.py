"""The Jastrow factors of fermions: Gutzwiller, density, spin and doublon–holon."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int, PyTree

from ansatz.networks.determinants.backflow import site_states
from ansatz.networks.determinants.beside_bosons import FermionUpdates, without_bosons
from ansatz.networks.encoding import Table, check_configs
from ansatz.networks.sharing import sharing, site_orbits
from ansatz.numerics.products import dot
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal, choose

# On a site that is empty, up, down or doubly occupied.
CHARGE, SPIN, DOUBLON, HOLON = np.array([[-1, 0, 0, 1], [0, 1, -1, 0], [0, 0, 0, 1], [1, 0, 0, 0]])
# For each term, its couplings between two sites: what each of them multiplies on either site.
BETWEEN_SITES = {
    "density": {"density": (CHARGE, CHARGE)},
    "spin": {"spin": (SPIN, SPIN)},
    "doublon_holon": {"doublon_holon": (DOUBLON, HOLON), "doublon_doublon": (DOUBLON, DOUBLON)},
}
TERMS = ("gutzwiller", *BETWEEN_SITES)


class OccupationJastrow(nn.Module):
    """log ψ = Σᵢ gᵢ dᵢ + Σᵢ<ⱼ [vᵢⱼ qᵢqⱼ + uᵢⱼ mᵢmⱼ + wᵢⱼ (dᵢhⱼ + hᵢdⱼ) + xᵢⱼ dᵢdⱼ].

    q = n − 1 and m = n↑ − n↓. d marks a doubly occupied site, and h an empty one. Without spin
    there is only v, and q = 2n − 1.

    terms: any of "gutzwiller" (g), "density" (v), "spin" (u) and "doublon_holon" (w and x).
    translations: a row for each, which says where every site goes. They leave the factor as it is.
    beside_bosons: as in `Determinant`.
    """

    sites: int
    spins: int
    terms: tuple[str, ...] = TERMS
    translations: Table = ()
    dtype: Any = jnp.float32
    beside_bosons: bool = False

    spin: ClassVar[float] = 0.5

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch modes"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        configs = without_bosons(configs, self.spins) if self.beside_bosons else configs
        zeros, states = nn.initializers.zeros, site_states(jnp.asarray(configs), self.spins)
        params = {
            name: self.param(name, zeros, (size,), self.dtype)
            for name, size in self._sizes().items()
        }
        logs: Any = 0
        for matrix, left, right in self._forms(params):
            x, y = (jnp.asarray(each, matrix.real.dtype)[states] for each in (left, right))
            logs += (dot(x, matrix) * y).sum(axis=-1)
        return logs

    @nn.nowrap
    def _between_sites(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        if self.spins == 1:
            return {"density": (CHARGE[::3], CHARGE[::3])}
        return {k: x for term in self.terms for k, x in BETWEEN_SITES.get(term, {}).items()}

    @nn.nowrap
    def _numbers(self) -> np.ndarray:
        return sharing(self.translations, (), self.sites, per_site=1, parity=1).numbers

    @nn.nowrap
    def _sizes(self) -> dict[str, int]:
        sizes = dict.fromkeys(self._between_sites(), int(self._numbers().max()) + 1)
        if "gutzwiller" in self.terms:
            sizes["gutzwiller"] = int(site_orbits(self.translations, self.sites).max()) + 1
        return sizes

    @nn.nowrap
    def _forms(self, params: PyTree) -> list[tuple[Array, np.ndarray, np.ndarray]]:
        """Each is Σᵢⱼ matrix[i, j] · left[state of i] · right[state of j]."""
        forms, is_apart = [], ~np.eye(self.sites, dtype=bool)
        for name, (left, right) in self._between_sites().items():
            matrix = jnp.where(is_apart, params[name][self._numbers()], 0)
            forms.append((matrix / 2 if (left == right).all() else matrix, left, right))
        if "gutzwiller" in params:
            orbits = site_orbits(self.translations, self.sites).astype(np.int32)
            forms.append((jnp.diag(params["gutzwiller"][orbits]), DOUBLON, DOUBLON))
        return forms

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(without_bosons(configs, self.spins) if self.beside_bosons else configs, 0.5)

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> "OccupationUpdates | FermionUpdates":
        half: Any = 0
        for matrix, left, right in self._forms(variables["params"]):
            half += jnp.kron(matrix, np.outer(left, right).astype(matrix.dtype))
        own = OccupationUpdates(half + half.T, self.spins)
        return FermionUpdates(own, self.spins) if self.beside_bosons else own

    @nn.nowrap
    def grown_from(
        self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int
    ) -> PyTree:
        """The variables for the same factor as one with more translations, fewer terms, or real."""
        if not isinstance(smaller, OccupationJastrow) or not {*smaller.terms} <= {*self.terms}:
            return None
        if self.translations and not {*self.translations} <= {*smaller.translations}:
            return None
        params = jax.tree.map(np.array, fresh["params"])
        for name, old in jax.device_get(variables["params"]).items():
            ours, theirs = (
                site_orbits(x.translations, x.sites) if name == "gutzwiller" else x._numbers()
                for x in (self, smaller)
            )
            if np.iscomplexobj(old) > np.iscomplexobj(params[name]):
                return None
            params[name][ours] = old[theirs]
        return {"params": params}


class OccupationUpdates(NamedTuple):
    """The `LocalUpdates` of log ψ = ½ xᵀCx, where x marks the state of each site with a 1."""

    couplings: Inexact[Array, "places places"]
    spins: int

    @property
    def site_couplings(self) -> Array:
        """The C of log |ψ|."""
        return self.couplings.real

    def _field(self, states: Array, couplings: Array) -> tuple[Array, Array]:
        marks = jax.nn.one_hot(states, 2**self.spins, dtype=couplings.real.dtype)
        marks = marks.reshape(len(states), -1)
        return marks, dot(marks, couplings)

    def evaluate(self, configs: Array) -> Evaluation:
        states = site_states(configs, self.spins)
        marks, field = self._field(states, self.site_couplings)
        return Evaluation((marks * field).sum(axis=-1), (states, field))

    def _steps(self, states: Array, modes: Array, is_flipped: Array) -> list[tuple[Array, Array]]:
        """The places in x before and after each mode of a move is flipped, one after the other.

        states: of the site of each mode. The last axis lists the modes of a move.
        """
        sites, bits = modes // self.spins, is_flipped * (1 + modes % self.spins)
        steps = []
        for k in range(modes.shape[-1]):
            old = states[..., k]
            for earlier in range(k):
                old ^= jnp.where(sites[..., earlier] == sites[..., k], bits[..., earlier], 0)
            first = sites[..., k] * 2**self.spins
            steps.append((first + old, first + (old ^ bits[..., k])))
        return steps

    def _log_ratio(self, couplings: Array, field: Array, steps: list[tuple[Array, Array]]) -> Array:
        """h·Δx + ½ ΔxᵀCΔx, with h = Cx. The steps have the axes (batch, move)."""
        total: Any = 0
        for k, (old, new) in enumerate(steps):
            at_new, at_old = (
                jnp.take_along_axis(field, x, 1, mode="promise_in_bounds") for x in (new, old)
            )
            total += at_new - at_old + (couplings[new, new] + couplings[old, old]) / 2
            total -= couplings[new, old]
            for before, after in steps[:k]:
                total += couplings[after, new] - couplings[after, old]
                total -= couplings[before, new] - couplings[before, old]
        return total

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        states, field = before.cache
        own = jnp.take_along_axis(states, change.sites // self.spins, axis=1)
        steps = self._steps(*(x[:, None] for x in (own, change.sites, change.old != change.new)))
        log_ratio = self._log_ratio(self.site_couplings, field, steps)[:, 0]
        return Proposal(2 * log_ratio, (steps, moved))

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        (steps, moved), field = proposal.pending, before.cache[1]
        for old, new in steps:
            field += self.site_couplings[new[:, 0]] - self.site_couplings[old[:, 0]]
        cache = site_states(moved, self.spins), field
        return choose(accepted, Evaluation(before.log_density + proposal.log_ratio, cache), before)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        states, modes = site_states(configs, self.spins), jnp.asarray(moves.sites)
        steps = self._steps(states[:, modes // self.spins], modes, jnp.asarray(moves.shifts) != 0)
        _, field = self._field(states, self.couplings)
        return jnp.exp(self._log_ratio(self.couplings, field, steps))
