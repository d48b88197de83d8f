"""A network of two layers on each site, which sees only those near it, and a Jastrow factor."""

import dataclasses
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ansatz.networks.encoding import Table, check_configs, level_count
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import contract, dot
from samplers.mcmc.hops import Hops
from samplers.mcmc.metropolis import Draws, Sweep, WholeSweep
from samplers.mcmc.moves import Moves, level_index
from samplers.mcmc.targets import Evaluation, Reevaluating
from samplers.support.hardware import CPU_CACHE_BUDGET, hardware

# Factors on the parameters. With them, each kind changes the state about as much as the others.
MIXING_GAIN, READOUT_GAIN, PAIR_GAIN = 1 / 3, 0.25, 0.25
FIRST_BIAS = 0.3
# On those of one site or pair. At 1 they soak up the noise, and shared ones learn far more slowly.
OWN_GAIN = 0.25
BY_KIND = "biases", "readout", "on_site", "edges", "by_bonds"
# The level of a site is below the middle one, at it, or above.
SIDES = 3


class Surroundings(NamedTuple):
    """Which sites each one sees, and which share their weights.

    neighbours: a row for each site, from itself outwards. One past the last site is no site.
    nearest: how many of those the second layer sees.
    kinds: the number of each site's shared weights.
    classes: that of its own biases and readout, which take up edges and disorder.
    bonds: how much stronger the bond to each neighbour is than usual. Empty if none is.
    shells, pairs: for each two sites, the numbers of a Jastrow weight that all at their distance
        share, and of one of their own. Either may be empty, and 0 is no weight.
    patterns: further matrices of Jastrow weights, each with one factor. They and `shells` are for
        a cluster whose translations do not share the weights of `pairs`.
    """

    neighbours: Table
    nearest: int
    kinds: tuple[int, ...]
    classes: tuple[int, ...]
    bonds: tuple[tuple[float, ...], ...]
    shells: Table
    pairs: Table
    patterns: tuple[tuple[tuple[float, ...], ...], ...]

    @property
    def gains(self) -> Float[np.ndarray, "sites width gains"]:
        """Each input counts once as it is, and once more by any excess of its bond."""
        gains = [np.ones(np.shape(self.neighbours))] + [np.array(self.bonds)] * bool(self.bonds)
        return np.stack(gains, axis=-1).astype(np.float32)

    def parameter_shapes(self, levels: int, hidden: int) -> dict[str, tuple[int, ...]]:
        kinds, classes, width = max(self.kinds) + 1, max(self.classes) + 1, len(self.neighbours[0])
        has_edges = np.max(self.neighbours) == len(self.neighbours)
        inputs = min(levels - 1, 2) * self.gains.shape[-1]
        shapes = {
            "embedding": (kinds, width, min(levels, SIDES), inputs, hidden),
            "mixing": (kinds, self.nearest, hidden, hidden),
            "biases": (kinds, 2, hidden),
            "readout": (kinds, 2, hidden),
            "edges": (kinds * has_edges, width, hidden),
            "by_bonds": (kinds * bool(self.bonds), 2, width, hidden),
            "own": (classes * (classes > kinds), 2, hidden),
            "on_site": (kinds, levels),
            "own_on_site": (classes * (classes > kinds), levels),
            "shells": (int(np.max(self.shells, initial=0)),),
            "pairs": (int(np.max(self.pairs, initial=0)),),
            "patterns": (len(self.patterns),),
        }
        return {name: shape for name, shape in shapes.items() if math.prod(shape)}


