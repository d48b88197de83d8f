"""The energy's gradient, as weights on the derivatives of log ψ."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact


def energy_residuals(
    energies: Inexact[Array, " samples"],
    weights: Float[Array, " samples"],
    is_exact: bool,
    clip: float | Array,
) -> Inexact[Array, " samples"]:
    """r = 2 (E_loc − ⟨E_loc⟩), so that ∇E = ⟨O† r⟩, or its real part for real parameters.

    For n samples r is scaled by n/(n − 1), which makes it unbiased when they are independent.
    Deviations beyond `clip` times their mean size are shortened to that.
    """
    deviations = energies - weights @ energies
    limit = clip * (weights @ abs(deviations))
    deviations = jnp.where(abs(deviations) > limit, limit * jnp.sign(deviations), deviations)
    count = len(energies)
    return 2 * (deviations - weights @ deviations) * (1 if is_exact else count / (count - 1))
