"""Define a Flax wavefunction, take its gradients, and train it."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import ansatz
import vmc


class Net(nn.Module):
    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(32)(spins))
        modulus, phase = nn.Dense(2, kernel_init=nn.initializers.normal(0.01))(hidden).T
        return modulus + 1j * phase  # log ψ, one number for each configuration


hamiltonian, model = vmc.models.ising(vmc.lattices.chain(10), h=1.0), Net()
params = model.init(jax.random.key(0), jnp.ones((1, 10)))
configs = vmc.sample(jax.random.key(1), hamiltonian, model, params)

derivatives = ansatz.log_derivatives(model, params, configs, chunk_size=128)
print("∂ log ψ / ∂θ:", jax.tree.map(jnp.shape, derivatives))
energy, gradient = jax.value_and_grad(lambda p: vmc.energy(hamiltonian, model, p, configs))(params)
print("E:", energy, " ∂E/∂b:", gradient["params"]["Dense_1"]["bias"])

print(vmc.ground_state(hamiltonian, model, params=params, steps=300))
