"""The benchmark's small black-box network, which configs name as `user_cnn:UserCNN`."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class UserCNN(nn.Module):
    """Layers of 3×3 convolutions on a square torus, summed: real parameters, real log ψ."""

    side: int
    channels: int = 8
    depth: int = 2

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = spins.astype(jnp.float32).reshape(-1, self.side, self.side, 1)
        for _ in range(self.depth):
            x = nn.gelu(nn.Conv(self.channels, (3, 3), padding="CIRCULAR")(x))
        return (x.sum(axis=(1, 2, 3)) / self.side).reshape(spins.shape[:-1])
