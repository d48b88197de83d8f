"""Oscillators, rotors, and particles on a ring, with ħ = 1."""

import math
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array
from pydantic import Field

from vmc.lattices.lattice import Lattice
from vmc.models.named import named_model
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.support.checks import NUMBER, AtLeastZero, Positive, Real
from vmc.support.errors import InputError

AtLeastOne = Annotated[
    float, Field(ge=1, allow_inf_nan=False), NUMBER, "a finite number of at least 1"
]


def _bonds(lattice: Lattice) -> np.ndarray:
    is_alone = lattice.n_sites == 1 and lattice.double_bonds is not True
    return np.zeros((0, 2), np.int32) if is_alone else lattice.bonds().astype(np.int32)


def _oscillator_potential(bonds: Array, omega: float, k: float, g: float, x: Array) -> Array:
    stretches = x[bonds[:, 0]] - x[bonds[:, 1]]
    return (omega**2 / 2 * x**2 + g * x**4).sum() + k / 2 * (stretches**2).sum()


@named_model
def oscillators(
    lattice: Lattice, *, omega: AtLeastZero = 1.0, k: AtLeastZero = 1.0, g: AtLeastZero = 0.0
) -> ContinuousHamiltonian:
    """Σ (pᵢ²/2 + ω² xᵢ²/2 + g xᵢ⁴) + (k/2) Σ (xᵢ − xⱼ)² over bonds."""
    if not (omega or g):
        raise InputError("omega = 0 with g = 0 confines nothing. Make one of them positive.")
    bonds = _bonds(lattice)
    stiffness = omega**2 * np.eye(lattice.n_sites)
    # A spring to a site's own image never stretches.
    for i, j in bonds[bonds[:, 0] != bonds[:, 1]]:
        stiffness[[i, j, i, j], [i, j, j, i]] += [k, k, -k, -k]
    scale = math.sqrt(2 * stiffness.diagonal().max() - omega**2 + (6 * g) ** (2 / 3))
    potential = Partial(_oscillator_potential, bonds, omega, k, g)
    hamiltonian = ContinuousHamiltonian(potential, lattice, energy_scale=scale)
    if not g:
        hamiltonian.exact_energy = float(np.sqrt(np.linalg.eigvalsh(stiffness)).sum() / 2)
    return hamiltonian


def _rotor_potential(bonds: Array, coupling: float, angles: Array) -> Array:
    return -coupling * jnp.cos(angles[bonds[:, 0]] - angles[bonds[:, 1]]).sum()


@named_model
def rotors(lattice: Lattice, *, g: Positive = 1.0, J: Real = 1.0) -> ContinuousHamiltonian:
    """(g/2) Σ Lᵢ² − J Σ cos(θᵢ − θⱼ) over bonds, with Lᵢ = −i ∂/∂θᵢ."""
    bonds = _bonds(lattice)
    scale = g + math.sqrt(2 * g * abs(J) * np.bincount(bonds.ravel(), minlength=1).max())
    potential = Partial(_rotor_potential, bonds, J)
    return ContinuousHamiltonian(
        potential, lattice, mass=1 / g, period=math.tau, energy_scale=scale
    )


def _sutherland_potential(exponent: float, length: float, x: Array) -> Array:
    i, j = np.triu_indices(len(x), 1)
    chords = length / math.pi * jnp.sin(math.pi * (x[i] - x[j]) / length)
    return exponent * (exponent - 1) * (chords**-2).sum()


@named_model
def sutherland(
    lattice: Lattice, *, exponent: AtLeastOne = 2.0, length: Positive = 2 * math.pi
) -> ContinuousHamiltonian:
    """Σ pᵢ²/2 + λ(λ − 1)(π/L)² Σᵢ<ⱼ 1/sin²(π(xᵢ − xⱼ)/L), for λ = `exponent` and L = `length`.

    The lattice gives only the number of bosons. At λ = 1 they have a hard core and no more.
    """
    n = lattice.n_sites
    if n < 2:
        raise InputError("model = 'sutherland' has 1 particle. Use a chain of at least 2 sites.")
    scale = (math.pi * n / length) ** 2 * exponent
    potential = Partial(_sutherland_potential, exponent, length)
    hamiltonian = ContinuousHamiltonian(potential, lattice, period=length, energy_scale=scale)
    hamiltonian.exact_energy = (math.pi * exponent / length) ** 2 * n * (n**2 - 1) / 6
    hamiltonian.contact_exponent = exponent
    return hamiltonian