class LocalNetwork(nn.Module):
    """log ψ = Σᵢ [aᵢ(nᵢ) + rᵢ · g(θᵢ) + r′ᵢ · g(φᵢ)] + ½ Σᵢⱼ vᵢⱼ (nᵢ − n̄)(nⱼ − n̄), for levels n.

    θᵢ = bᵢ + Σₖ wₖ(nᵢ, nⱼ) and φᵢ = b′ᵢ + Σₖ Wₖ g(θⱼ), where j is the k-th site that i sees, and
    g(x) = x + √(1 + x²) − 1. A weight w depends on which side of n̄ the level nᵢ lies, and is linear
    in nⱼ on either side. The readouts start at zero, so training begins from the product state
    of `with_product_state`.

    middle: n̄, counted from the lowest level.
    """

    surroundings: Surroundings
    spin: float
    middle: float
    hidden: int = 16

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Float[Array, "*batch"]:
        self.check_configs(configs)
        levels = level_count(self.spin)
        sizes = {
            "embedding": self._falling_off(),
            "mixing": (self.surroundings.nearest * self.hidden) ** -0.5 / MIXING_GAIN,
            "biases": FIRST_BIAS,
        }

        def first(key: Array, shape: tuple[int, ...], size: Any) -> Array:
            return np.float32(size) * jax.random.normal(key, shape, jnp.float32)

        params = {
            name: self.param(name, first, shape, sizes.get(name, 0))
            for name, shape in self.surroundings.parameter_shapes(levels, self.hidden).items()
        }
        reference = self.variable("reference", "logs", jnp.zeros, levels, jnp.float32).value
        rows = jnp.reshape(configs, (-1, configs.shape[-1]))
        return self._weights(params, reference).log_psi(rows).reshape(configs.shape[:-1])

    @nn.nowrap
    def _falling_off(self) -> np.ndarray:
        """Both the first size of an embedding and its gain, so that near sites count most."""
        slots = np.arange(len(self.surroundings.neighbours[0]), dtype=np.float32)
        return (1 + slots / 3)[:, None, None, None] ** -0.5

    @nn.nowrap
    def _weights(self, params: PyTree, reference: Array) -> "Weights":
        around, values = self.surroundings, np.arange(len(reference)) - np.float32(self.middle)
        neighbours, kinds = np.array(around.neighbours, np.int32), np.array(around.kinds, np.int32)
        shared = {name: _by_site(params[name], kinds) for name in BY_KIND if name in params}
        biases, readout, on_site = shared["biases"], shared["readout"], shared["on_site"]
        if "edges" in shared:
            is_missing = (neighbours == len(kinds))[..., None]
            biases = biases.at[:, 0].add((shared["edges"] * is_missing).sum(axis=1) / 2)
        if "by_bonds" in shared:
            biases += contract(
                "skwh,sw->skh", shared["by_bonds"], jnp.asarray(around.gains[..., 1])
            )
        if "own" in params:
            classes = np.array(around.classes, np.int32)
            biases = biases.at[:, 0].add(OWN_GAIN * params["own"][classes, 0])
            readout = readout.at[:, 1].add(OWN_GAIN * params["own"][classes, 1])
            on_site += OWN_GAIN * params["own_on_site"][classes]
        sides, inputs = _sides_and_inputs(values)
        return Weights(
            neighbours=neighbours,
            kinds=kinds,
            sides=sides,
            inputs=inputs,
            gains=around.gains,
            values=values.astype(np.float32),
            embedding=self._falling_off() * params["embedding"],
            mixing=MIXING_GAIN * params["mixing"],
            biases=biases,
            readout=READOUT_GAIN * readout,
            on_site=on_site + reference,
            pairs=PAIR_GAIN * self._jastrow(params),
        )

    @nn.nowrap
    def _jastrow(self, params: PyTree) -> Float[Array, "sites sites"]:
        def matrix(name: str, numbers: Table) -> Array:
            if not numbers:
                return jnp.zeros((len(around.kinds),) * 2, jnp.float32)
            return jnp.pad(params[name], (1, 0))[np.array(numbers, np.int32)]

        around = self.surroundings
        if not around.patterns:
            return matrix("pairs", around.pairs)
        patterns = contract(
            "p,pij->ij", params["patterns"], jnp.array(around.patterns, jnp.float32)
        )
        return patterns + matrix("shells", around.shells) + OWN_GAIN * matrix("pairs", around.pairs)

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, self.spin)
        if configs.shape[-1] != (sites := len(self.surroundings.kinds)):
            raise ValueError(
                f"The network has {sites} sites, and a configuration has {configs.shape[-1]}. "
                "Build the model for this Hamiltonian."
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
        """The variables for the state of one with fewer hidden units. No old unit sees the new."""
        if not isinstance(smaller, LocalNetwork) or smaller.clone(hidden=self.hidden) != self:
            return None
        if smaller.hidden > self.hidden:
            return None
        params = jax.tree.map(np.array, fresh["params"])
        params["mixing"][..., : smaller.hidden] = 0
        for name, old in variables["params"].items():
            params[name][tuple(map(slice, old.shape))] = old
        return {**variables, "params": params}


def _sides_and_inputs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each level: its side of the middle, one-hot, and its distance below and above that."""
    if len(values) == 2:
        return np.eye(2, dtype=np.float32), np.array([[-1], [1]], np.float32)
    sides = np.sign(values)[:, None] == [-1, 0, 1]
    inputs = np.maximum(np.outer(values, [-1, 1]), 0) / max(-values[0], 1)
    return sides.astype(np.float32), inputs.astype(np.float32)


def _by_site(array: Array, numbers: np.ndarray) -> Array:
    """The rows of these numbers. As a product, its gradient needs no scatter."""
    return contract("sk,k...->s...", np.eye(len(array), dtype=np.float32)[numbers], array)


def _activation(x: Array) -> Array:
    return x + jnp.sqrt(1 + x**2) - 1


class Weights(NamedTuple):
    """Those of the formula, with wₖ(n, m) = sides[n] · embedding[kind, k] · gains ⊗ inputs[m]."""

    neighbours: Int[np.ndarray, "sites width"]
    kinds: Int[np.ndarray, " sites"]
    sides: Float[np.ndarray, "levels sides"]
    inputs: Float[np.ndarray, "levels inputs"]
    gains: Float[np.ndarray, "sites width gains"]
    values: Float[np.ndarray, " levels"]
    embedding: Float[Array, "kinds width sides gains*inputs hidden"]
    mixing: Float[Array, "kinds nearest hidden hidden"]
    biases: Float[Array, "sites 2 hidden"]
    readout: Float[Array, "sites 2 hidden"]
    on_site: Float[Array, "sites levels"]
    pairs: Float[Array, "sites sites"]

    def log_psi(self, configs: Int[Array, "batch sites"]) -> Float[Array, " batch"]:
        levels, nearest = len(self.values), self.mixing.shape[1]
        own = jax.nn.one_hot(level_index(configs, levels), levels, dtype=self.pairs.dtype)
        seen = self._seen(dot(own, jnp.asarray(self.inputs)), self.neighbours.shape[1])
        seen = (self.gains[..., None] * seen[..., None, :]).reshape(*seen.shape[:-1], -1)
        gated = seen[:, :, :, None] * dot(own, jnp.asarray(self.sides))[:, :, None, :, None]
        first = _activation(self._by_kind(gated, self.embedding) + self.biases[:, 0])
        phi = self._by_kind(self._seen(first, nearest), self.mixing) + self.biases[:, 1]
        network = first * self.readout[:, 0] + _activation(phi) * self.readout[:, 1]
        x = dot(own, jnp.asarray(self.values))
        jastrow = (own * self.on_site).sum(axis=(1, 2)) + (dot(x, self.pairs) * x).sum(axis=1) / 2
        return network.sum(axis=(1, 2)) + jastrow

    def _seen(self, array: Array, width: int) -> Float[Array, "batch sites width channels"]:
        return jnp.pad(array, ((0, 0), (0, 1), (0, 0)))[:, self.neighbours[:, :width]]

    def _by_kind(self, inputs: Array, weights: Array) -> Float[Array, "batch sites hidden"]:
        """Each site's inputs times the weights of its kind."""
        inputs = inputs.reshape(*inputs.shape[:2], -1)
        weights = weights.reshape(len(weights), inputs.shape[-1], -1)
        if len(weights) == 1:
            return contract("bsx,xh->bsh", inputs, weights[0])
        members = [np.flatnonzero(self.kinds == kind) for kind in range(len(weights))]
        parts = [dot(inputs[:, sites], weights[kind]) for kind, sites in enumerate(members)]
        return jnp.concatenate(parts, axis=1)[:, np.argsort(np.concatenate(members))]


@dataclasses.dataclass(frozen=True, eq=False)
class LocalNetworkUpdates(Reevaluating):
    """On a CPU, kernels change only the sites near a move. A GPU takes whole matrix products."""

    weights: Weights

    @property
    def _has_kernels(self) -> bool:
        return self.weights.embedding.dtype == jnp.float32 and can_call_kernels()

    def evaluate(self, configs: Array) -> Evaluation:
        if self._has_kernels:
            from ansatz.networks.local.kernels import logs  # Numba is slow to import.

            return Evaluation(2 * logs(self.weights, configs))
        return Evaluation(2 * self.weights.log_psi(configs))

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        if self._has_kernels:
            from ansatz.networks.local.kernels import log_ratios

            return jnp.exp(log_ratios(self.weights, configs, moves, wanted))

        def of_one(config: Array) -> Array:
            rows = jnp.broadcast_to(config, (len(moves), len(config)))
            moved = moves.change(rows, jnp.arange(len(moves))).apply(rows)
            return self.weights.log_psi(moved) - self.weights.log_psi(config[None])

        inputs = self.weights.embedding[0, ..., 0].size + self.weights.mixing[0, ..., 0].size
        row_bytes = 4 * len(moves) * configs.shape[1] * inputs
        rows = hardware().rows_that_fit(row_bytes, CPU_CACHE_BUDGET)
        return jnp.exp(map_chunks(jax.vmap(of_one), configs, rows).astype(float))

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        is_served = kind in (Moves, Hops) and times is None and self._has_kernels
        return self._swept if is_served else None

    def _swept(self, sweep: Sweep, configs: Array) -> Draws:
        from ansatz.networks.local.kernels import swept

        after, made = swept(self.weights, configs, sweep)
        return Draws(after, self.evaluate(after).log_density, made / len(sweep.uniform))
