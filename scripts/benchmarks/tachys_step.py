"""Time tachys's SR step on a workload's config, which step.py passes as JSON.

tachys pins its own JAX, so this runs in an environment that has tachys and not psigrad. The model
has no sign rule, which changes its energy and not its time.
"""

import argparse
import importlib.metadata
import json
import runpy
import statistics
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from tachys import montecarlo, optimizer, wavefunction
from tachys.lattice import bond_exchange, lattice_database
from tachys.lattice.ansatz.rbm import log_cosh
from tachys.lattice.operator import local_estimator
from tachys.lattice.spins import spin_action, spin_state
from tachys.lattice.spins.hamiltonians import heisenberg, ising_transverse_field

WARM_UP = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=json.loads)
parser.add_argument("--steps", type=int, default=7)
parser.add_argument("--batches", type=int, default=1, help="parts in which the Jacobian is formed")
args = parser.parse_args()
couplings, ansatz, rates = (args.config[name] for name in ("hamiltonian", "ansatz", "optimizer"))
side, chains = args.config["lattice"]["extent"][0], args.config["sampler"]["samples"]
lattice, is_real = lattice_database.square((side, side)), couplings["model"] == "ising"


class Machine(nn.Module):
    """tachys takes real parameters, so a complex machine holds both parts of its weights."""

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        units, small = ansatz["alpha"] * side**2, nn.initializers.normal(0.01)
        theta = nn.Dense(units, kernel_init=small)(spins.astype(jnp.float32))
        if not is_real:
            theta += 1j * nn.Dense(units, kernel_init=small)(spins.astype(jnp.float32))
        return log_cosh(theta).sum(axis=-1)


if is_real:
    hamiltonian = ising_transverse_field.ising_transverse_field_square_pbc(side, h=couplings["h"])
    move = spin_action.SpinFlip()
else:
    strengths = {(1, 0): 1, (0, 1): 1, (1, 1): couplings["J2"], (1, -1): couplings["J2"]}
    hamiltonian = heisenberg.heisenberg_hamiltonian(lattice, list(strengths.items()))
    move = bond_exchange.BondExchange.create(lattice)

own_models = runpy.run_path(str(Path(__file__).resolve().parents[2] / "vmc/examples/user_vit.py"))
model = Machine() if ansatz["kind"] == "rbm" else own_models["UserViT"](side)
start_key, params_key, *step_keys = jax.random.split(jax.random.key(0), 2 + WARM_UP + args.steps)
spins = spin_state.init_config_fixed_magn(start_key, side**2, N_mc=chains)
walkers = spin_state.SpinState(spins, lattice=lattice)


def log_psi(params: Any, walkers: Any) -> Any:
    return model.apply(params, walkers.spins)


psi = wavefunction.WaveFunction(model.init(params_key, spins[:1]), log_psi, dtype=jnp.float32)
natural_gradient = optimizer.SR(
    diag_shift=rates["diag_shift"],
    mode="real" if is_real else "complex",
    nbatches=args.batches,
    dtype=jnp.float32,
)
memory, seconds = natural_gradient.init(psi.params), []
for key in step_keys:
    began = time.perf_counter()
    walkers, logs, _ = montecarlo.sample(1, walkers, move, jax.random.split(key, chains), psi)
    energies = local_estimator.compute_expectation(hamiltonian, psi, walkers, logs)[0]
    direction = natural_gradient(energies, memory, walkers, psi)[0]
    psi = psi.apply_gradients(direction, rates["learning_rate"])
    jax.block_until_ready(psi.params)
    seconds.append(time.perf_counter() - began)

engine, step = importlib.metadata.version("tachys"), statistics.median(seconds[WARM_UP:])
print(json.dumps({"engine": f"tachys {engine}", "batches": args.batches, "step_s": round(step, 5)}))
