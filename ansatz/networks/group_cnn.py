"""A convolutional network on the space group of a lattice."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int, PyTree

from ansatz.networks.encoding import (
    Spins,
    Table,
    check_configs,
    check_site_table,
    level_count,
    site_features,
)
from ansatz.numerics.products import contract
from ansatz.numerics.sums import log_sum_and_shares

# Of the first weights of a residual layer, and of the readout, so that a fresh state is smooth.
LAYER_SCALE, READOUT_SCALE = 0.5, 0.5


class _Tables(NamedTuple):
    """Of a group whose elements are t∘p, for a translation t and a point operation p.

    numbers: of each element, by the bytes of its permutation.
    sources: the inverse permutation of each, with axes (t, p, site).
    weights: the number of p⁻¹∘d∘q, with axes (d, q, p), for a translation d.
    waves: cos and −sin of k·t, with axes (k, 2, t), for one of each pair of momenta ±k.
    shares: of each k in the inverse transform.
    """

    numbers: dict[bytes, int]
    sources: np.ndarray
    weights: np.ndarray
    waves: np.ndarray
    shares: np.ndarray


@functools.lru_cache(maxsize=8)
def _tables(translations: Table, operations: Table) -> _Tables:
    shifts, turns = np.array(translations, np.int32), np.array(operations, np.int32)
    elements = shifts[:, turns]
    numbers = {row.tobytes(): n for n, row in enumerate(elements.reshape(-1, shifts.shape[1]))}

    def numbered(rows: np.ndarray) -> np.ndarray:
        found = [numbers[row.tobytes()] for row in np.int32(rows).reshape(-1, rows.shape[-1])]
        return np.array(found, np.int32).reshape(rows.shape[:-1])

    weights = np.stack([numbered(inverse[elements]) for inverse in np.argsort(turns)], axis=-1)
    sums = np.array([numbered(shift[shifts]) for shift in shifts]) // len(turns)
    characters = _characters(sums)
    opposite = abs(characters @ characters.T).argmax(axis=1)
    own = np.arange(len(shifts))
    half, shares = characters[own <= opposite], (1 + (own < opposite))[own <= opposite] / len(own)
    waves = np.stack([half.real, -half.imag], axis=1)
    return _Tables(numbers, np.argsort(elements).astype(np.int32), weights, waves, shares)


def _characters(sums: np.ndarray) -> np.ndarray:
    """exp(ik·t) with axes (k, t), from the table of t + t′ with the identity first.

    They are the eigenvectors of any function of t − t′, and a random one tells them all apart.
    """
    rng, count = np.random.default_rng(0), len(sums)
    matrix = np.zeros((count, count), complex)
    matrix[np.arange(count)[:, None], sums] = rng.normal(size=(count, 2)) @ [1, 1j]
    vectors = np.linalg.eigh(matrix + matrix.conj().T)[1].T
    return vectors / vectors[:, :1]


class GroupCNN(nn.Module):
    """Features xᵍ for each element g of a group, in residual layers x + Σₕ W(g⁻¹h) gelu(xʰ).

    The amplitude is f(s) = Σⱼ exp (A x + i B x)ⱼ at the identity. The same at g is f(s[g]), so one
    pass gives all the images of a projection. Sums over translations are taken in momentum space.

    translations: permutations that commute and form a group. operations: one from each of their
        cosets. Both begin with the identity.
    width: features for each element. depth: layers after the first. phase: whether B exists.
    """

    translations: Table
    operations: Table
    width: int = 8
    depth: int = 2
    phase: bool = True
    dtype: Any = jnp.float32
    spin: Spins = 0.5

    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        rows = jnp.reshape(configs, (-1, configs.shape[-1]))
        return self.at_every_element(rows)[:, 0].reshape(configs.shape[:-1])

    @nn.compact
    def at_every_element(self, configs: Array) -> Inexact[Array, "batch elements"]:
        self.check_configs(configs)
        tables, width = _tables(self.translations, self.operations), self.width
        count, (cells, turns, _) = len(tables.numbers), tables.sources.shape

        def weights(name: str, shape: tuple[int, ...], scale: float) -> Array:
            spread = scale / np.prod(shape[:-1]) ** 0.5
            return self.param(name, nn.initializers.normal(spread), shape, self.dtype)

        def bias(name: str) -> Array:
            return jnp.tile(self.param(name, nn.initializers.zeros, (width,), self.dtype), turns)

        inputs = site_features(jnp.asarray(configs), level_count(self.spin), self.dtype)
        filters = weights("embedding", (*inputs.shape[1:], width), 1)[tables.sources]
        x = contract("bsf,tpsfc->tbpc", inputs, filters).reshape(cells, len(configs), -1)
        x += bias("embedding_bias")
        for layer in range(self.depth):
            kernel = weights(f"layer_{layer}", (count, width, width), LAYER_SCALE)
            x += _convolved(nn.gelu(x), kernel, tables) + bias(f"layer_{layer}_bias")
        x = nn.gelu(x).reshape(-1, width)
        logs = contract("ac,cd->ad", x, weights("modulus", (width, width), READOUT_SCALE))
        if self.phase:
            angles = contract("ac,cd->ad", x, weights("phase", (width, width), READOUT_SCALE))
            logs = lax.complex(logs, angles)
        logs = log_sum_and_shares(logs)[0].reshape(cells, len(configs), turns)
        return logs.swapaxes(0, 1).reshape(len(configs), count)

    @nn.nowrap
    def log_images(self, variables: PyTree, configs: Array) -> Any:
        return self.apply(variables, configs, method="at_every_element")

    @nn.nowrap
    def places(self, permutations: np.ndarray) -> np.ndarray | None:
        numbers = _tables(self.translations, self.operations).numbers
        found = [numbers.get(row.tobytes()) for row in permutations.astype(np.int32)]
        return None if None in found else np.array(found, np.int32)

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_site_table("translations", self.translations, len(self.translations[0]), configs)
        check_configs(configs, self.spin)


def _convolved(
    x: Float[Array, "cells batch features"], kernel: Array, tables: _Tables
) -> Float[Array, "cells batch features"]:
    """Σₕ xʰ W(g⁻¹h), as one matrix product for each momentum, in real numbers."""
    waves, features = jnp.asarray(tables.waves, x.dtype), x.shape[-1]
    blocks = kernel[tables.weights].swapaxes(2, 3).reshape(-1, features, features)
    cos, minus_sin = contract("kad,dfg->akfg", waves, blocks)
    real, imaginary = (contract("kt,tbf->kbf", waves[:, part], x) for part in range(2))
    product = functools.partial(contract, "kbf,kfg->kbg")
    parts = [
        product(real, cos) + product(imaginary, minus_sin),
        product(imaginary, cos) - product(real, minus_sin),
    ]
    back = waves * jnp.asarray(tables.shares, x.dtype)[:, None, None]
    return contract("akt,akbg->tbg", back.swapaxes(0, 1), jnp.stack(parts))
