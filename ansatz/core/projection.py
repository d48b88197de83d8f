"""A sum over the images of a configuration under symmetries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from ansatz.core.particle_signs import ParticleImages
from ansatz.numerics.sums import log_sum_and_shares

# From configurations to log f at each of their images, with axes (batch, images).
OfAllImages = Callable[[Array], Array]


class Projection:
    """ψ(s) = Σ_g c_g exp(i φ·s_g / 2) f(s_g), with the images s_g = `signs[g]` · s[`sites[g]`].

    For `particles`, each term has their factor too.

    Equal projections hash alike, so they share compiled programs.
    """

    def __init__(
        self,
        sites: Int[np.ndarray, "images sites"],
        signs: Int[np.ndarray, " images"],
        coefficients: Inexact[np.ndarray, " images"],
        angles: tuple[float, ...] | None,
        particles: ParticleImages | None = None,
    ) -> None:
        self.sites, self.signs = sites.astype(np.int32), signs.astype(np.int32)
        self.coefficients, self.angles = coefficients.astype(complex), angles
        self.is_positive = angles is None and bool(abs(np.angle(coefficients)).max() < 1e-12)
        self.is_real = angles is None and bool(abs(self.coefficients.imag).max() < 1e-12)
        self.particles = particles
        if particles:
            self.is_positive = False
            self.is_real = angles is None and particles.keeps_real(self.sites, self.coefficients)
        arrays = self.sites, self.signs, coefficients
        self._identity = (*(array.tobytes() for array in arrays), angles, particles)

    def __len__(self) -> int:
        return len(self.sites)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Projection) and other._identity == self._identity

    def log_coefficients(self, real_dtype: Any) -> Inexact[np.ndarray, " images"]:
        logs = np.log(self.coefficients)
        if self.is_positive:
            return logs.real.astype(real_dtype)
        return logs.astype(np.promote_types(real_dtype, np.complex64))

    def from_image(self, image: Int[Array, " batch"], configs: Array) -> Array:
        """The configurations whose images of these numbers are `configs`."""
        sources = jnp.asarray(np.argsort(self.sites, axis=1).astype(np.int32))[image]
        signs = jnp.asarray(self.signs, configs.dtype)[image, None]
        return signs * jnp.take_along_axis(configs, sources, axis=1)

    def log_terms(
        self, log_f: Callable[[Array], Array], configs: Array, of_all: OfAllImages | None = None
    ) -> Array:
        """The logarithm of each term, with axes (batch, images). of_all: a shortcut for log_f."""
        images = jnp.asarray(configs)[:, self.sites] * self.signs[:, None].astype(configs.dtype)
        if of_all:
            terms = of_all(configs)
        else:
            terms = log_f(images.reshape(-1, images.shape[-1])).reshape(images.shape[:-1])
        real_dtype = terms.real.dtype
        if self.angles is not None:
            angles = jnp.asarray(self.angles, real_dtype)
            terms += 0.5j * jnp.matmul(images.astype(real_dtype), angles, precision="highest")
        if self.particles:
            each = jax.vmap(self.particles.angle, (0, 1), 1)(jnp.asarray(self.sites), images)
            terms += 1j * each.astype(real_dtype)
        return terms + self.log_coefficients(real_dtype)

    def __call__(
        self, log_f: Callable[[Array], Array], configs: Array, of_all: OfAllImages | None = None
    ) -> Inexact[Array, " batch"]:
        return log_sum_and_shares(self.log_terms(log_f, configs, of_all))[0]
