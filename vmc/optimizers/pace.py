"""The rate and the shift of a natural gradient, adapted from what its steps measure.

The rate η. A step −η δ that changes the state by an excitation of energy ω lowers the slope of the
energy along δ by 2ηω |Oδ|². Once noise and descent balance, the slope that fresh samples find after
the step is −ηω |Oδ|². Steps are unstable past ηω = 1, so η is held at a share of that. This needs
no estimate of the scale of H, and leaves out any stiff terms that the model never excites.

The shift. It is the multiplier that bounds a step's length among the parameters, within which
log ψ is nearly linear in them. So it rises while steps are long, and falls while they are short.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
from jaxtyping import Array, Float

Adapted = Literal["learning_rate", "diag_shift"]

# The ηω that is aimed at.
OVERSHOOT = 0.3
# The length that is aimed at, as a share of the longest at which the rate may still rise.
WANTED_SHARE, LONGEST_STEP = 0.6, 0.3
# Momentum μ repeats a step's noise, so that it counts √((1 + μ)/(1 − μ)) times. This bounds that.
LONGEST_STRIDE = 0.75
# For each step, in the logarithm: the response to a mismatch, and the largest rise and fall.
RESPONSE, RISE, FALL = 0.3, 0.15, 0.3
SHIFT_RESPONSE = 0.1
# Of the named values.
RATES, SHIFTS = (0.03, 30.0), (0.1, 300.0)


def longest_step(limit: float, momentum: float) -> Array:
    stride = LONGEST_STRIDE * jnp.sqrt((1 - momentum) / (1 + momentum))
    return jnp.minimum(jnp.minimum(limit, LONGEST_STEP), stride)


class Hindsight(NamedTuple):
    """The last direction δ, on samples that were drawn after the step along it.

    size: |Oδ|, by which it changes the state. slope: of the energy along it, over size².
    """

    size: Float[Array, ""]
    slope: Float[Array, ""]

    @classmethod
    def of(cls, changes: Array, residuals: Array, weights: Array, further: Any = 0) -> "Hindsight":
        """changes: (O − ⟨O⟩)·δ for each sample. further: any slope beside that of the residuals."""
        square = weights @ abs(changes) ** 2
        return cls(
            jnp.sqrt(square), (weights @ (changes.conj() * residuals).real + further) / square
        )


class Pace(NamedTuple):
    """Factors on the rate and on the shift that a stage names."""

    rate: Float[Array, ""]
    shift: Float[Array, ""]

    @classmethod
    def at_first(cls) -> "Pace":
        return cls(jnp.ones((), float), jnp.ones((), float))

    def limited_to(self, adapts: Sequence[Adapted]) -> "Pace":
        """With a factor of 1 on whatever does not adapt."""
        pairs = zip(get_args(Adapted), self, strict=True)
        return Pace(*(x if key in adapts else jnp.ones_like(x) for key, x in pairs))

    def after(self, slope: Array, length: Array, longest: Array, share: Array) -> "Pace":
        """For the next step.

        length: of this step at the full rate, among the parameters or the states, whichever is
            the longer. longest: from `longest_step`.
        share: of the full rate, that the schedule leaves. The pace settles as that falls.
        """
        rise = jnp.where(length < longest, RISE, 0)
        faster = jnp.clip(RESPONSE * (slope + OVERSHOOT * share), -FALL, rise)
        excess = jnp.log(length / (WANTED_SHARE * longest))
        stiffer = SHIFT_RESPONSE * jnp.clip(excess, -1, 1)
        return Pace(
            jnp.clip(self.rate * jnp.exp(share * jnp.nan_to_num(faster)), *RATES),
            jnp.clip(self.shift * jnp.exp(share * jnp.nan_to_num(stiffer)), *SHIFTS),
        )
