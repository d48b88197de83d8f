"""The local values vₙ(s) = (Kⁿψ)(s)/ψ(s), where K = H − centre.

With t = ⟨s|K|s′⟩ ψ(s′)/ψ(s), they obey vₙ₊₁(s) = ⟨s|K|s⟩ vₙ(s) + Σ t vₙ(s′). That sum over the
moves is either taken in full or drawn.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks
from samplers.support.hardware import hardware
from vmc.operators import blur
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.spin_estimator import ConnectedElements, SpinEstimator
from vmc.support.devices import compiled

CPU_NEIGHBOURS = 2**12
# In standard deviations.
USUAL_DEVIATION = 3
# Every move keeps this share of a chance, relative to one to a typical configuration.
EVEN_SHARE = 0.3


@compiled(static_argnums=5)
def summed_powers(
    estimator: SpinEstimator,
    psi: Wavefunction,
    configs: Array,
    uniform: Float[Array, "steps samples"],
    centre: float,
    is_sum: bool,
) -> tuple[Inexact[Array, "samples powers"], Float[Array, " samples"]]:
    """v₀ to vₚ₊₁ for p Lanczos steps, and the factor that p more blurs put on each weight.

    Kⁿψ reaches n moves beyond ψ, so the draws, which are blurred once, are again for each step.
    """
    table, steps = estimator.elements, len(uniform)
    count = len(table.moves)

    def expanded(configs: Array, power: int) -> tuple[list[Array], list[Array]]:
        """For n from 1 to `power`: vₙ, and the oversampling after n blurs."""
        if power == 1:
            energies, oversampling = estimator.with_oversampling(psi, configs)
            return [energies - centre], [oversampling]
        connected = estimator.connected(psi, configs)
        local, possible = [connected.energies - centre], connected.elements != 0
        if not count:
            return [local[0] ** (n + 1) for n in range(power)], [jnp.ones(len(configs))] * power
        oversamplings = [blur.oversampling(table, possible, connected.densities)]
        for there, oversampled in zip(*expanded(_moved(table, configs), power - 1), strict=True):
            # ψ is exactly zero where its symmetry demands it, and there so is Kⁿψ.
            terms = _finite(connected.elements * connected.ratios * there.reshape(-1, count))
            local.append((connected.diagonal - centre) * local[-1] + terms.sum(axis=1))
            densities = _finite(connected.densities * oversampled.reshape(-1, count))
            oversamplings.append(blur.oversampling(table, possible, densities, oversamplings[-1]))
        return local, oversamplings

    def of_chunk(configs: Array) -> tuple[Array, Array]:
        local, oversamplings = expanded(configs, steps + 1)
        return jnp.stack([jnp.ones_like(local[0]), *local], axis=1), oversamplings[-1]

    chunk_size = _chunk_size(estimator, count**steps)
    if is_sum:
        return map_chunks(of_chunk, configs, chunk_size)[0], jnp.ones(len(configs))
    before = estimator.with_oversampling(psi, configs)[1]
    configs = blur.blurred(table, configs, uniform[0])
    for each in uniform[1:]:
        # The oversampling counts no sample that comes by way of a zero of ψ.
        before = jnp.where(jnp.isfinite(estimator.with_oversampling(psi, configs)[1]), before, 0)
        configs = blur.blurred(table, configs, each)
    local, after = map_chunks(of_chunk, configs, chunk_size)
    return local, before / after


@compiled
def drawn_to_second_power(
    estimator: SpinEstimator,
    psi: Wavefunction,
    configs: Array,
    uniform: Float[Array, "samples drawn"],
    centre: float,
    spread: float,
) -> Float[Array, "samples 3 3"]:
    """Re vᵢ* vⱼ up to v₂, from a few moves."""
    table = jax.tree.map(jnp.asarray, estimator.elements)

    def of_chunk(chunk: tuple[Array, Array]) -> Array:
        configs, uniform = chunk
        connected = estimator.connected(psi, configs)
        moves, terms = _drawn_moves(connected, blur.chances(table), uniform)
        once = connected.energies - centre
        there = estimator(psi, _moved(table, configs, moves)).reshape(moves.shape) - centre
        return _products([once], _applied(connected, centre, terms, once, there, spread))

    return map_chunks(of_chunk, (configs, uniform), _chunk_size(estimator, uniform.shape[1]))


@compiled
def drawn_to_third_power(
    estimator: SpinEstimator,
    psi: Wavefunction,
    configs: Array,
    uniform: Float[Array, "samples 1+drawn"],
    centre: float,
    spread: float,
    slope: float,
) -> tuple[Float[Array, "samples 4 4"], Float[Array, " samples"]]:
    """Re vᵢ* vⱼ up to v₃ after a blur of samples that follow `importance`, and their oversampling.

    Drawn moves would bury the part of v₂ that a second step acts on, u = v₂ − slope · v₁. So v₂ is
    summed in full, at the sample and after each drawn move, and only Ku is drawn.
    """
    table = jax.tree.map(jnp.asarray, estimator.elements)

    def expanded(configs: Array) -> tuple[ConnectedElements, Array, Array, Array]:
        """With v₁, v₂, and v₁ after each move."""
        connected = estimator.connected(psi, configs)
        there = estimator(psi, _moved(table, configs)).reshape(len(configs), -1) - centre
        once, terms = connected.energies - centre, connected.elements * connected.ratios
        twice = (connected.diagonal - centre) * once + _finite(terms * there).sum(axis=1)
        return connected, once, twice, there

    def of_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        configs, uniform = chunk
        configs = blur.blurred(table, configs, uniform[:, 0])
        connected, once, twice, there = expanded(configs)
        densities = _finite(connected.densities * importance(there, spread))
        possible = connected.elements != 0
        oversampling = blur.oversampling(table, possible, densities, importance(once, spread))

        # Moves lean towards where Kψ is large, but K²ψ may be large where it is not.
        chances = blur.chances(table) * jnp.sqrt(densities / oversampling[:, None] + EVEN_SHARE)
        moves, terms = _drawn_moves(connected, chances, uniform[:, 1:])
        _, once_there, twice_there, _ = expanded(_moved(table, configs, moves))
        rest, rest_there = twice - slope * once, twice_there - slope * once_there
        applied = _applied(
            connected, centre, terms, rest, rest_there.reshape(moves.shape), spread * slope
        )
        return _products([once, twice], applied + slope * twice[:, None]), oversampling

    neighbours = uniform.shape[1] * len(table.moves)
    return map_chunks(of_chunk, (configs, uniform), _chunk_size(estimator, neighbours))


def importance(once: Any, spread: float) -> Any:
    """A sample's chance of being picked, over its weight. Those with a large Kψ carry the most."""
    return abs(once) ** 2 + spread**2 / 2


