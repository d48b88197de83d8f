"""The sum of a small network over the sites, each of which sees only those near it."""

import dataclasses
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ansatz.networks.determinants.backflow import Stencil
from ansatz.networks.encoding import Table, check_configs, level_count
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import contract, dot
from samplers.mcmc.hops import Hops
from samplers.mcmc.metropolis import Draws, Sweep, WholeSweep
from samplers.mcmc.moves import Moves, level_index
from samplers.mcmc.targets import Evaluation, Reevaluating
from samplers.support.hardware import CPU_CACHE_BUDGET, hardware

# The first weights of a unit, on its own site and one neighbour, and on the others.
ATTENDED, FAINT = 0.7, 0.1
NEAREST_SLOTS = 5
# A factor on the inputs, whose gradient goes through a readout that starts at zero and stays small.
INPUT_GAIN = 3.0
# On the weights of pairs, each of which is shared by many.
PAIR_GAIN = 0.25


class LocalNetwork(nn.Module):
    """log ψ = Σᵢ [aᵢ(nᵢ) + r · (θᵢ + √(1 + θᵢ²))] + ½ Σᵢⱼ vᵢⱼ (nᵢ − n̄)(nⱼ − n̄), for levels n.

    θᵢ = bᵢ + Σₖ wₖ(n of the k-th site that i sees). The readout r starts at zero, so training
    begins from the product state of `with_product_state`.

    pairs: for each two sites, the number of their v.
    """

    stencil: Stencil
    pairs: Table
    spin: float
    hidden: int = 16

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Float[Array, "*batch"]:
        self.check_configs(configs)
        stencil, levels, zeros = self.stencil, level_count(self.spin), nn.initializers.zeros
        classes = max(stencil.classes) + 1

        def first_embedding(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            slots, units = np.arange(stencil.width)[:, None, None], np.arange(self.hidden)
            is_attended = (slots == 0) | (slots == units % NEAREST_SLOTS)
            sizes = np.where(is_attended, ATTENDED, FAINT) / INPUT_GAIN
            return sizes.astype(dtype) * jax.random.normal(key, shape, dtype)

        starts = {
            "embedding": (first_embedding, (stencil.kinds, stencil.width, levels, self.hidden)),
            "biases": (zeros, (classes, self.hidden)),
            "readout": (zeros, (stencil.kinds, self.hidden)),
            "on_site": (zeros, (classes, levels)),
            "pairs": (zeros, (int(np.max(self.pairs)) + 1,)),
        }
        params = {name: self.param(name, *start, jnp.float32) for name, start in starts.items()}
        reference = self.variable("reference", "logs", jnp.zeros, levels, jnp.float32).value
        weights = self._weights(params, reference)
        return weights.log_psi(jnp.reshape(configs, (-1, configs.shape[-1]))).reshape(
            configs.shape[:-1]
        )

    @nn.nowrap
    def _weights(self, params: PyTree, reference: Array) -> "Weights":
        """Inputs count from their means in the reference, so that they do not move the biases."""
        classes, chances = np.array(self.stencil.classes, np.int32), jax.nn.softmax(2 * reference)
        embedding = INPUT_GAIN * params["embedding"]
        values = jnp.arange(len(reference), dtype=reference.dtype)
        return Weights(
            neighbours=np.array(self.stencil.neighbours, np.int32),
            embedding=embedding - contract("kwlh,l->kwh", embedding, chances)[:, :, None],
            biases=INPUT_GAIN * params["biases"][classes],
            readout=params["readout"] / math.sqrt(self.hidden),
            on_site=params["on_site"][classes] + reference,
            pairs=PAIR_GAIN * params["pairs"][np.array(self.pairs, np.int32)],
            values=values - dot(values, chances),
        )

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, self.spin)
        if configs.shape[-1] != len(self.pairs):
            raise ValueError(
                f"The network has {len(self.pairs)} sites, and a configuration has "
                f"{configs.shape[-1]}. Build the model for this Hamiltonian."
            )

    @nn.nowrap
    def with_product_state(self, fresh: PyTree, log_amplitudes: np.ndarray) -> PyTree:
        """Fresh variables, for the state with these amplitudes of the levels on every site."""
        return {**fresh, "reference": {"logs": log_amplitudes.astype(np.float32)}}

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> "LocalNetworkUpdates":
        return LocalNetworkUpdates(
            self._weights(variables["params"], variables["reference"]["logs"])
        )

    @nn.nowrap
    def grown_from(self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int) -> Any:
        """The variables for the state of one with fewer hidden units."""
        if not isinstance(smaller, LocalNetwork) or smaller.clone(hidden=self.hidden) != self:
            return None
        if smaller.hidden > self.hidden:
            return None
        params, old = jax.tree.map(np.array, [fresh["params"], variables["params"]])
        old["readout"] *= math.sqrt(self.hidden / smaller.hidden)
        for name, array in old.items():
            params[name][..., : array.shape[-1]] = array
        return {**variables, "params": params}


