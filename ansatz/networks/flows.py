"""Wavefunctions that are normalising flows: a program draws x, and log ψ = ½ log p(x) follows."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ansatz.numerics.tracing import at_current_precision
from samplers import bijectors, log_prob, sample
from samplers.bijectors.base import Bijector
from samplers.distributions import Dirichlet, Normal, Uniform


class Flow(nn.Module):
    """A subclass writes `program`. Its state is normalised and positive, and sampled directly.

    The Laplacian needs transforms with three continuous derivatives and conditioners with two.
    """

    def program(self, key: Array, sites: int) -> PyTree:
        """Draw one configuration, of shape (sites,), through `samplers.sample`."""
        raise NotImplementedError(f"{type(self).__name__} must define program(self, key, sites).")

    def __call__(self, configs: Float[Array, "*batch sites"]) -> Float[Array, "*batch"]:
        sites = configs.shape[-1]
        if self.is_initializing():
            self.program(jax.random.key(0), sites)
        density = log_prob(self._bound_program(self.variables, sites))
        log_p = jax.vmap(lambda x: self._log_density(density, x))(configs.reshape(-1, sites))
        return log_p.reshape(configs.shape[:-1]) / 2

    @nn.nowrap
    def draw(self, variables: PyTree, key: Array, shape: tuple[int, int]) -> Array:
        """Independent samples of |ψ|², of shape (count, sites)."""
        program = self._bound_program(variables, shape[1])
        return jax.vmap(lambda key: self._config(program, key))(jax.random.split(key, shape[0]))

    @nn.nowrap
    def _bound_program(self, variables: PyTree, sites: int) -> Callable[[Array], PyTree]:
        variables = at_current_precision(variables)
        return lambda key: self.clone().apply(variables, key, sites, method="program")

    @nn.nowrap
    def _log_density(self, density: Callable[[PyTree], Array], config: Array) -> Array:
        return density(config)

    @nn.nowrap
    def _config(self, program: Callable[[Array], PyTree], key: Array) -> Array:
        return program(key)


def _check_sizes(module: nn.Module, **least: int) -> None:
    for name, bound in least.items():
        if not (isinstance(value := getattr(module, name), int) and value >= bound):
            raise ValueError(f"{name}={value!r} is not valid. Use a whole number from {bound}.")


def _masks(layers: int, length: int) -> list[np.ndarray]:
    """Split by each bit of the index in turn, both ways round, so that every pair interacts."""
    bits = max((length - 1).bit_length(), 1)
    return [((np.arange(length) >> (k // 2 % bits)) + k) % 2 == 1 for k in range(layers)]


def _conditioner(features: Array, hidden: int, shape: tuple[int, ...]) -> Array:
    """A smooth network that starts at zero, so that each layer starts as the identity."""
    features = jnp.append(features, 1.0)
    units = jnp.tanh(nn.Dense(hidden, use_bias=False, param_dtype=float)(features))
    last = nn.Dense(math.prod(shape), False, param_dtype=float, kernel_init=nn.initializers.zeros)
    return last(jnp.concatenate([features, units])).reshape(shape)


def _gaussian_map(module: nn.Module, z: Array) -> Array:
    """x = μ + L z, where L Lᵀ is a free positive-definite covariance."""
    zeros, sites = nn.initializers.zeros, len(z)
    free = module.param("covariance", zeros, (sites * (sites + 1) // 2,), float)
    factor = jnp.linalg.cholesky(bijectors.PositiveDefinite()(free))
    return module.param("mean", zeros, (sites,), float) + factor @ z


def _bending(log_slopes: Array) -> Bijector:
    """A monotone map of each entry, in closed form in the direction that the density needs."""
    bumps = log_slopes.shape[-1]
    centres = (jnp.arange(bumps) - (bumps - 1) / 2) * 6 / bumps
    return bijectors.Inverse(bijectors.Monotone(log_slopes, centres))


class GaussianFlow(Flow):
    """Any Gaussian, which is exact for harmonic oscillators."""

    @nn.compact
    def program(self, key: Array, sites: int) -> Array:
        return _gaussian_map(self, sample(key, Normal(), (sites,)))


class CouplingFlow(Flow):
    """Normal noise, then affine coupling `layers`, any linear map, and a monotone map of each site.

    hidden: units of each layer's conditioner.
    bumps: terms of each monotone map.
    """

    layers: int = 2
    hidden: int = 16
    bumps: int = 12

    def __post_init__(self) -> None:
        _check_sizes(self, layers=0, hidden=1, bumps=1)
        super().__post_init__()

    @nn.compact
    def program(self, key: Array, sites: int) -> Array:
        def affine(kept: Array) -> Bijector:
            log_scale, shift = _conditioner(jnp.tanh(kept / 2), self.hidden, (2, sites - len(kept)))
            return bijectors.Chain([bijectors.Scale(jnp.exp(log_scale)), bijectors.Shift(shift)])

        z = sample(key, Normal(), (sites,))
        for mask in _masks(self.layers if sites > 1 else 0, sites):
            z = bijectors.Coupling(affine, mask)(z)
        log_slopes = self.param("log_slopes", nn.initializers.zeros, (sites, self.bumps), float)
        return _gaussian_map(self, _bending(log_slopes)(z))


class CircleFlow(Flow):
    """Uniform angles, then coupling `layers` of circle maps that see sines and cosines.

    hidden: units of each layer's conditioner.
    harmonics: in the logarithm of each map's slope.
    """

    layers: int = 4
    hidden: int = 16
    harmonics: int = 2
    period: float = 2 * math.pi

    def __post_init__(self) -> None:
        _check_sizes(self, layers=1, hidden=1, harmonics=1)
        super().__post_init__()

    @nn.compact
    def program(self, key: Array, sites: int) -> Array:
        # Enough angles that exp of a few harmonics is resolved, so the slope is von Mises-like.
        grid = np.linspace(0, 2 * np.pi, 4 * self.harmonics + 3, endpoint=False)
        orders = np.arange(1, self.harmonics + 1)[:, None]
        waves = np.vstack([np.cos(orders * grid) / orders, np.sin(orders * grid) / orders])

        def bending(kept: Array) -> Bijector:
            features = jnp.concatenate([jnp.cos(kept), jnp.sin(kept)])
            series = _conditioner(features, self.hidden, (sites - len(kept), len(waves)))
            return bijectors.Inverse(bijectors.Circle(series @ waves.astype(series.dtype)))

        angles = sample(key, Uniform(-math.pi, math.pi), (sites,))
        for mask in reversed(_masks(self.layers, sites)):
            if not mask.all():
                angles = bijectors.Coupling(bending, mask)(angles)
        return angles

    @nn.nowrap
    def _log_density(self, density: Callable[[PyTree], Array], config: Array) -> Array:
        turns = config / self.period
        log_scale = len(config) * math.log(2 * math.pi / self.period)
        return density(2 * math.pi * (turns - jnp.round(turns))) + log_scale

    @nn.nowrap
    def _config(self, program: Callable[[Array], PyTree], key: Array) -> Array:
        return program(key) * self.period / (2 * math.pi)


class RingFlow(Flow):
    """Bosons on a ring, drawn as their gaps: a point of the simplex, bent by coupling `layers`.

    ψ vanishes as gap^`exponent` where two meet; the maps are bounded, and leave that power alone.
    Any particle may have been the first, so the density sums over the rotations of the gaps.
    """

    period: float = 2 * math.pi
    exponent: float = 1.0
    layers: int = 4
    hidden: int = 16
    bumps: int = 6

    def __post_init__(self) -> None:
        _check_sizes(self, layers=1, hidden=1, bumps=1)
        super().__post_init__()

    @nn.compact
    def program(self, key: Array, sites: int) -> Array:
        def bending(kept: Array) -> Bijector:
            shape = sites - 1 - len(kept), 1 + self.bumps
            outputs = _conditioner(jnp.tanh(kept / 2), self.hidden, shape)
            return bijectors.Chain([_bending(outputs[:, 1:]), bijectors.Shift(outputs[:, 0])])

        masks = [mask for mask in _masks(self.layers, sites - 1) if not mask.all()]
        couplings = [bijectors.Coupling(bending, mask) for mask in masks]
        flow = bijectors.Chain([bijectors.Inverse(bijectors.Simplex()), *couplings])
        gaps = sample(key, Dirichlet(jnp.full(sites, 2.0 * self.exponent + 1)))
        return bijectors.Simplex()(flow(gaps))

    @nn.nowrap
    def _log_density(self, density: Callable[[PyTree], Array], config: Array) -> Array:
        """p(x) = Σ over rotations of p(gaps) / (N! Lᴺ)."""
        sites, turns = len(config), jnp.sort(config / self.period % 1)
        gaps = jnp.diff(turns, append=turns[:1] + 1)
        rotations = gaps[np.add.outer(np.arange(sites), np.arange(sites)) % sites]
        log_volume = math.lgamma(sites + 1) + sites * math.log(self.period)
        return jax.nn.logsumexp(jax.vmap(density)(rotations)) - log_volume

    @nn.nowrap
    def _config(self, program: Callable[[Array], PyTree], key: Array) -> Array:
        gap_key, start_key, order_key = jax.random.split(key, 3)
        turns = jnp.cumsum(program(gap_key)) + jax.random.uniform(start_key, (), float)
        return self.period * jax.random.permutation(order_key, turns - jnp.round(turns))
