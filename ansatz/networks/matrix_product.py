"""The matrix-product state, for chains and ladders of any spin."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int, PyTree
from scipy.special import ndtri

from ansatz.networks.encoding import (
    Spins,
    check_configs,
    check_parameter_dtype,
    check_site_table,
    level_count,
    own_levels,
    sector_quanta,
    site_values,
)
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.products import contract, row_products
from samplers.distributions import Categorical
from samplers.mcmc.moves import CONFIG_DTYPE, Moves, level_index
from samplers.mcmc.targets import Evaluation, Reevaluating
from samplers.programs.sites import sample
from samplers.support.hardware import CPU_CACHE_BUDGET, hardware

Tensors = Inexact[Array, "sites levels bond bond"]

# The charge of a state of a bond that is not in use. No sum of levels reaches it.
UNUSED = -(2**20)
NO_LEVEL = 2**22


class MatrixProduct(nn.Module):
    """ψ(s) = (A₁[s₁] A₂[s₂] ⋯ A_N[s_N])₀₀, with a matrix for each site and level.

    bond: the size of the matrices.
    order: the sites as the product visits them; by default by their numbers.
    total_sz: the one sector in which ψ is not zero. Each state of a bond then has a fixed charge,
        which is Σ (m + S) over the sites before it.
    """

    bond: int = 32
    order: tuple[int, ...] = ()
    dtype: Any = jnp.float32
    spin: Spins = 0.5
    total_sz: float | None = None

    def __post_init__(self) -> None:
        check_parameter_dtype(self.dtype)
        level_count(self.spin)
        if self.bond < 1:
            raise ValueError(f"bond={self.bond} is not valid. Use 1 or more.")
        object.__setattr__(self, "order", tuple(np.asarray(self.order, int).tolist()))
        super().__post_init__()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        sites, levels = configs.shape[-1], level_count(self.spin)
        normal = nn.initializers.normal(self.bond**-0.5)
        self.param("tensors", normal, (sites, levels, self.bond, self.bond), self.dtype)
        self.variable("bonds", "charges", lambda: jnp.asarray(self._first_charges(sites)))
        log_psi = self.local_updates(self.variables).log_psi(jnp.reshape(configs, (-1, sites)))
        return log_psi.reshape(configs.shape[:-1])

    @nn.nowrap
    def _first_charges(self, sites: int) -> np.ndarray:
        """Spread normally about an even filling, as far as the two ends allow."""
        charges = np.zeros((sites + 1, self.bond), int)
        if self.total_sz is not None:
            total = sector_quanta(self.total_sz, sites, self.spin)
            spread = ndtri((np.arange(self.bond) + 0.5) / self.bond) * level_count(self.spin) / 2
            spread = spread[abs(spread).argsort()]
            spread[0] = 0  # So one path at least leads from end to end.
            highest = np.cumsum([0, *self._quanta_of(sites).max(axis=1)])[:, None]
            lowest = total - (highest[-1] - highest)
            charges = (total * highest + highest[-1] // 2) // highest[-1] + np.round(spread)
            charges = charges.clip(np.maximum(lowest, 0), np.minimum(highest, total))
        charges[[0, -1], 1:] = UNUSED
        return charges.astype(np.int32)

    @nn.nowrap
    def _line(self, sites: int) -> np.ndarray:
        return np.array(self.order or range(sites), np.int32)

    @nn.nowrap
    def _quanta_of(self, sites: int) -> np.ndarray:
        values = site_values(self.spin, sites)[self._line(sites)]
        return (values - values[:, :1]) // 2

    @nn.nowrap
    def level_charges(self, sites: int) -> Int[np.ndarray, "sites levels"]:
        """What each level adds to the charge, along the line. No bond takes a missing level."""
        is_own = own_levels(self.spin, sites)[self._line(sites)]
        quanta = self._quanta_of(sites) * (self.total_sz is not None)
        return np.where(is_own, quanta, NO_LEVEL).astype(np.int32)

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, self.spin)
        if self.order:
            check_site_table("order", (self.order,), len(self.order), configs)

    @nn.nowrap
    def has_real_amplitudes(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.complexfloating)

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> "Chain":
        tensors, charges = variables["params"]["tensors"], variables["bonds"]["charges"]
        quanta = self.level_charges(len(tensors))
        before, after = charges[:-1, None, :, None], charges[1:, None, None]
        allowed = (before + quanta[..., None, None] == after) & (before != UNUSED)
        return Chain(jnp.where(allowed, tensors, 0), self._line(len(tensors)))

    @nn.nowrap
    def gram(self, variables: PyTree, left: Array, right: Array, real_dtype: Any) -> Array:
        """O(s) O(s′)† = Σₖ δ(sₖ, s′ₖ) (Lₖ·L̄′ₖ)(Rₖ·R̄′ₖ) / ψψ̄′, from the vectors beside site k."""
        chain = self.local_updates(variables)
        dtype = jnp.promote_types(chain.tensors.dtype, real_dtype)

        def factors(configs: Array) -> tuple[Array, Array, Array]:
            levels, before, after, overlaps, _ = chain.surroundings(configs)
            return levels, (before / overlaps[..., None]).astype(dtype), after.astype(dtype)

        def add(total: Array, site: Any) -> tuple[Array, None]:
            (levels, a, b), (other_levels, c, d) = site
            products = row_products(a, c) * row_products(b, d)
            return total + jnp.where(levels[:, None] == other_levels, products, 0), None

        zeros = jnp.zeros((len(left), len(right)), dtype)
        return _along_chain(add, zeros, (factors(left), factors(right)))[0]

    @nn.nowrap
    def draw(self, variables: PyTree, key: Array, shape: tuple[int, int]) -> Array:
        """Independent samples of |ψ|², of shape (count, sites), one site after another."""
        chain, (count, sites) = self.local_updates(variables), shape
        if sites != (expected := len(chain.order)):
            raise ValueError(
                f"shape={shape} is not valid. Use (count, {expected}), for these sites."
            )

        def choose(vectors: Array, site: Any) -> tuple[Array, Array]:
            tensor, density, key = site
            options = contract("ba,sac->bsc", vectors, tensor)
            weights = (contract("bsc,cd->bsd", options, density) * options.conj()).sum(-1).real
            level = sample(key, Categorical(logits=jnp.log(jnp.maximum(weights, 0))), name="spins")
            return _normalised(_chosen(options, level))[0], level

        per_site = chain.tensors, chain.later_densities(), jax.random.split(key, sites)
        levels = _along_chain(choose, chain.ends(count), per_site)[1]
        values = site_values(self.spin, sites)
        # In arithmetic, which a derived log-density can follow back to the levels.
        lowest = (values[:, 0] - 2 * own_levels(self.spin, sites).argmax(axis=1)).astype(np.int32)
        return 2 * levels[np.argsort(chain.order)].T + lowest

    @nn.nowrap
    def grown_from(self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int) -> Any:
        """The variables for the same state as one with a smaller bond, or a real one."""
        if not isinstance(smaller, MatrixProduct) or smaller.bond > self.bond:
            return None
        if smaller != self.clone(bond=smaller.bond, dtype=smaller.dtype):
            return None
        more = 0, self.bond - smaller.bond
        tensors = np.pad(smaller.local_updates(variables).tensors, [(0, 0), (0, 0), more, more])
        charges = np.array(fresh["bonds"]["charges"])
        charges[:, : smaller.bond] = variables["bonds"]["charges"]
        # Entries that lead into the new states change nothing, and give the others a gradient.
        tensors = tensors.astype(self.dtype)
        tensors[..., smaller.bond :] = fresh["params"]["tensors"][..., smaller.bond :]
        return {"params": {"tensors": tensors}, "bonds": {"charges": charges}}


class Surroundings(NamedTuple):
    """For each site: its level, the vectors on either side, and their product through its matrix.

    norms: what the vector before it is divided by once it has passed the site.
    """

    levels: Int[Array, "sites batch"]
    before: Inexact[Array, "sites batch bond"]
    after: Inexact[Array, "sites batch bond"]
    overlaps: Inexact[Array, "sites batch"]
    norms: Float[Array, "sites batch"]


@dataclasses.dataclass(frozen=True, eq=False)
class Chain(Reevaluating):
    """The `LocalUpdates` of a matrix product. A ratio takes only the sites that a move spans."""

    tensors: Tensors
    order: np.ndarray

    def ends(self, count: int) -> Array:
        return jnp.zeros((count, self.tensors.shape[-1]), self.tensors.dtype).at[:, 0].set(1)

    def _levels(self, configs: Array) -> Int[Array, "sites batch"]:
        return level_index(jnp.asarray(configs, CONFIG_DTYPE), self.tensors.shape[1]).T[self.order]

    def _walk(self, tensors: Array, levels: Array, reverse: bool = False) -> Any:
        """The last vector, and for each site the vector that meets it and the norm taken out."""

        def step(vectors: Array, site: tuple[Array, Array]) -> tuple[Array, Any]:
            after, norms = _normalised(_times(vectors, *site))
            return after, (vectors, norms)

        return _along_chain(step, self.ends(levels.shape[1]), (tensors, levels), reverse=reverse)

    def log_psi(self, configs: Array) -> Array:
        last, (_, norms) = self._walk(self.tensors, self._levels(configs))
        phases = last[:, 0].astype(jnp.promote_types(last.dtype, jnp.complex64))
        return jnp.log(norms).sum(axis=0) + jnp.log(phases)

    def surroundings(self, configs: Array) -> Surroundings:
        levels = self._levels(configs)
        last, (before, norms) = self._walk(self.tensors, levels)
        _, (after, later_norms) = self._walk(self.tensors.swapaxes(2, 3), levels, reverse=True)
        # Every overlap is the one ψ, rescaled. Near a zero, a product taken at each site would
        # hold a rounding error of its own, and the terms of Hψ would no longer cancel.
        scales = jnp.concatenate([(norms / later_norms)[1:], jnp.ones_like(norms[:1])])
        overlaps = last[:, 0] * norms * jax.lax.cumprod(scales, reverse=True)
        return Surroundings(levels, before, after, overlaps, norms)

    def later_densities(self) -> Inexact[Array, "sites bond bond"]:
        """For each site, Σ R R† over all configurations of the sites after it, up to a factor."""

        def step(density: Array, tensor: Array) -> tuple[Array, Array]:
            earlier = contract("sac,cd,sbd->ab", tensor, density, tensor.conj())
            return earlier / abs(earlier).max(), density

        return _along_chain(step, jnp.diag(self.ends(1)[0]), self.tensors, reverse=True)[1]

    def evaluate(self, configs: Array) -> Evaluation:
        return Evaluation(2 * self.log_psi(configs).real)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        places = jnp.asarray(np.argsort(self.order).astype(np.int32))[moves.sites]
        shifts, count = jnp.asarray(moves.shifts), self.tensors.shape[1]

        def of_chunk(configs: Array) -> Array:
            levels, before, after, overlaps, norms = self.surroundings(configs)

            def of_move(move: tuple[Array, Array]) -> Array:
                own_places, own_shifts = move
                first = jnp.where(own_shifts != 0, own_places, len(levels)).min()
                last = jnp.where(own_shifts != 0, own_places, 0).max()

                def step(k: Array, vectors: Array) -> Array:
                    shift = jnp.where(own_places == k, own_shifts, 0).sum()
                    moved = _times(vectors, self.tensors[k], (levels[k] + shift) % count)
                    return moved / norms[k, :, None]

                def masked_step(vectors: Array, k: Array) -> tuple[Array, None]:
                    return jnp.where((first <= k) & (k <= last), step(k, vectors), vectors), None

                if hardware().is_cpu:
                    vectors = jax.lax.fori_loop(first, last + 1, step, before[first])
                else:  # All moves go along the whole chain together, in a loop of known length.
                    vectors = _along_chain(masked_step, before[first], jnp.arange(len(levels)))[0]
                return (vectors * after[last]).sum(axis=-1) * norms[last] / overlaps[last]

            return jax.lax.map(of_move, (places, shifts), batch_size=together).T

        together = None if hardware().is_cpu else len(moves)
        row_bytes = (
            4 * self.tensors[:, 0, 0].nbytes + 2 * (together or 0) * self.tensors[0, :, 0].nbytes
        )
        return map_chunks(of_chunk, configs, hardware().rows_that_fit(row_bytes, CPU_CACHE_BUDGET))


def _along_chain(step: Callable[..., Any], start: Any, sites: Any, reverse: bool = False) -> Any:
    return jax.lax.scan(step, start, sites, reverse=reverse, unroll=hardware().sites_per_turn)


def _chosen(options: Inexact[Array, "batch levels bond"], levels: Array) -> Array:
    is_chosen = levels[:, None] == jnp.arange(options.shape[1], dtype=levels.dtype)
    return jnp.where(is_chosen[..., None], options, 0).sum(axis=1)


def _times(vectors: Array, tensor: Array, levels: Array) -> Array:
    """Each vector times the matrix of its own level. One product for all beats a gather."""
    return _chosen(contract("ba,sac->bsc", vectors, tensor), levels)


def _normalised(vectors: Array) -> tuple[Array, Float[Array, " batch"]]:
    norms = abs(jax.lax.stop_gradient(vectors)).max(axis=-1)
    norms = jnp.where(norms > 0, norms, 1)
    return vectors / norms[:, None], norms
