"""Sums over blocks of whole chains, and errors of any function of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ansatz.core.wavefunction import Wavefunction
from vmc.support.tables import Table

# Chains are independent, so blocks of them are, however long the autocorrelation time is.
BLOCKS = 64

Arrays = dict[str, np.ndarray]


class Draw(NamedTuple):
    """Configurations chain by chain, with weights on one scale for all draws of a state.

    energies: the local ones, less H's constant.
    is_sum: the weights are |ψ|², over the whole space. At a node, any configuration may stand.
    seed, number: of the series of draws, and this one's place in it.
    """

    psi: Wavefunction
    configs: np.ndarray
    weights: np.ndarray
    energies: np.ndarray
    is_sum: bool
    seed: int = 0
    number: int = 0

    @property
    def blocks(self) -> int:
        return 1 if self.is_sum else BLOCKS

    def thinned(self, stride: int) -> "Draw":
        kept = np.arange(len(self.configs)).reshape(self.blocks, -1)[:, ::stride].ravel()
        return self._replace(
            configs=self.configs[kept], weights=self.weights[kept], energies=self.energies[kept]
        )

    def rng(self, purpose: int) -> np.random.Generator:
        """Random numbers that are fresh in each draw."""
        return np.random.default_rng([self.seed, self.number, purpose])

    def block_sums(self, values: np.ndarray) -> np.ndarray:
        """Σ weight × value over each block, with the samples along the first axis."""
        by_block = values.reshape(self.blocks, -1, *values.shape[1:])
        weights = self.weights.reshape(self.blocks, -1)
        return self.spread(np.einsum("bs,bs...->b...", weights, by_block))

    def block_products(self, values: np.ndarray) -> np.ndarray:
        """Σ weight × valueᵢ × valueⱼ over each block, from values with axes (sample, i)."""
        by_block = values.reshape(self.blocks, -1, values.shape[1])
        weighted = by_block * self.weights.reshape(self.blocks, -1, 1)
        return self.spread(weighted.swapaxes(1, 2) @ by_block)

    def spread(self, sums: np.ndarray) -> np.ndarray:
        """An exact sum goes equally to every block, and so has no error."""
        return np.repeat(sums / BLOCKS, BLOCKS, axis=0) if self.is_sum else sums


class Probe(Protocol):
    """Some observables that share their sums.

    has_exact: whether they mean anything in the exact state.
    about: what labels their entries, by name.
    """

    has_exact: bool = True
    about: Table

    def sums(self, draw: Draw) -> Arrays:
        """With the blocks along the first axis."""

    def values(self, means: Arrays) -> Arrays:
        """From those sums over the total weight, for each replica along the first axis."""


def jackknife(
    sums: Arrays, values: Callable[[Arrays], Arrays]
) -> dict[str, tuple[np.ndarray, ...]]:
    """θ of all blocks, and its error. The first replica has them all, and the others lack one."""
    replicas = {
        name: blocks.sum(axis=0) - np.concatenate([0 * blocks[:1], blocks])
        for name, blocks in sums.items()
    }
    total = replicas["weight"]
    with np.errstate(all="ignore"):
        means = {name: (replica.T / total).T for name, replica in replicas.items()}
        return {name: (theta[0], standard_error(theta)) for name, theta in values(means).items()}


def standard_error(theta: np.ndarray) -> np.ndarray:
    """From the replicas of B blocks: error² = (B − 1) Var(θ with one block left out).

    Student's factor (B − 1)/(B − 3) allows for that variance being an estimate itself.
    """
    blocks = len(theta) - 1
    return np.sqrt((blocks - 1) ** 2 / (blocks - 3) * (theta[1:] - theta[1]).var(axis=0))
