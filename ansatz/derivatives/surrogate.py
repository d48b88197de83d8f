"""The energy's surrogate loss, from which every gradient in training comes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from ansatz.numerics.centring import centred
from samplers.programs.surrogate import score_term


def unbiased_deviations(values: Array, weights: Float[Array, " samples"], is_exact: bool) -> Array:
    """ℓ − ⟨ℓ⟩, times n/(n − 1) for n samples: independent ones then give an unbiased covariance."""
    return centred(values, weights) * (1 if is_exact else len(values) / (len(values) - 1))


def energy_losses(
    log_psi: Inexact[Array, " samples"],
    energies: Inexact[Array, " samples"],
    weights: Float[Array, " samples"],
    is_exact: bool,
    clip: float | Array = jnp.inf,
) -> Float[Array, " samples"]:
    """Re E_loc + score_term(log |ψ|², Re Δ) + 2 Im Δ · δ arg ψ, with Δ = E_loc − ⟨E_loc⟩.

    Their weighted mean is the energy, and its gradient is ∇E = 2 Re ⟨O* Δ⟩; higher derivatives are
    not the energy's. Centring stands in for the score of ψ's unknown norm.
    Deviations beyond `clip` times their mean size are shortened to that.
    """
    deviations = centred(energies, weights)
    limit = clip * (weights @ abs(deviations))
    deviations = jnp.where(abs(deviations) > limit, limit * jnp.sign(deviations), deviations)
    deviations = unbiased_deviations(deviations, weights, is_exact)
    phase = log_psi.imag - jax.lax.stop_gradient(log_psi.imag)
    modulus = score_term(2 * log_psi.real, deviations.real)
    return energies.real + modulus + 2 * deviations.imag * phase


def energy_residuals(
    energies: Inexact[Array, " samples"],
    weights: Float[Array, " samples"],
    is_exact: bool,
    clip: float | Array,
) -> Inexact[Array, " samples"]:
    """r, the slope of each sample's loss in its log ψ, so that ∇E = ⟨O† r⟩ by the chain rule.

    The slope is the same at any log ψ, so the network need not be run for it.
    """

    def total(log_psi: Array) -> Array:
        return energy_losses(log_psi, energies, weights, is_exact, clip).sum()

    return jax.grad(total)(jnp.zeros_like(energies)).conj()