def _moved(table: MatrixElements, configs: Array, moves: Array | None = None) -> Array:
    """Each configuration after each of its moves, or of all moves, in one flat batch."""
    if moves is None:
        moves = jnp.tile(jnp.arange(len(table.moves)), (len(configs), 1))
    starts = jnp.repeat(configs, moves.shape[1], axis=0)
    return table.moves.change(starts, moves.ravel()).apply(starts)


def _drawn_moves(
    connected: ConnectedElements, chances: Array, uniform: Float[Array, "samples drawn"]
) -> tuple[Array, Array]:
    """Moves that H can make, and the t of each over its probability."""
    chances = (connected.elements != 0) * chances
    ends = jnp.cumsum(chances, axis=1)
    moves = (ends[:, None] > (uniform * ends[:, -1:])[..., None]).argmax(axis=-1)
    scaled = connected.elements * connected.ratios / chances * ends[:, -1:]
    return moves, jnp.take_along_axis(scaled, moves, axis=1)


def _applied(
    connected: ConnectedElements,
    centre: float,
    terms: Inexact[Array, "samples drawn"],
    here: Inexact[Array, " samples"],
    there: Inexact[Array, "samples drawn"],
    spread: float,
) -> Inexact[Array, "samples drawn"]:
    """From each drawn move, an estimate of (K fψ)/ψ, given f before and after it.

    The sum Σ t f′ is c Σ t + Σ t (f′ − c), of which only the second part is drawn. One move changes
    f little, so c is f, cut off near a zero of ψ.
    """
    cut = _finite(here / jnp.hypot(1, abs(here) / (USUAL_DEVIATION * spread)))
    total = (connected.elements * connected.ratios).sum(axis=1)
    known = (connected.diagonal - centre) * here + cut * total
    return known[:, None] + _finite(terms * (there - cut[:, None]))


def _products(known: list[Array], drawn: Inexact[Array, "samples drawn"]) -> Array:
    """Re vᵢ* vⱼ, with the noise of the drawn moves taken out of the last, so none has a bias."""
    local = jnp.stack([jnp.ones_like(known[0]), *known, drawn.mean(axis=1)], axis=1)
    products = (local.conj()[:, :, None] * local[:, None]).real
    return products.at[:, -1, -1].add(-drawn.var(axis=1, ddof=1) / drawn.shape[1])


def _chunk_size(estimator: SpinEstimator, neighbours: int) -> int:
    """How many samples to take at once, if each needs the local energies of this many more."""
    most = CPU_NEIGHBOURS if hardware().is_cpu else estimator.chunk_size
    return max(most // max(neighbours, 1), 1)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
