"""Minimise the variational free energy of the classical 4×4 Ising model, cooling as it trains.

F_q = ⟨E(s) + log q(s) / β⟩ over samples of q = |ψ|² is never below the true free energy.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import logsumexp

import ansatz
import samplers
import vmc

BETA, STEPS, SAMPLES = 0.44, 3000, 256
lattice = vmc.lattices.square([4, 4])
model, (left, right) = ansatz.Autoregressive(bias=False), lattice.bonds().T
annealed_beta = optax.linear_schedule(BETA / 10, BETA, STEPS // 3)
optimizer = optax.adam(optax.cosine_decay_schedule(0.01, STEPS, 0.01))


def energy(spins: Any) -> Any:
    return -(spins[:, left] * spins[:, right]).sum(axis=1)


def losses(key: jax.Array, params: Any, beta: Any, count: int = SAMPLES) -> list[jax.Array]:
    spins = model.draw(params, key, (count, lattice.n_sites))
    # The gradient of log q at fixed spins has mean zero, so it would only add noise.
    log_q = 2 * jnp.asarray(model.apply(jax.lax.stop_gradient(params), spins))
    return [energy(spins) + log_q / beta]


def step(carry: Any, index: jax.Array) -> tuple[Any, None]:
    params, state = carry
    surrogate = samplers.surrogate_loss(losses, baseline="leave_one_out")
    key = jax.random.fold_in(jax.random.key(1), index)
    gradient = jax.grad(surrogate, 1)(key, params, annealed_beta(index))
    updates, state = optimizer.update(gradient, state)
    return (optax.apply_updates(params, updates), state), None


params = model.init(jax.random.key(0), jnp.ones((1, lattice.n_sites)))
(params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(STEPS))

values = np.asarray(losses(jax.random.key(2), params, BETA, 2**16)[0], float)
every_state = np.array(list(itertools.product([-1, 1], repeat=lattice.n_sites)))
exact = -logsumexp(-BETA * energy(every_state)) / BETA
print(f"free energy {values.mean():.5f} ± {values.std() / np.sqrt(len(values)):.5f}")
print(f"exact       {exact:.5f}  (relative error {1 - values.mean() / exact:.1e})")
