"""One pure step of a projection: every walker hops a fixed number of times, and all are resampled.

Write H = V − K, where K holds the elements that the guide's signs make negative. Any others go to
the diagonal V, which is the fixed-node approximation. For any d(s) ≥ V(s) − E, the ground state is
the leading eigenvector of the positive matrix (K + d − V + E)/d, with eigenvalue 1 at E = E₀.

So a walker at s moves to s′ at the rate K ψ(s′)/ψ(s), or stays at the rate d − V + E. Its weight is
multiplied by 1 − (E_loc − E)/d, and the hop stands for an imaginary time 1/d. With d close to
V − E nearly every turn moves it. There is no time step, and so no error from one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ansatz.core.walks import Walk, walk
from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.sharding import Shards
from samplers.support.hardware import hardware
from samplers.support.pytree import pytree, static
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.spin_estimator import SpinEstimator
from vmc.projection.by_kernel import KernelGuide
from vmc.projection.jastrow import JastrowGuide, JastrowWalk
from vmc.support.devices import on_mesh

# d over V − E. If every turn moved a walker, its configuration would keep the parity of the time.
SLOWING = 1.06
# Their caches then stay in a CPU's own.
CPU_WALKERS = 64


@pytree
class WalkPlan:
    """All that stays fixed while the walkers hop.

    elements: of H less its constant. least_rate: d is at least this, whatever E is.
    is_exact: whether H has no sign problem. The guide's modulus is then all that counts.
    """

    elements: MatrixElements
    guide: Wavefunction | JastrowGuide | KernelGuide
    least_rate: float
    is_exact: bool = static()
    hops: int = static()
    mesh: Mesh = static()


class Block(NamedTuple):
    """What the hops between two resamplings did, in means over the walkers.

    growth: of the weight. time: Σ weight/d over the hops.
    lost: the number of walkers whose weight was not finite.
    parents: of the new walkers. stays: 1/d of the old ones, before their first hop.
    """

    growth: Any
    time: Any
    lost: Any
    parents: Int[Any, " walkers"]
    stays: Float[Any, " walkers"]


def walk_of(guide: Wavefunction | JastrowGuide, elements: MatrixElements) -> Walk:
    if isinstance(guide, JastrowGuide):
        return JastrowWalk(guide, elements.moves)
    return walk(guide, elements.moves)


def rates_and_potential(
    diagonal: Any, elements: Any, ratios: Any, is_exact: bool
) -> tuple[Any, Any]:
    """K ψ(s′)/ψ(s) of each move, and V. The real part alone makes it the fixed-phase method."""
    terms = elements * ratios
    terms = (-abs(terms) if is_exact else terms.real).astype(float)
    return (-terms).clip(0), diagonal + terms.clip(0).sum(axis=-1)


def _hops(plan: WalkPlan, configs: Array, uniform: Array, reference: Array) -> tuple[Array, Array]:
    """The new configurations, and for each walker its weight, time and first 1/d."""
    table = jax.tree.map(jnp.asarray, plan.elements)
    if isinstance(plan.guide, KernelGuide):
        clock = jnp.array([reference, plan.least_rate, SLOWING], float)
        return plan.guide.hops(table, configs, uniform, clock)
    path = walk_of(jax.tree.map(jnp.asarray, plan.guide), table)

    def hop(carry: Any, uniform: Array) -> tuple[Any, Array]:
        configs, cache, (weight, time) = carry
        diagonal, elements = table.diagonal(configs).real, table.off_diagonal(configs).T
        ratios = path.ratios(cache, configs, elements != 0)
        rates, potential = rates_and_potential(diagonal, elements, ratios, plan.is_exact)
        ends = jnp.cumsum(rates, axis=1)
        excess = potential - ends[:, -1] - reference
        pace = SLOWING * jnp.maximum(potential - reference, plan.least_rate)

        is_passed = (ends > (uniform * (pace - excess))[:, None]) & (rates > 0)
        change = table.moves.change(configs, is_passed.argmax(axis=1))
        moves = is_passed.any(axis=1, keepdims=True)
        change = change._replace(new=jnp.where(moves, change.new, change.old))
        sums = weight * (1 - excess / pace), time + weight / pace
        return (change.apply(configs), path.moved(cache, configs, change), sums), 1 / pace

    def of_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        configs, uniform = chunk
        zeros = jnp.zeros(len(configs), float)
        start = configs, path.start(configs), (zeros + 1, zeros)
        (configs, _, sums), stays = jax.lax.scan(hop, start, uniform.T)
        return configs, jnp.stack([*sums, stays[0]], axis=1)

    most = SpinEstimator(plan.elements).chunk_size
    most = min(most, CPU_WALKERS) if hardware().is_cpu else most
    return map_chunks(of_chunk, (configs, uniform), most)


def take_block(
    plan: WalkPlan, configs: Int[Array, "walkers sites"], key: Array, number: int, reference: Array
) -> tuple[Array, Block]:
    """The walkers after one block. reference: E, less H's constant.

    The random numbers depend on the block's number alone, and not on the devices.
    """
    hop_key, comb_key = jax.random.split(jax.random.fold_in(key, number))
    uniform = jax.random.uniform(hop_key, (len(configs), plan.hops), float)
    shards = Shards(plan.mesh.size)
    configs, sums = shards.map(
        lambda own: _hops(plan, own[0], own[1], reference), (configs, uniform)
    )
    is_sound = jnp.isfinite(sums).all(axis=1)
    weights, times, stays = jnp.where(is_sound[:, None], sums, 0).T

    # A comb gives each walker its expected number of copies, to within one.
    teeth = (jnp.arange(len(configs)) + jax.random.uniform(comb_key, (), float)) * weights.mean()
    parents = jnp.searchsorted(jnp.cumsum(weights)[:-1], teeth, "right", method="scan_unrolled")
    block = Block(weights.mean(), times.mean(), (~is_sound).sum(), parents, stays)
    return configs[parents], block


block_of_hops = on_mesh(take_block)
