"""Hamiltonians of real coordinates."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from ansatz.numerics.tracing import fingerprint, with_private_constants
from samplers.mcmc.diffusion import Diffusion
from vmc.lattices.lattice import Lattice, check_site_count
from vmc.operators.laplacian import LaplacianEstimator
from vmc.operators.protocol import AnyHamiltonian, MarkovChain, MoveChoice, too_many_terms
from vmc.spaces.continuum import Continuum
from vmc.support.checks import Count, Positive, checked
from vmc.support.errors import InputError

Potential = Annotated[Callable[[Any], Any], "a function from one configuration to its energy"]

PROPOSALS_PER_SWEEP = 10


class ContinuousHamiltonian(AnyHamiltonian):
    """Real coordinates in a potential of your own: H = −Σᵢ ∂ᵢ² / 2m + V(x), with ħ = 1.

    potential: V of one configuration, which has the shape (sites,). Write it in `jax.numpy`.
    lattice: a lattice, or a number of coordinates.
    mass: of each coordinate.
    period: of each coordinate, if they are angles or lie on a ring.
    energy_scale: about the energy of one site's first excitation. It sets the default learning
        rate.
    """

    # What a built-in model knows beyond its potential: the closed form of the ground-state energy,
    # and for particles on a ring the power with which ψ vanishes where two meet.
    exact_energy: float | None = None
    contact_exponent: float | None = None
    energy_scale: float = 1.0
    space: Continuum

    @checked
    def __init__(
        self,
        potential: Potential,
        lattice: Lattice | Count,
        mass: Positive = 1.0,
        period: Positive | None = None,
        energy_scale: Positive = 1.0,
    ) -> None:
        sites = lattice.n_sites if isinstance(lattice, Lattice) else lattice
        check_site_count("The number of coordinates", sites, sites)
        # A new function each time, or a compiled step would keep the values that an old one read.
        built_in = isinstance(potential, Partial)
        self.potential: Any = potential if built_in else Partial(lambda x: potential(x))
        self.mass, self.energy_scale = mass, energy_scale
        self.given_potential = potential
        self.lattice = lattice if isinstance(lattice, Lattice) else None
        self.space = Continuum(sites, period)
        expected = f"one real number for a configuration of shape ({self.n_sites},)"
        config = jax.ShapeDtypeStruct((self.n_sites,), jnp.float32)
        try:
            value = jax.eval_shape(lambda x: with_private_constants(potential, x), config)
            self.fingerprint = "" if built_in else fingerprint(potential, config)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"The potential must use jax.numpy to give {expected}, but failed: {error}"
            ) from error
        if getattr(value, "shape", None) != () or jnp.iscomplexobj(value):
            raise InputError(f"The potential returned {value}, expected {expected}. Sum its terms.")

    def __repr__(self) -> str:
        return f"ContinuousHamiltonian({self.space})"

    def scale_of(self, energy_less_constant: float) -> float:
        """About the zero-point energy. A measurement has the kinetic energy, and uses that."""
        return self.n_sites * self.energy_scale / 2

    def estimator(self, terms: int | None = None) -> LaplacianEstimator:
        if terms:
            raise too_many_terms(terms, 0)
        return LaplacianEstimator(self.potential, self.mass, self.space.period)

    def markov_chain(
        self, moves: MoveChoice, sweep_size: int | None, step_size: float | None
    ) -> MarkovChain:
        if moves not in ("auto", "gaussian", "langevin"):
            raise InputError(f"moves = {moves!r} is for spins. Use 'langevin' or 'gaussian'.")
        is_langevin = moves != "gaussian"
        sweep_size = sweep_size or PROPOSALS_PER_SWEEP
        if step_size is None:
            # The best step shrinks with the dimension, and far more slowly if it follows the slope.
            width = (self.mass * self.energy_scale) ** -0.5
            step_size = width / self.n_sites ** (1 / 6 if is_langevin else 1 / 2)
        kernel = Diffusion(step_size, self.space.period, is_langevin, sweep_size)
        return MarkovChain(kernel, sweep_size, step_size, can_temper=False)

    def check_wavefunction(self, psi: Wavefunction, config: Array, is_drawn: bool) -> None:
        """Refuse a jump at the seam of a circle, whose kinetic energy no sample would see."""
        if (period := self.space.period) is None:
            return
        turned = config + period * jnp.eye(self.n_sites + 1, self.n_sites)
        potentials = with_private_constants(jax.vmap(self.potential), turned)
        values = {"potential": 1 + (potentials - potentials[-1]) / self.energy_scale}
        if not is_drawn:  # A flow that is drawn from need be defined over one period only.
            log_psi = log_amplitudes(psi, turned)
            values["model"] = jnp.exp(log_psi - log_psi[-1])
        for name, value in values.items():
            if not jnp.allclose(value, value[-1], rtol=1e-3, atol=1e-6):
                raise InputError(
                    f"The {name} changes when a coordinate moves by its period, {period:g}. "
                    "Let it see the coordinates through sines and cosines of 2πx / period."
                )
