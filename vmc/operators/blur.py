"""Blurred samples, which reach the configurations where ψ is near zero and Hψ is not.

Such configurations can carry all of the variance of H, and |ψ|² almost never draws them. So each
sample makes one of H's own moves, with probability b, and is reweighted (Wan, Wiersema and Zhang).
The samples then follow q, with

    q(s) / |ψ(s)|² = 1 + b Σₘ cₘ (|ψ(sₘ)/ψ(s)|² − 1),

over the moves m that H can make from s. Their chances cₘ follow their strengths, which are the same
both ways. Since q is large wherever Hψ is, |Hψ|²/q is bounded.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from vmc.operators.matrix_elements import MatrixElements

BLUR = 0.3


def chances(table: MatrixElements) -> Float[Array, " moves"]:
    strengths = table.move_terms.strengths
    return strengths / jnp.where(strengths.any(), strengths.sum(), 1)  # A ramp may start from zero.


def blurred(
    table: MatrixElements,
    configs: Int[Array, "samples sites"],
    uniform: Float[Array, " samples"],
    probability: float | Array = BLUR,
) -> Int[Array, "samples sites"]:
    """Each configuration after its move, if `uniform` is below `probability` and H can make it."""
    if not len(table.moves):
        return configs
    table = jax.tree.map(jnp.asarray, table)
    thresholds = probability * jnp.cumsum(chances(table))[:-1]
    moves = jnp.searchsorted(thresholds, uniform, method="compare_all")
    elements = jax.vmap(table.off_diagonal)(configs[:, None], moves[:, None])[:, 0, 0]
    hops = (uniform < probability) & (elements != 0)
    return jnp.where(hops[:, None], table.moves.change(configs, moves).apply(configs), configs)


def oversampling(
    table: MatrixElements,
    possible: Bool[Array, "samples moves"],
    densities: Inexact[Array, "samples moves"],
    own: Float[Array, " samples"] | float = 1.0,
) -> Float[Array, " samples"]:
    """q(s) / |ψ(s)|², from the density before the blur at s and at each sₘ, both over |ψ(s)|²."""
    inflow = jnp.where(possible, densities - jnp.reshape(own, (-1, 1)), 0)
    return own + BLUR * (inflow * chances(table)).sum(axis=-1)
