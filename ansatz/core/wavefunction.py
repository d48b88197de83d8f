"""A model bound to its variables: what the rest of the engine works on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, PyTree

from ansatz.core.model import Model
from ansatz.core.product import Product
from ansatz.core.projection import Projection
from ansatz.core.protocols import FastGram, FastUpdates, OnSites, Signed
from ansatz.core.wrappers import unwrap, with_sign_rule
from ansatz.numerics.any_network.rows import by_kernel
from ansatz.numerics.chunking import check_chunk_size, depends_on_batch, map_chunks
from ansatz.numerics.holomorphy import is_holomorphic
from ansatz.numerics.inspection import Shaped, pick_chunk_size, rows_like
from ansatz.numerics.pullback import is_inexact
from ansatz.numerics.sums import log_sum_and_shares
from ansatz.numerics.tracing import at_current_precision, fingerprint, with_private_constants
from samplers.support.pytree import pytree, static

OfBatch = Callable[["Wavefunction", Array], Array]


def _is_none(node: Any) -> bool:
    return node is None


@pytree
class Wavefunction:
    """log ψ(s) = network(params, s) + i Σⱼ φⱼ sⱼ / 2, for a model or its projection as the network.

    `params` and `constants` both have the shape of the model's variables, with None at the other's
    leaves. The sign rule φ is kept apart, so that a real network stays real in every derivative.
    The model never sees more than `model_rows` configurations at once, images included.
    """

    params: PyTree
    constants: PyTree
    model: Model = static()
    angles: tuple[float, ...] | None = static()
    projection: Projection | None = static()
    model_rows: int = static()

    @property
    def chunk_size(self) -> int:
        """How many configurations to give `network` at once."""
        passes = self.model.passes(self.projection) if self.projection else 1
        return max(self.model_rows // passes, 1)

    @property
    def fast_gram(self) -> FastGram | None:
        """The model's, which a projection does not inherit."""
        return None if self.projection else self.model.offering(FastGram)

    def __call__(self, configs: Array) -> Inexact[Array, " batch"]:
        """log ψ of any number of configurations, sign rule included."""
        return with_sign_rule(self.log_network(configs), self.angles, configs)

    @property
    def variables(self) -> PyTree:
        """The parameters and constants together, as the model's `init` returns them."""
        return jax.tree.map(
            lambda a, b: b if a is None else a, self.params, self.constants, is_leaf=_is_none
        )

    def without_fast_paths(self) -> "Wavefunction":
        return dataclasses.replace(self, model=self.model.without_fast_paths())

    def without_projection(self) -> "Wavefunction":
        return dataclasses.replace(self, projection=None)

    @property
    def factors(self) -> list["Wavefunction"]:
        """Those of a product, each with its own sign rule and projection. Otherwise none."""
        if not isinstance(self.model, Product):
            return []
        parts = zip(self.params, self.constants, self.model.parts, strict=True)
        factors = [Wavefunction(own, fixed, *part, self.model_rows) for own, fixed, part in parts]
        return factors if self.model.uses_fast_paths else [f.without_fast_paths() for f in factors]

    def with_params(self, params: PyTree) -> "Wavefunction":
        return dataclasses.replace(self, params=params)

    def network(self, params: PyTree, configs: Array) -> Inexact[Array, " batch"]:
        """The part of log ψ that depends on the parameters, for one chunk."""
        if self.projection is None:
            return self.unprojected(params, configs)
        of_all = self.model.all_images(self.with_params(params).variables, self.projection)
        return self.projection(functools.partial(self.unprojected, params), configs, of_all)

    def unprojected(self, params: PyTree, configs: Array) -> Inexact[Array, " batch"]:
        if self.projection and len(configs) > self.model_rows:
            return map_chunks(functools.partial(self.unprojected, params), configs, self.model_rows)
        variables = self.with_params(params).variables
        log_psi = with_private_constants(self.model.apply, variables, configs)
        expected = configs.shape[:1]
        if getattr(log_psi, "shape", None) != expected:
            came = f"shape {log_psi.shape}" if hasattr(log_psi, "shape") else type(log_psi).__name__
            raise ValueError(
                f"The model returned {came} for configurations of shape {configs.shape}, expected "
                f"an array of shape {expected}. Return one log ψ per row, such as x.sum(axis=-1) "
                "or x.squeeze(-1)."
            )
        if not is_inexact(log_psi):
            raise ValueError(
                f"The model returned dtype {log_psi.dtype}, expected real or complex floats. "
                "Return log ψ as a floating-point array."
            )
        return log_psi

    def log_network(self, configs: Array) -> Inexact[Array, " batch"]:
        """`network` at the current parameters, for any number of configurations."""
        return map_chunks(self._log_chunk, configs, self.chunk_size)

    def log_terms(self, configs: Array) -> Inexact[Array, "batch images"]:
        """The logarithm of each term of its projection, for one chunk."""
        assert self.projection is not None
        of_all = None
        if self.model.all_images(self.variables, self.projection):
            of_all = functools.partial(self._evaluated, _all_images)
        return self.projection.log_terms(self.without_projection().log_network, configs, of_all)

    def _log_chunk(self, configs: Array) -> Array:
        if self.projection:
            return log_sum_and_shares(self.log_terms(configs))[0]
        return self._evaluated(_network, configs)

    def suits_kernel(self, configs: Array) -> bool:
        """A model with fast updates has its own ways, and is seldom evaluated in full."""
        is_black_box = not any(each.offering(FastUpdates) for each in self.model.networks)
        return is_black_box and self.model.uses_fast_paths and not is_inexact(configs)

    def for_each_row(self, of_row: Callable[[Array], PyTree], configs: Array) -> PyTree:
        """`jax.vmap` of a function that runs the network, or its gradient."""
        found = by_kernel(of_row, configs) if self.suits_kernel(configs) else None
        return jax.vmap(of_row)(configs) if found is None else found

    def _evaluated(self, function: OfBatch, configs: Array) -> Array:
        return (
            _by_kernel_if_it_serves(function, self, configs)
            if self.suits_kernel(configs)
            else function(self, configs)
        )

    def network_dtype(self, configs: Shaped) -> np.dtype:
        return jax.eval_shape(Wavefunction.log_network, self, rows_like(configs, 1)).dtype

    def has_real_amplitudes(self, configs: Shaped) -> bool:
        """Whether the network is real, so that its log changes only by jumps of iπ."""
        if not jnp.issubdtype(self.network_dtype(configs), jnp.complexfloating):
            return True
        if self.projection:
            is_real = self.projection.is_real
            return is_real and self.without_projection().has_real_amplitudes(configs)
        if factors := self.factors:
            return all(f.angles is None and f.has_real_amplitudes(configs) for f in factors)
        signed = self.model.offering(Signed)
        return bool(signed and signed.has_real_amplitudes())

    def is_holomorphic(self, configs: Shaped) -> bool:
        """In its complex leaves."""
        return is_holomorphic(
            lambda params, psi, row: psi.network(params, row),
            self.params,
            self,
            rows_like(configs, 1),
        )


