"""Restricted Boltzmann machines, plain and translation-invariant."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int, PyTree

from ansatz.core.projection import Projection
from ansatz.networks.encoding import (
    Spins,
    Table,
    check_configs,
    check_parameter_dtype,
    check_site_table,
    config_features,
    fields_for,
    level_count,
    site_features,
)
from ansatz.networks.machines.projected import ProjectedRBMUpdates
from ansatz.networks.machines.updates import RBMUpdates
from ansatz.numerics.hyperbolic import log_cosh_sum, tanh
from ansatz.numerics.products import dot, row_products

NODE_SCALE = 4
FEW_SAMPLES = 2
# Of log ψ, between the translations that a larger cell gives up. Exact copies of a filter would
# get the same gradient, and never part.
SPLIT_SPREAD = 0.02
# Of their random size, the weights of hidden units that join a trained machine.
FAINT, FAINT_WITH_ANCHOR = 0.3, 0.02


class RBM(nn.Module):
    """log ψ(s) = a·x + Σⱼ log cosh θⱼ, with θ = x W + b and x the features of s (s for spin ½).

    alpha: hidden units per site.
    dtype: of the parameters. A real machine is positive; a complex one is holomorphic.
    bias: whether a and b exist. Without them a spin-½ machine is even under s → −s.
    init_scale: the initial weights have standard deviation `init_scale / √len(x)`.
    anchor: for spin ½, hidden unit j starts with this weight on site j mod N. That leaves ψ flat,
        makes it linear in the other weights, and seeds local filters, which large lattices find
        slowly. Higher spins get none, as it would favour large |m|.
    nodes: this many hidden units start at b = iπ/2 with small real weights, as i sinh(x·w). That
        is Feynman's single mode, and gives the changes of sign that an excited state needs.
    """

    alpha: float = 2
    dtype: Any = jnp.float32
    bias: bool = True
    spin: Spins = 0.5
    init_scale: float = 0.1
    anchor: float = 0.8
    nodes: int = 0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.alpha) and self.alpha > 0):
            raise ValueError(f"alpha={self.alpha!r} gives no hidden units. Use a positive number.")
        check_parameter_dtype(self.dtype)
        level_count(self.spin)
        if self.nodes and not (self.bias and jnp.issubdtype(self.dtype, jnp.complexfloating)):
            raise ValueError(
                f"nodes={self.nodes} needs biases and a complex dtype. Use those, or nodes=0."
            )
        super().__post_init__()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        sites, levels = configs.shape[-1], level_count(self.spin)
        hidden = max(round(self.alpha * sites), 1)
        params = self._parameters(sites, hidden, np.arange(sites))
        return _machine(params, levels).log_psi(jnp.asarray(configs))

    @nn.nowrap
    def _parameters(self, sites: int, hidden: int, distinct: np.ndarray) -> dict[str, Array]:
        """distinct: one site of each kind, which has its own biases and takes anchors in turn."""
        per_site = level_count(self.spin) - 1
        visible = sites * per_site
        normal = nn.initializers.normal(self.init_scale / math.sqrt(visible))

        def anchored(key: Array) -> Array:
            units, weights = jnp.arange(hidden), normal(key, (visible, hidden), self.dtype)
            anchor = self.anchor if self.spin == 0.5 else 0
            anchored = weights.at[jnp.resize(distinct, (hidden,)), units].add(anchor)
            return jnp.where(units < self.nodes, NODE_SCALE * weights.real, anchored)

        def shifted(key: Array) -> Array:
            biases = normal(key, (hidden,), self.dtype)
            return biases.at[: self.nodes].set(0.5j * math.pi) if self.nodes else biases

        params = {"weights": self.param("weights", anchored)}
        if self.bias:
            zeros, shape = nn.initializers.zeros, (len(distinct) * per_site,)
            params["hidden_bias"] = self.param("hidden_bias", shifted)
            params["visible_bias"] = self.param("visible_bias", zeros, shape, self.dtype)
        return params

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, self.spin)

    @nn.nowrap
    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> bool:
        even = not self.bias and self.spin == 0.5
        return (even or not flip) and bool((np.diff(permutation) == 1).all())

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> RBMUpdates:
        return _machine(variables["params"], level_count(self.spin))

    @nn.nowrap
    def projected_updates(self, variables: PyTree, projection: Projection) -> ProjectedRBMUpdates:
        return ProjectedRBMUpdates.of(self.local_updates(variables), projection)

    @nn.nowrap
    def near_product_state(self, variables: PyTree, log_amplitudes: np.ndarray) -> PyTree:
        """Fresh variables, times a product state. Without biases, plus its inverse under s → −s."""
        params, fields = dict(variables["params"]), fields_for(log_amplitudes).astype(self.dtype)
        if self.bias:
            params["visible_bias"] = fields
        else:
            params["weights"] = params["weights"].at[:, 0].set(fields)
        return {"params": params}

    @nn.nowrap
    def grown_from(self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int) -> Any:
        """The variables for nearly the same state as one with fewer hidden units."""
        if not (isinstance(smaller, RBM) and smaller.clone(alpha=self.alpha) == self):
            return None
        old, new = jax.device_get([variables["params"], fresh["params"]])
        units, weights = old["weights"].shape[1], new["weights"]
        if units > weights.shape[1]:
            return None
        # An anchor alone leaves ψ flat. With none, a unit is of second order in its weights.
        has_anchors = self.spin == 0.5 and self.anchor
        is_anchor = abs(weights) == abs(weights).max(axis=0)
        faint = FAINT_WITH_ANCHOR if has_anchors else FAINT
        weights = np.where(is_anchor & bool(has_anchors), weights, faint * weights)
        grown = old | {"weights": np.hstack([old["weights"], weights[:, units:]])}
        if self.bias:
            grown["hidden_bias"] = np.append(old["hidden_bias"], faint * new["hidden_bias"][units:])
        return {"params": grown}

    @nn.nowrap
    def gram(self, variables: PyTree, left: Array, right: Array, real_dtype: Any) -> Array:
        """O(left) O(right)† with no Jacobian: (x·x′ + 1)(t·t̄′) + x·x′, where t = tanh θ."""
        machine = self.local_updates(variables)
        x, y = (config_features(configs, machine.levels, real_dtype) for configs in (left, right))
        dtype = jnp.promote_types(machine.weights.dtype, real_dtype)
        t, u = (tanh(machine.theta(configs)).astype(dtype) for configs in (left, right))
        u = t if left is right else u  # That halves the product.
        overlap, hidden = jax.lax.optimization_barrier((row_products(x, y), row_products(t, u)))
        return (overlap + 1) * hidden + overlap if self.bias else overlap * hidden


class SymmetricRBM(RBM):
    """An RBM whose hidden units are copies of a few filters, one copy for each translation.

    translations: a row for each, which says where every site goes. Sites are numbered cell by cell.
    taps: a row for each copy, which says which entry of the filter each site meets. They are the
        translations by default. A filter with more entries than sites sticks out past open edges.
    """

    translations: Table = ()
    taps: Table = ()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        per_site, sites = level_count(self.spin) - 1, configs.shape[-1]
        taps, distinct = self._taps(), self._distinct_sites()
        filters = max(round(self.alpha * len(distinct)), 1)
        params = self._parameters(taps.max() + 1, filters, distinct)
        if configs.size > FEW_SAMPLES * sites:
            return self.local_updates({"params": params}).log_psi(jnp.asarray(configs))
        # Copying the sites and not the filters keeps one sample's gradient as small as the filters.
        x = site_features(jnp.asarray(configs), per_site + 1, self.dtype)
        sources = np.full((len(taps), taps.max() + 1), sites, np.int32)
        np.put_along_axis(sources, taps, np.arange(sites), axis=1)
        images = jnp.take(x, sources, axis=-2, fill_value=0)
        theta = dot(images.reshape(*images.shape[:-2], -1), params["weights"])
        linear: Any = 0
        if self.bias:
            theta += params["hidden_bias"]
            linear = (x * self._visible_biases(params)).sum(axis=(-2, -1))
        return linear + log_cosh_sum(theta.reshape(*theta.shape[:-2], -1))

    @nn.nowrap
    def _visible_biases(self, params: dict[str, Array]) -> Inexact[Array, "sites features"]:
        by_orbit = params["visible_bias"].reshape(-1, level_count(self.spin) - 1)
        return by_orbit[self._orbits().astype(np.int32)]

    @nn.nowrap
    def _orbits(self) -> np.ndarray:
        return np.unique(self._taps().min(axis=0), return_inverse=True)[1]

    @nn.nowrap
    def _distinct_sites(self) -> np.ndarray:
        return np.unique(self._orbits(), return_index=True)[1]

    @nn.nowrap
    def _taps(self) -> np.ndarray:
        return np.array(self.taps or self.translations, np.int32)

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_site_table(
            "translations", self.translations, np.shape(self.translations)[-1], configs
        )
        check_configs(configs, self.spin)

    @nn.nowrap
    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> bool:
        even = not self.bias and self.spin == 0.5
        return (even or not flip) and tuple(permutation.tolist()) in self.translations

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> RBMUpdates:
        params, taps = variables["params"], self._taps()
        filters = params["weights"].shape[1]
        # Filter by filter: a run of units that all lean on one site could overflow its product.
        copies = params["weights"].reshape(taps.max() + 1, -1, filters)[taps.T]
        shared = {"weights": copies.transpose(0, 2, 3, 1).reshape(-1, filters * len(taps))}
        if self.bias:
            shared["visible_bias"] = self._visible_biases(params).ravel()
            shared["hidden_bias"] = jnp.repeat(params["hidden_bias"], len(taps))
        return _machine(shared, level_count(self.spin))

    @nn.nowrap
    def grown_from(self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int) -> Any:
        """The variables for nearly the same state as one with a smaller cell too, or real."""
        if wider := RBM.grown_from(self, smaller, variables, fresh, sites):
            return wider
        if not isinstance(smaller, SymmetricRBM) or smaller.bias != self.bias:
            return None
        if self.taps or smaller.taps:
            return None
        theirs, ours = np.array(smaller.translations), np.array(self.translations)
        params, shape = jax.device_get(variables["params"]), fresh["params"]["weights"].shape
        # One of the translations that take site 0 to each of our orbits.
        shifts = theirs[np.unique(self._orbits()[theirs[:, 0]], return_index=True)[1]]
        filters = params["weights"].shape[1]
        is_subgroup = set(self.translations) <= set(smaller.translations)
        if not is_subgroup or shape != (len(params["weights"]), len(shifts) * filters):
            return None
        copies = np.concatenate(params["weights"].reshape(sites, -1, filters)[shifts], axis=-1)
        noise = np.random.default_rng(0).normal(size=shape) / math.sqrt(copies.size * len(ours))
        grown = {"weights": copies.reshape(shape) + SPLIT_SPREAD * noise}
        if self.bias:
            grown["hidden_bias"] = np.tile(params["hidden_bias"], len(shifts))
            grown["visible_bias"] = smaller._visible_biases(params)[self._distinct_sites()].ravel()
        return {"params": grown}


def _machine(params: dict[str, Array], levels: int) -> RBMUpdates:
    dtype = jnp.result_type(*params.values())  # A user's own parameters may mix several.
    params = {name: jnp.asarray(array, dtype) for name, array in params.items()}
    weights = params["weights"]
    hidden_bias = params.get("hidden_bias", jnp.zeros_like(weights[0]))
    visible_bias = params.get("visible_bias", jnp.zeros_like(weights[:, 0]))
    return RBMUpdates(weights, hidden_bias, visible_bias, levels)
