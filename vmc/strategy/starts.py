"""The first parameters of a built-in model that does not start from random ones."""

import dataclasses
from typing import cast

import jax
import numpy as np

from ansatz.core.wrappers import unwrap
from ansatz.networks.growth import grown
from vmc.operators.hamiltonian import Hamiltonian
from vmc.strategy.pair_starts import best_start
from vmc.training.plan import RunPlan
from vmc.training.state import SAMPLES_FOR_GROWTH


def with_start(plan: RunPlan) -> RunPlan:
    """The plan with the parameters that its key `start` asks for. Further factors start flat."""
    if plan.params is not None or plan.model_table.get("start") != "search":
        return plan
    hamiltonian, seed = cast(Hamiltonian, plan.hamiltonian), plan.request.seed
    variables = best_start(hamiltonian, plan.model_table, seed).variables
    network, key = unwrap(plan.stages[0].sectors.network).network, jax.random.key(seed)
    configs = np.asarray(hamiltonian.space.random_configs(key, SAMPLES_FOR_GROWTH))
    fresh = network.init(key, configs[:1])
    params = grown(network.networks[0], variables, network, fresh, configs)  # type: ignore[arg-type]
    return dataclasses.replace(plan, params=params)
