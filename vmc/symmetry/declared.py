"""What a model is invariant under: what a built-in one knows, and what a user's declares."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ansatz.core.model import Model
from ansatz.core.product import Product
from ansatz.core.wavefunction import Wavefunction, compiled_log_network
from vmc.lattices.point_group import point_operations
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.symmetry.groups import Group, as_element

CHECKED_CONFIGS = 9
# Fresh parameters can have a symmetry that training will break, as biases of zero do.
NOISE = 0.03
# In roundings of the network's own precision.
TOLERANCE = 1000


def own_eigenvalues(
    hamiltonian: AnyHamiltonian, network: Model
) -> Callable[[np.ndarray, bool], complex]:
    """As `Model.eigenvalue`, with 1 also for all that the model or its factors have declared."""
    if isinstance(network, Product):
        if any(part.angles or part.projection for part in network.parts):
            return lambda *_: 0
        factors = [own_eigenvalues(hamiltonian, each) for each in network.networks]
        return lambda *element: math.prod(each(*element) for each in factors)
    if not (generators := _declared(hamiltonian, network)):
        return network.eigenvalue

    @functools.cache
    def group() -> Group:
        """Listed only if a symmetry is asked about."""
        try:
            return Group(hamiltonian.space.n_sites, [element for _, element in generators])
        except InputError:
            raise InputError(
                f"{network.name}.invariant_under gives too many symmetries to list. Leave some out."
            ) from None

    return lambda *element: as_element(*element) in group()


def _declared(hamiltonian: AnyHamiltonian, network: Model) -> list[tuple[str, np.ndarray]]:
    """Elements that generate all that it declares, each with its name."""
    if (entries := network.invariant_under) is None:
        return []
    try:
        if not (on_sites := on_lattice(hamiltonian)):
            raise InputError("it is for a lattice, and H has none. Remove it.")
        listed = entries if isinstance(entries, list | tuple | set | np.ndarray) else [entries]
        return [found for entry in listed for found in _elements(on_sites, entry)]
    except InputError as error:
        raise InputError(f"{network.name}.invariant_under: {error}") from None


def _elements(hamiltonian: Any, entry: Any) -> Iterator[tuple[str, np.ndarray]]:
    crystal, space = hamiltonian.crystal, hamiltonian.space
    periodic = crystal.periodic if crystal else np.zeros(0, bool)
    if not isinstance(entry, str):
        numbers = np.asarray(entry)
        is_whole = numbers.ndim == 1 and numbers.dtype.kind in "iu"
        if is_whole and sorted(numbers) == list(range(space.n_sites)):
            yield f"the permutation {numbers.tolist()}", as_element(numbers)
        elif (
            is_whole and crystal and len(numbers) == len(periodic) and not numbers[~periodic].any()
        ):
            yield f"the translation by {numbers.tolist()}", as_element(crystal.translation(numbers))
        else:
            raise InputError(
                f"{entry!r} is no symmetry of this lattice. List names, shifts by whole cells "
                f"along periodic axes, or permutations of the {space.n_sites} sites, as in "
                '["point_group", (2, 0), (0, 2)].'
            )
        return
    operations = point_operations(hamiltonian.lattice.crystal) if crystal else {}
    names = ["translations"] * bool(periodic.any()) + ["point_group"] * bool(operations)
    name = pick("the symmetry", entry, [*names, "spin_inversion", *operations])
    if name == "translations":
        for shift in np.eye(len(periodic), dtype=int)[periodic]:
            yield from _elements(hamiltonian, shift)
    elif name == "spin_inversion":
        yield name, as_element(*space.spin_reversal)
    else:
        for each in operations if name == "point_group" else [name]:
            yield each, as_element(space.on_modes(operations[each]))


def broken_invariance(hamiltonian: AnyHamiltonian, psi: Wavefunction, configs: Any) -> str | None:
    """A message if a model lacks a symmetry that it declares, here or at parameters nearby."""
    for factor in psi.factors or [psi]:
        if not (generators := _declared(hamiltonian, factor.model)):
            continue
        bare, rng = jax.device_get(factor.without_projection()), np.random.default_rng(0)
        rows = np.asarray(configs)[:CHECKED_CONFIGS]
        images = [rows[:, x[:-2]] * (1 if x[-1] > x[-2] else -1) for _, x in generators]
        nearby = jax.tree.map(
            lambda x, rng=rng: (x + NOISE * rng.normal(size=x.shape)).astype(x.dtype), bare.params
        )
        for each in (bare, bare.with_params(nearby)):
            logs = np.asarray(compiled_log_network(each, np.concatenate([rows, *images])))
            own, *moved = logs.reshape(-1, len(rows))
            coarsest = max(jnp.finfo(x.dtype).eps for x in [logs, *jax.tree.leaves(each.params)])
            rounding = TOLERANCE * float(coarsest) * np.sqrt(1 + abs(own))
            for (name, _), other in zip(generators, moved, strict=True):
                # Near a zero of ψ a single configuration may be all rounding.
                if np.mean(abs(np.expm1(other - own)) > rounding) > 0.25:
                    return (
                        f"{factor.model.name} is not invariant under {name}, although its "
                        "invariant_under says so. Take that out of the list, or correct the model."
                    )
    return None
