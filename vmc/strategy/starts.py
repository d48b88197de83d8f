"""The parameters of a built-in model that does not start from random ones."""

import dataclasses
from typing import cast

import jax
from jaxtyping import PyTree

from ansatz.core.adapters import as_model
from ansatz.core.model import Model
from ansatz.core.product import Product
from ansatz.core.wrappers import unwrap
from ansatz.networks.growth import grown
from ansatz.networks.matrix_product import MatrixProduct
from vmc.engine.trained import Trained
from vmc.exact.dmrg import Train, overlap, swept
from vmc.exact.dmrg_starts import LEAST_OVERLAP, Start, best_start, ground_start
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.presets.fermions.choice import first_orbitals
from vmc.strategy import pair_starts
from vmc.support import activity
from vmc.support.errors import InputError
from vmc.training.plan import RunPlan
from vmc.training.state import SAMPLES_FOR_GROWTH, RunState

ORBITAL_NOISE = 0.1


def with_start(plan: RunPlan) -> RunPlan:
    """The plan with the parameters that its key `start` asks for. Further factors start flat."""
    hamiltonian, seed = cast(Hamiltonian, plan.hamiltonian), plan.request.seed
    network = unwrap(plan.stages[0].sectors.network).network
    first = network.networks[0]
    if plan.params is None and plan.model_table.get("start") == "search":
        first, variables = pair_starts.best_start(hamiltonian, plan.model_table, seed)
    elif plan.params is None and plan.model_table.get("start") == "mean_field":
        return dataclasses.replace(plan, params=_from_mean_field(plan, network))
    elif plan.params is None and plan.starts_from_dmrg:
        variables = _swept(plan, first.source)
    elif plan.starts_from_dmrg and first is network and plan.total_steps:
        variables = _swept(plan, first.source, Train.of(first.source, plan.params))
    else:
        return plan
    key = jax.random.key(seed)
    configs = hamiltonian.space.random_configs(key, SAMPLES_FOR_GROWTH)
    fresh = jax.jit(network.init)(key, configs[:1])
    try:
        params = grown(as_model(first), variables, network, fresh, configs)
    except ValueError as error:
        raise InputError(f'{error} Set start = "random".') from None
    return dataclasses.replace(plan, params=params)


def _from_mean_field(plan: RunPlan, network: Model) -> PyTree:
    """A determinant's orbitals. Where each is free, noise gives them a part in every sector."""
    hamiltonian, seed = cast(ParticleHamiltonian, plan.hamiltonian), plan.request.seed
    activity.doing("finding the mean field to start from")
    model = network.networks[0].source
    orbitals = first_orbitals(hamiltonian, model, plan.model_table.get("cell"))
    is_projected = any(plan.symmetry(index).asked for index in range(len(plan.stages)))
    key = jax.random.key(seed)
    configs = hamiltonian.space.random_configs(key, SAMPLES_FOR_GROWTH)
    fresh = jax.device_get(jax.jit(network.init)(key, configs[:1]))
    own = fresh[0] if isinstance(network, Product) else fresh
    if not model.translations and (is_projected or plan.lower):
        orbitals = orbitals + ORBITAL_NOISE * own["reference"]["orbitals"]
    return grown(as_model(model), model.with_orbitals(own, orbitals), network, fresh, configs)


def with_larger_bond_swept(plan: RunPlan, run: RunState) -> RunState:
    """A run that has just entered a stage, after DMRG if that stage has enlarged its matrices."""
    model, before = (
        unwrap(plan.stages[run.stage_index - k].sectors.network).network for k in (0, 1)
    )
    is_larger = isinstance(model.source, MatrixProduct) and model != before
    if not (plan.starts_from_dmrg and is_larger) or run.state.psi.projection:
        return run
    start = Train.of(model.source, jax.device_get(run.state.psi.variables))
    variables = _swept(plan, model.source, start, may_restart=False)
    state = run.stage.first_state(plan.request.seed, variables, run.state.walkers.configs)
    return run._replace(state=state, anchors=(state, state))


def _swept(
    plan: RunPlan, model: MatrixProduct, given: Train | None = None, may_restart: bool = True
) -> PyTree:
    """may_restart: whether a `given` state must hold its own against a fresh start."""
    if plan.sign_rule:
        raise InputError(
            'DMRG finds the signs itself. Leave sign_rule out, or set start = "random".'
        )
    hamiltonian, lower, penalty = cast(Hamiltonian, plan.hamiltonian), list[Train](), 0.0
    if plan.lower:
        lower = [_as_train(state, model) for state in plan.lower.rivals]
        penalty = plan.lower.penalty
    ends = [swept(hamiltonian, model, given, lower, penalty)] if given else []
    if may_restart:
        seed = plan.request.seed
        fresh = best_start(hamiltonian, model, seed, lower, penalty) if lower else fresh_start(plan)
        if not ends or overlap(ends[0][0], fresh.state) < LEAST_OVERLAP:
            ends.append(swept(hamiltonian, model, fresh.state, lower, penalty))
    state, _ = min(ends, key=lambda end: end[1][-1])
    return state.as_variables(model)


def fresh_start(plan: RunPlan) -> Start:
    """The lowest of DMRG's own starts, for a ground state."""
    first = unwrap(plan.stages[0].sectors.network).network.networks[0].source
    return ground_start(cast(Hamiltonian, plan.hamiltonian), first, plan.request.seed)


def _as_train(lower: Trained, model: MatrixProduct) -> Train:
    theirs = lower.matrix_product
    if theirs is None or theirs.order != model.order:
        raise InputError(
            f"DMRG can stay above only matrix-product states with the same order of sites, and "
            f'{lower.name} is none. Use kind = "rbm", or start = "random".'
        )
    return Train.of(theirs, jax.device_get(lower.state.psi.variables))
