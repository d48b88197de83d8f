"""A built-in model with the phases or the biases that it lacks, in the same state as before."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ansatz.core.product import Product
from ansatz.core.wrappers import InSector, Projected, SignRule, unwrap
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import choose_signs


def suited_to(
    any_hamiltonian: AnyHamiltonian, model: Any, variables: PyTree | None
) -> tuple[Any, PyTree | None]:
    """A model that the user has constructed, or has trained for another H, made fit for this one.

    It gains phases if H is complex, and a trained one gains biases if H tells up from down.
    """
    hamiltonian = on_lattice(any_hamiltonian)
    if model is None or isinstance(model, Mapping) or not hamiltonian:
        return model, variables
    phases = hamiltonian.is_complex and not choose_signs(hamiltonian, "auto").positive
    biases = variables is not None and not hamiltonian.is_even
    return widened(hamiltonian, model, variables, phases, biases)


def widened(
    hamiltonian: LatticeHamiltonian,
    model: Any,
    variables: PyTree | None,
    phases: bool,
    biases: bool,
) -> tuple[Any, PyTree | None]:
    """With complex parameters if `phases`, and with biases if `biases`. The new ones are zero."""
    if isinstance(model, InSector):
        inner, variables = widened(hamiltonian, model.source, variables, phases, biases)
        return (model if inner is model.source else InSector(inner, model.sector)), variables
    if isinstance(model, SignRule | Projected):
        inner, variables = widened(hamiltonian, model.model, variables, phases, biases)
        wrapper = model if inner is model.model else copy.copy(model)
        object.__setattr__(wrapper, "model", inner)
        return wrapper, variables
    if isinstance(model, Product):
        given = [None] * len(model.factors) if variables is None else variables
        each = zip(model.factors, given, strict=True)
        factors, own = zip(*(widened(hamiltonian, *x, phases, biases) for x in each), strict=True)
        if all(new is old for new, old in zip(factors, model.factors, strict=True)):
            return model, variables
        return Product(*factors), None if variables is None else own
    if not (changes := _changes(model, phases, biases, is_trained=variables is not None)):
        return model, variables
    wider = dataclasses.replace(model, **changes)
    if variables is None:
        return wider, None
    key, config = jax.random.key(0), hamiltonian.space.first_config()[None]
    if hamiltonian.space.is_fermionic and unwrap(wider).network.has_own_signs:
        # A determinant's backflow stays real, and gains imaginary outputs.
        return wider, wider.grown_from(model, variables, wider.init(key, config), config.shape[1])
    shapes = jax.eval_shape(wider.init, key, config)["params"]
    params = jax.tree.map(lambda x: np.zeros(x.shape), shapes) | dict(variables["params"])
    params = jax.tree.map(lambda x: np.asarray(x, wider.dtype), params)
    return wider, {**variables, "params": params}


def _changes(model: Any, phases: bool, biases: bool, is_trained: bool) -> dict[str, Any]:
    """Of the fields of a built-in network."""
    if not (unwrap(model).network.is_built_in and hasattr(model, "dtype")):
        return {}
    if hasattr(model, "phase"):  # It takes its phase from outputs of their own.
        return {"phase": True} if phases and not (model.phase or is_trained) else {}
    changes: dict[str, Any] = {"bias": True} if biases and not getattr(model, "bias", True) else {}
    if phases and not jnp.issubdtype(model.dtype, jnp.complexfloating):
        changes["dtype"] = jnp.promote_types(model.dtype, jnp.complex64).name
    return changes