class Weights(NamedTuple):
    """Those of the formula. A neighbour past the last site is no site, and adds nothing."""

    neighbours: Int[np.ndarray, "sites width"]
    embedding: Float[Array, "kinds width levels hidden"]
    biases: Float[Array, "sites hidden"]
    readout: Float[Array, "kinds hidden"]
    on_site: Float[Array, "sites levels"]
    pairs: Float[Array, "sites sites"]
    values: Float[Array, " levels"]

    def log_psi(self, configs: Int[Array, "batch sites"]) -> Float[Array, " batch"]:
        kinds, width, levels, hidden = self.embedding.shape
        own = jax.nn.one_hot(level_index(configs, levels), levels, dtype=self.values.dtype)
        seen = jnp.pad(own, ((0, 0), (0, 1), (0, 0)))[:, self.neighbours]
        seen = seen.reshape(len(configs), -1, kinds, width * levels)
        theta = contract("bckx,kxh->bckh", seen, self.embedding.reshape(kinds, -1, hidden))
        theta += self.biases.reshape(-1, kinds, hidden)
        network = ((theta + jnp.sqrt(1 + theta**2)).sum(axis=1) * self.readout).sum(axis=(1, 2))
        x = dot(own, self.values)
        return network + (own * self.on_site).sum(axis=(1, 2)) + (dot(x, self.pairs) * x).sum(1) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class LocalNetworkUpdates(Reevaluating):
    """On a CPU, kernels change only the sites near a move. A GPU takes whole matrix products."""

    weights: Weights

    @property
    def _has_kernels(self) -> bool:
        return self.weights.embedding.dtype == jnp.float32 and can_call_kernels()

    def evaluate(self, configs: Array) -> Evaluation:
        return Evaluation(2 * self.weights.log_psi(configs))

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        if self._has_kernels:
            from ansatz.networks.local.kernels import log_ratios  # Numba is slow to import.

            return jnp.exp(log_ratios(self.weights, configs, moves, wanted))

        def of_one(config: Array) -> Array:
            rows = jnp.broadcast_to(config, (len(moves), len(config)))
            moved = moves.change(rows, jnp.arange(len(moves))).apply(rows)
            return self.weights.log_psi(moved) - self.weights.log_psi(config[None])

        _, width, levels, hidden = self.weights.embedding.shape
        row_bytes = 4 * len(moves) * configs.shape[1] * (width * levels + hidden)
        rows = hardware().rows_that_fit(row_bytes, CPU_CACHE_BUDGET)
        return jnp.exp(map_chunks(jax.vmap(of_one), configs, rows).astype(float))

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        return self._swept if kind is Hops and times is None and self._has_kernels else None

    def _swept(self, sweep: Sweep, configs: Array) -> Draws:
        from ansatz.networks.local.kernels import swept

        after, made = swept(self.weights, configs, sweep)
        return Draws(after, self.evaluate(after).log_density, made / len(sweep.uniform))
