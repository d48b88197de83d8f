"""The terms that every named model of spins or of particles takes, each as one key."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import jax
import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.models.named import T, named_model
from vmc.models.terms import term
from vmc.operators.algebra import Operator, collected, total
from vmc.operators.expansion import Expansion
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.traced import TracedSum
from vmc.support.checks import Real, checked
from vmc.support.errors import InputError
from vmc.support.tables import Table, without_none

Vector = Real | Annotated[tuple[Real, Real, Real], "its x, y and z, such as [0, 0, 1]"]

CROSS_PRODUCT = ("Sy Sz - Sz Sy", "Sz Sx - Sx Sz", "Sx Sy - Sy Sx")


def components(vector: Any) -> list[tuple[int, float]]:
    """The axes and sizes of those that are not zero. A number lies along z."""
    parts = vector if isinstance(vector, tuple) else (0, 0, vector)
    return [(axis, part) for axis, part in enumerate(parts) if part]


@checked
def common_terms(
    lattice: Lattice,
    *,
    field: Vector | None = None,
    anisotropy: Vector | None = None,
    dm: Vector | None = None,
    ring_exchange: Real | None = None,
) -> Operator:
    """The terms that every named model of spins takes. A vector is [x, y, z], or a number along z.

    field: a vector h, which adds −Σ h·Sᵢ.
    anisotropy: a vector D, which adds Σ Dₐ (Sᵅᵢ)².
    dm: a Dzyaloshinskii–Moriya vector D, which adds Σ D·(Sᵢ × Sⱼ) over nearest bonds.
    ring_exchange: a number K, which adds K Σ (P + P⁻¹) over plaquettes. P moves each spin ½ one
        place on.
    """
    spins = "Sx", "Sy", "Sz"
    parts = [term(lattice, spins[a], -h, sites="all") for a, h in components(field)]
    parts += [term(lattice, f"{spins[a]}^2", d, sites="all") for a, d in components(anisotropy)]
    parts += [term(lattice, CROSS_PRODUCT[a], d, shell=1) for a, d in components(dm)]
    if ring_exchange:
        parts.append(term(lattice, "ring", ring_exchange, sites="plaquettes"))
    return total(parts)


@checked
def particle_terms(
    lattice: Lattice, *, mu: Real | None = None, field: Vector | None = None
) -> Operator:
    """The terms that every named model of particles takes.

    mu: a chemical potential μ, which adds −μ Σ nᵢ.
    field: for electrons a vector h, or a number along z, which adds −Σ h·Sᵢ.
    """
    potential = [term(lattice, "n", -mu, sites="all")] if mu else []
    return total([*potential, common_terms(lattice, field=field)])


def _with_terms(
    build: Callable[..., LatticeHamiltonian], terms: Callable[..., Operator]
) -> Callable[..., Any]:
    """A named model that takes the keys of these terms too, and couplings that JAX traces."""
    own = inspect.signature(build)
    common = [
        x for x in inspect.signature(terms).parameters.values() if x.name not in own.parameters
    ]

    @functools.wraps(build)
    def with_common_terms(lattice: Lattice, **keys: Any) -> LatticeHamiltonian:
        given = without_none({each.name: keys.pop(each.name, None) for each in common})
        hamiltonian = build(lattice, **keys)
        if not given:
            return hamiltonian
        if given.get("ring_exchange") and hamiltonian.space.spin != 0.5:
            raise InputError("ring_exchange is for spins ½. Remove it, or write it as terms.")
        return hamiltonian + terms(hamiltonian.lattice, **given)

    signature = own.replace(parameters=[*own.parameters.values(), *common])
    with_common_terms.__signature__ = signature  # type: ignore[attr-defined]
    return traceable_model(with_common_terms)


def spin_model(build: Callable[..., LatticeHamiltonian]) -> Callable[..., LatticeHamiltonian]:
    return _with_terms(build, common_terms)


def particle_model(build: Callable[..., ParticleHamiltonian]) -> Callable[..., ParticleHamiltonian]:
    return _with_terms(build, particle_terms)


def traceable_model(build: Callable[..., T]) -> Callable[..., T]:
    """A named model that takes couplings that JAX traces too."""
    model = named_model(build)

    @functools.wraps(model)
    def traceable(lattice: Lattice, **keys: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(keys)):
            return _linear_in_tracers(functools.partial(model, lattice), keys)
        return model(lattice, **keys)

    return traceable


def _linear_in_tracers(model: Callable[..., Any], keys: Table) -> TracedSum:
    """H(c) = H(1) + Σ (cₖ − 1) ∂H/∂cₖ, if H is linear in the traced couplings."""
    leaves, tree = jax.tree.flatten(keys)
    traced = [k for k, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]

    def at(values: np.ndarray) -> LatticeHamiltonian:
        numbers = dict(zip(traced, values.tolist(), strict=True))
        filled = [numbers.get(*each) for each in enumerate(leaves)]
        return model(**jax.tree.unflatten(tree, filled))

    base, slopes = linear_parts(at, len(traced))
    if slopes is None:
        raise InputError(
            "H is not linear in the couplings that are traced. Write it as a sum of operators, "
            "each times a traced number."
        )
    changes = ((leaves[k] - 1, slope) for k, slope in zip(traced, slopes, strict=True))
    return TracedSum([(1.0, base), *changes])


def linear_parts(
    at: Callable[[np.ndarray], LatticeHamiltonian], count: int, probes: Iterable[np.ndarray] = ()
) -> tuple[LatticeHamiltonian, list[Operator] | None]:
    """H where all of its `count` couplings are 1, and each ∂H/∂cₖ if H is linear in them.

    probes: further couplings at which that has to hold.
    """
    base = at(np.ones(count))
    slopes = [collected(at(1 + unit).operator - base.operator) for unit in np.eye(count)]
    for values in [1 + np.sqrt(2 + np.arange(count)), *probes]:
        parts = ((value - 1) * slope for value, slope in zip(values, slopes, strict=True))
        apart = at(values).operator - total([base.operator, *parts])
        if Expansion(apart, base.space).coefficients:
            return base, None
    return base, slopes
