"""Fast updates of a projected restricted Boltzmann machine: one machine for each image."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from ansatz.core.projection import Projection
from ansatz.networks.encoding import config_features
from ansatz.networks.machines.by_kernel import Machines, has_kernels, serves
from ansatz.networks.machines.updates import RBMUpdates, feature_step
from ansatz.numerics.hyperbolic import Parts, cosh_product, has_imaginary, parts, unit
from ansatz.numerics.products import dot
from samplers.mcmc.metropolis import WholeSweep
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Reevaluating
from samplers.support.hardware import hardware


@dataclasses.dataclass(frozen=True, eq=False)
class ProjectedRBMUpdates(Reevaluating):
    """The `LocalUpdates` of ψ = Σ_g exp(c_g + a_g·x) Πⱼ cosh (x W_g + b)ⱼ.

    Images run along the last axis, over which the arithmetic vectorises.
    """

    weights: Inexact[Array, "visible hidden images"]
    hidden_bias: Inexact[Array, " hidden"]
    visible_bias: Inexact[Array, "visible images"]
    log_coefficients: Inexact[Array, " images"]
    levels: int
    split: tuple[Parts, Parts] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        # Here, or a GPU would split the weights anew at every proposal.
        object.__setattr__(self, "split", (parts(self.visible_bias), parts(self.weights)))

    @classmethod
    def of(cls, machine: RBMUpdates, projection: Projection) -> "ProjectedRBMUpdates":
        """Permuting the rows of the weights is the same as permuting the sites."""
        per_site, real_dtype = machine.levels - 1, machine.weights.real.dtype
        sources = np.argsort(projection.sites, axis=1).T[:, None]
        features = np.arange(per_site)[:, None]
        rows = (sources * per_site + features).reshape(-1, len(projection)).astype(np.int32)
        # Feature n is a polynomial of degree n + 1, with that parity.
        signs = np.tile(projection.signs ** (features + 1), (len(sources), 1)).astype(real_dtype)
        bias = machine.visible_bias
        if projection.angles is not None:
            bias += (
                0.5j * per_site * np.kron(projection.angles, features.T[0] == 0).astype(real_dtype)
            )
        return cls(
            machine.weights[rows].swapaxes(1, 2) * signs[:, None],
            machine.hidden_bias,
            bias[rows] * signs,
            jnp.asarray(projection.log_coefficients(real_dtype)),
            machine.levels,
        )

    def _cache(self, configs: Array) -> tuple[Parts, Parts]:
        """The exponents c + a·x, and θ."""
        x = config_features(configs, self.levels, self.weights.dtype)
        theta = (
            jnp.tensordot(x, weights, 1, precision="highest") + bias[:, None]
            for weights, bias in zip(parts(self.weights), parts(self.hidden_bias), strict=True)
        )
        return parts(dot(x, self.visible_bias) + self.log_coefficients), tuple(theta)

    def evaluate(self, configs: Array) -> Evaluation:
        return _evaluation(*self._cache(configs))

    def reevaluate(self, before: Evaluation, change: Change, moved: Array) -> Evaluation:
        def updated(cached: Parts, weights: Parts) -> Parts:
            steps = [feature_step(part, change, self.levels) for part in weights]
            return (*map(jnp.add, cached, steps), *cached[len(steps) :])

        return _evaluation(*map(updated, before.cache, self.split))

    def _shares(self, configs: Array) -> tuple[Array, Inexact[Array, "batch images"]]:
        """log |ψ|², and each machine's part of ψ."""
        largest, terms = _terms(*self._cache(configs))
        terms = terms.astype(jnp.promote_types(terms.dtype, jax.dtypes.canonicalize_dtype(float)))
        total = terms.sum(axis=1)
        return 2 * (largest + jnp.log(abs(total)).astype(largest.dtype)), terms / total[:, None]

    def _machines(self) -> Machines:
        weights = self.weights.swapaxes(1, 2)
        return Machines(weights, self.hidden_bias, self.visible_bias, self._shares, self.levels)

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        is_served = kind is Moves and times is None and has_kernels(self.weights, self.levels)
        return self._machines().swept if is_served else None

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        if has_kernels(self.weights, self.levels) and serves(moves):
            safely = functools.partial(self._summed, RBMUpdates.ratios_in_logs, configs, moves)
            return self._machines().ratios(configs, moves, wanted, safely)
        return self._summed(functools.partial(RBMUpdates.ratios, wanted=wanted), configs, moves)

    def _summed(self, ratios_of: Callable[..., Array], configs: Array, moves: Moves) -> Array:
        """The machines' own ratios, each weighted by its share of ψ."""
        shares = self._shares(configs)[1]

        def add(total: Array, image: tuple[Array, Array, Array]) -> tuple[Array, None]:
            weights, visible_bias, share = image
            machine = RBMUpdates(weights, self.hidden_bias, visible_bias, self.levels)
            return total + share[:, None] * ratios_of(machine, configs, moves), None

        images = jnp.moveaxis(self.weights, -1, 0), self.visible_bias.T, shares.T
        return jax.lax.scan(add, jnp.zeros((len(configs), len(moves)), shares.dtype), images)[0]


def _terms(linear: Parts, theta: Parts) -> tuple[Array, Inexact[Array, "batch images"]]:
    """The logarithm of the largest term's modulus, and every term divided by that modulus."""
    log_modulus, phase = cosh_product(theta)
    log_modulus += linear[0]
    largest = log_modulus.max(axis=1)
    terms = jnp.exp(log_modulus - largest[:, None]) * phase
    if has_imaginary(linear):
        terms = terms * unit(linear[1])
    return largest, terms


def _evaluation(linear: Parts, theta: Parts) -> Evaluation:
    largest, terms = _terms(linear, theta)
    total = hardware().apart(terms).sum(axis=1)
    return Evaluation(2 * (largest + jnp.log(abs(total))), (linear, theta))
