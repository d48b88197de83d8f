"""The clouds of bosons around fermions, as in a polaron."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from ansatz.networks.determinants.backflow import Stencil, site_states
from ansatz.networks.determinants.beside_bosons import without_bosons
from ansatz.numerics.products import contract

# The two coherent states of a site start this far from its displacement. No number is then absent.
OFFSETS = 0.3, -0.1
FIRST_SPREAD = 0.7


class Clouds(nn.Module):
    """ψ = Πᵢ exp(uᵢ[nᵢ] + vᵢ) (αᵢ^nᵢ + βᵢ^nᵢ) / √nᵢ!, for nᵢ bosons on site i.

    That is two coherent states on each site. Their displacements α and β, and v, come from a small
    network of the particles nearby. A displacement changes sign with the fermions, and so does ψ.

    spins: the modes of fermions on a site. levels: those of its bosons.
    displacements: for each site, where α and β start. It has a column for each state of each site
        of the stencil, and they add up.
    """

    spins: int
    levels: int
    stencil: Stencil
    displacements: Any
    hidden: int = 16
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch modes"]) -> Inexact[Array, "*batch"]:
        rows, stencil = jnp.reshape(configs, (-1, configs.shape[-1])), self.stencil
        real, options = jnp.finfo(self.dtype).dtype, 2**self.spins
        numbers = (rows[:, self.spins :: self.spins + 1] + self.levels - 1) // 2
        marks = jax.nn.one_hot(site_states(without_bosons(rows, self.spins), self.spins), options)
        features = jnp.concatenate([marks, jnp.sqrt(numbers[..., None])], axis=-1).astype(real)
        seen = jnp.pad(features, ((0, 0), (0, 1), (0, 0)))[
            :, np.array(stencil.neighbours, np.int32)
        ]
        table = np.reshape(self.displacements[:], (-1, stencil.width, options))
        table = (table if self._is_complex else table.real).astype(self.dtype)
        first = (seen[..., :options] * table).sum(axis=(-2, -1))

        seen = seen.reshape(len(rows), -1, stencil.kinds, stencil.width * (options + 1))
        zeros, classes = nn.initializers.zeros, np.array(stencil.classes, np.int32)
        start = nn.initializers.normal(FIRST_SPREAD / math.sqrt(stencil.width))
        inputs = self.param("inputs", start, (*seen.shape[2:], self.hidden), real)
        hidden = jnp.tanh(contract("bckx,kxh->bckh", seen, inputs))
        both = jnp.concatenate([seen, hidden], axis=-1)
        readout = self.param("readout", zeros, (*both.shape[2:], 3), self.dtype)
        outputs = contract("bckx,kxo->bcko", both.astype(self.dtype), readout).reshape(
            len(rows), -1, 3
        )
        outputs += self.param("biases", zeros, (classes.max() + 1, 3), self.dtype)[classes]

        shifts = outputs[..., 1:] + first[..., None] + np.array(OFFSETS, real)
        power, powers = jnp.ones_like(shifts), jnp.ones_like(shifts)
        for number in range(1, self.levels):
            power = power * shifts / math.sqrt(number)
            powers = jnp.where(numbers[..., None] == number, power, powers)
        own = self.param("levels", zeros, (classes.max() + 1, self.levels), self.dtype)
        logs = (own[classes, numbers] + outputs[..., 0]).sum(axis=-1)
        amplitudes = powers.mean(axis=-1)
        if self._is_complex:
            return (logs + jnp.log(amplitudes).sum(axis=-1)).reshape(configs.shape[:-1])
        logs += jnp.log(abs(amplitudes)).sum(axis=-1)
        phases = (np.pi * ((amplitudes < 0).sum(axis=-1) % 2)).astype(real)
        return jax.lax.complex(logs, phases).reshape(configs.shape[:-1])

    @property
    def _is_complex(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.complexfloating))

    @nn.nowrap
    def has_real_amplitudes(self) -> bool:
        return not self._is_complex