def bind(model: Any, variables: PyTree, configs: Array, chunk_size: int | None) -> Wavefunction:
    """Check a model against a batch of configurations, and bind it to its variables."""
    check_chunk_size(chunk_size)
    model, angles, projection = unwrap(model)
    per_site = {"angles in the sign rule": angles or (projection and projection.angles)}
    per_site["sites in each permutation"] = projection and tuple(projection.sites[0])
    for name, entries in per_site.items():
        if entries and len(entries) != configs.shape[-1]:
            raise ValueError(
                f"There are {len(entries)} {name}, expected one for each of the "
                f"{configs.shape[-1]} sites."
            )
    for factor in model.networks:
        if on_sites := factor.offering(OnSites):
            on_sites.check_configs(configs)
    if variables is None and model.holds_variables:
        variables = model.init(jax.random.key(0), configs[:1])
    if variables is None:
        raise ValueError("params is None, expected the model's parameters, as model.init returns.")
    # A weakly typed leaf, such as jnp.full(n, 0.1), would change its precision when updated.
    variables = jax.tree.map(jnp.asarray, at_current_precision(variables))
    variables = jax.tree.map(lambda x: x.astype(x.dtype) if is_inexact(x) else x, variables)
    params = model.trainable(variables)
    constants = jax.tree.map(
        lambda kept, leaf: leaf if kept is None else None, params, variables, is_leaf=_is_none
    )
    psi = Wavefunction(params, constants, model, angles, None, chunk_size or 1)

    def network(chunk: Array) -> Array:
        return psi.network(params, chunk)

    if chunk_size is None:
        rows = pick_chunk_size(network, configs, model.row_bytes(variables))
        psi = dataclasses.replace(psi, model_rows=rows)
    if model.is_built_in:
        return dataclasses.replace(psi, projection=projection)
    few = rows_like(configs, min(psi.chunk_size, 2))
    digest = fingerprint(_network, psi, few)
    psi = dataclasses.replace(psi, model=model.fingerprinted(digest))
    if psi.chunk_size > 1 and depends_on_batch(
        functools.partial(compiled_log_network, psi), configs, psi
    ):
        raise ValueError(
            "The model's log ψ of a configuration depends on the rest of the batch, so it is no "
            "wavefunction. Put batch normalisation and dropout in evaluation mode (model.eval() in "
            "NNX), and reduce over the last axes only."
        )
    return dataclasses.replace(psi, projection=projection)


def _network(psi: Wavefunction, configs: Array) -> Array:
    return psi.network(psi.params, configs)


def _all_images(psi: Wavefunction, configs: Array) -> Array:
    return psi.model.all_images(psi.variables, psi.projection)(configs)  # type: ignore[arg-type, misc]


@functools.partial(jax.jit, static_argnums=0)
def _by_kernel_if_it_serves(function: OfBatch, psi: Wavefunction, configs: Array) -> Array:
    found = by_kernel(lambda row: function(psi, row[None])[0], configs)
    return function(psi, configs) if found is None else found


compiled_log_network = jax.jit(Wavefunction.log_network)
