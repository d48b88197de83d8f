"""Hamiltonians of real coordinates, their space, and their local energy."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Inexact

from ansatz.chunking import map_chunks
from ansatz.derivatives import log_amplitudes
from ansatz.model import Model
from ansatz.wavefunction import Wavefunction
from samplers.programs import with_private_constants
from samplers.pytree import pytree
from vmc.checks import Count, Positive, checked
from vmc.errors import InputError
from vmc.lattices import Lattice, check_site_count

Potential = Annotated[Callable[[Any], Any], "a function from one configuration to its energy"]


@dataclasses.dataclass(frozen=True)
class Continuum:
    """A real coordinate on each site: on the line, or on a circle of this `period`."""

    n_sites: int
    period: float | None

    config_dtype: ClassVar[Any] = float
    total_sz: ClassVar[None] = None
    dimension: ClassVar[float] = math.inf
    dimension_text: ClassVar[str] = "infinitely many"

    def __str__(self) -> str:
        domain = "the line" if self.period is None else f"a circle of length {self.period:g}"
        return f"{self.n_sites} coordinates on {domain}"

    def random_configs(self, key: Array, count: int) -> Float[Array, "count sites"]:
        width = self.period or 2.0
        return jax.random.uniform(key, (count, self.n_sites), float, -width / 2, width / 2)

    def check_model(self, model: Model, drawing: bool = False) -> None:
        """Refuse a built-in model of spins, or a flow of another domain."""
        if model.capability("check_configs"):
            raise InputError(
                f"{type(model.source).__name__} is a model of spins, and the Hamiltonian has "
                f"{self}. Use a flow, or a model of your own."
            )
        built_in = type(model.source).__module__.startswith("ansatz.")
        if built_in and (period := getattr(model.source, "period", None)) != self.period:
            raise InputError(
                f"{type(model.source).__name__} has period = {period} and the Hamiltonian has "
                f"period = {self.period}. Use a flow of the same domain."
            )

    def check_periodic(self, psi: Wavefunction, configs: Array) -> None:
        """A jump at the seam has a kinetic energy that no sample would see."""
        if self.period is None:
            return
        turned = configs[0] + self.period * jnp.eye(self.n_sites + 1, self.n_sites)
        log_psi = log_amplitudes(psi, turned)
        if not jnp.allclose(jnp.exp(log_psi - log_psi[-1]), 1, atol=1e-3):
            raise InputError(
                f"The model changes when a coordinate moves by its period, {self.period:g}. "
                "Let it see the coordinates through sines and cosines of 2πx / period."
            )

    def check(self, configs: Array) -> None:
        if configs.shape[-1] != self.n_sites:
            raise InputError(
                f"configs has shape {configs.shape}, expected (..., {self.n_sites}) for {self}."
            )


class ContinuousHamiltonian:
    """H = −Σᵢ ∂ᵢ² / 2m + V(x), with ħ = 1.

    potential: V of one configuration, of shape (sites,), written in `jax.numpy`.
    lattice: a `Lattice` or a number of coordinates.
    period: of each coordinate, if they are angles or lie on a ring.
    energy_scale: about the energy of one site's first excitation. It sets the default rate.
    """

    # What a built-in model knows beyond its potential: the closed form of the ground-state energy,
    # and for particles on a ring the power with which ψ vanishes where two meet.
    exact_energy: float | None = None
    contact_exponent: float | None = None

    @checked
    def __init__(
        self,
        potential: Potential,
        lattice: Lattice | Count,
        mass: Positive = 1.0,
        period: Positive | None = None,
        energy_scale: Positive = 1.0,
    ) -> None:
        self.n_sites = lattice.n_sites if isinstance(lattice, Lattice) else lattice
        check_site_count("The number of coordinates", self.n_sites, self.n_sites)
        self.potential = potential if isinstance(potential, Partial) else Partial(potential)
        self.mass, self.energy_scale = mass, energy_scale
        self.space = Continuum(self.n_sites, period)
        expected = f"one real number for a configuration of shape ({self.n_sites},)"
        try:
            value = jax.eval_shape(
                lambda x: with_private_constants(potential, x),
                jax.ShapeDtypeStruct((self.n_sites,), jnp.float32),
            )
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"The potential must use jax.numpy to give {expected}, but failed: {error}"
            ) from error
        if getattr(value, "shape", None) != () or jnp.iscomplexobj(value):
            raise InputError(f"The potential returned {value}, expected {expected}. Sum its terms.")

    def __repr__(self) -> str:
        return f"ContinuousHamiltonian({self.space})"


def slopes_and_laplacian(psi: Wavefunction, configs: Array) -> tuple[Array, Array, Array]:
    """Σᵢ (∂ᵢ log ψ)², Σᵢ |∂ᵢ log ψ|² and ∇² log ψ of one chunk, a coordinate at a time."""

    def along(direction: Array) -> tuple[Array, Array, Array]:
        tangent = jnp.broadcast_to(direction, configs.shape)

        def slope(x: Array) -> Array:
            return jax.jvp(lambda x: psi.network(psi.params, x), (x,), (tangent,))[1]

        first, second = jax.jvp(slope, (configs,), (tangent,))
        return first**2, abs(first) ** 2, second

    terms = jax.lax.map(along, jnp.eye(configs.shape[1], dtype=configs.dtype))
    return jax.tree.map(lambda term: term.sum(axis=0), terms)


@pytree
class LaplacianEstimator:
    """E_loc = −(∇² log ψ + (∇ log ψ)²) / 2m + V."""

    potential: Partial
    mass: float

    def __call__(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> Inexact[Array, " samples"]:
        def of_chunk(chunk: Array) -> Array:
            squares, _, laplacian = slopes_and_laplacian(psi, chunk)
            potential = with_private_constants(jax.vmap(self.potential), chunk)
            return potential - (laplacian + squares) / (2 * self.mass)

        return map_chunks(of_chunk, configs, psi.chunk_size)

    @jax.jit
    def kinetic_mismatch(self, psi: Wavefunction, configs: Array) -> Float[Array, " samples"]:
        """The kinetic part of E_loc less |∇ log ψ|²/2m, whose mean is zero for any smooth ψ.

        The second form must not be trained on: its covariance with O is not its gradient.
        """

        def of_chunk(chunk: Array) -> Array:
            squares, moduli, laplacian = slopes_and_laplacian(psi, chunk)
            return -((laplacian + squares).real + moduli) / (2 * self.mass)

        return map_chunks(of_chunk, configs, psi.chunk_size)
