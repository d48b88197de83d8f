"""The local energy of real coordinates, and checks that ψ is smooth enough for it."""

import math

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Inexact

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.tracing import with_private_constants
from samplers.support.pytree import pytree
from vmc.operators.protocol import LocalEstimator


def slopes_and_laplacian(psi: Wavefunction, configs: Array) -> tuple[Array, Array]:
    """∇ log ψ and ∇² log ψ of one chunk, a coordinate at a time."""

    def along(direction: Array) -> tuple[Array, Array]:
        tangent = jnp.broadcast_to(direction, configs.shape)

        def slope(x: Array) -> Array:
            return jax.jvp(lambda x: psi.network(psi.params, x), (x,), (tangent,))[1]

        return jax.jvp(slope, (configs,), (tangent,))

    first, second = jax.lax.map(along, jnp.eye(configs.shape[1], dtype=configs.dtype))
    return first.T, second.sum(axis=0)


@pytree
class LaplacianEstimator(LocalEstimator):
    """E_loc = −(∇² log ψ + (∇ log ψ)²) / 2m + V."""

    potential: Partial
    mass: float
    period: float | None

    def __call__(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> Inexact[Array, " samples"]:
        def of_chunk(chunk: Array) -> Array:
            slopes, laplacian = slopes_and_laplacian(psi, chunk)
            potential = with_private_constants(jax.vmap(self.potential), chunk)
            return potential - (laplacian + (slopes**2).sum(axis=-1)) / (2 * self.mass)

        return map_chunks(of_chunk, configs, psi.chunk_size)

    @jax.jit
    def kinetic_and_roughness(
        self, psi: Wavefunction, configs: Array
    ) -> tuple[Float[Array, " samples"], Float[Array, "samples checks"]]:
        """|∇ log ψ|²/2m, and ∇·(|ψ|² f) / |ψ|² for a few fields f.

        The mean of the second is zero unless |ψ|² f has a jump. With f = ∇ log |ψ| it is 2m times
        the gap between the two kinetic estimators, the Laplacian and the first, and sees a kink.
        With f = x, or waves on a circle, it sees an edge.
        """

        def of_chunk(x: Array) -> tuple[Array, Array]:
            slopes, laplacian = slopes_and_laplacian(psi, x)
            kinetic = (abs(slopes) ** 2).sum(axis=-1) / (2 * self.mass)
            slopes, laplacian = slopes.real, laplacian.real
            if self.period is None:
                edges = [1 + 2 * slopes * x]
            else:
                k = 2 * math.pi / self.period
                cos, sin = jnp.cos(k * x), jnp.sin(k * x)
                edges = [k * cos + 2 * slopes * sin, 2 * slopes * cos - k * sin]
            kink = laplacian + 2 * (slopes**2).sum(axis=-1)
            return kinetic, jnp.stack([kink, *(edge.sum(axis=-1) for edge in edges)], axis=-1)

        return map_chunks(of_chunk, configs, psi.chunk_size)
