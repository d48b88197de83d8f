"""Metropolis–Hastings chains of real vectors, with Gaussian or Langevin proposals."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from samplers.mcmc.metropolis import Draws, Kernel, accepts, folded
from samplers.mcmc.targets import Target, choose
from samplers.support.pytree import pytree, static

LONGEST_DRIFT = 2.0


class _Point(NamedTuple):
    configs: Float[Array, "chains sites"]
    log_density: Float[Array, " chains"]
    drift: Float[Array, "chains sites"]


@pytree
class Diffusion(Kernel):
    """Propose x′ = x + σ (ξ + d(x)) with ξ standard normal, `sweep_size` times a sweep.

    For Gaussian moves d = 0. For Langevin ones d = σ ∇ log pᵝ / 2, limited entry by entry, since an
    unlimited one overshoots next to a node and leaves the chain stuck there.

    period: keep each coordinate within ±period/2.
    """

    step_size: float | Array
    period: float | None
    langevin: bool = static()
    sweep_size: int = static()

    @property
    def proposals(self) -> int:
        return self.sweep_size

    def with_stride(self, stride: Array) -> "Diffusion":
        return dataclasses.replace(self, step_size=stride * self.step_size)

    def tuned_stride(self, stride: Array, acceptance: Array) -> Array:
        # Near the optimum for many dimensions, and on the safe side of it.
        best_acceptance = 0.6 if self.langevin else 0.35
        return stride * jnp.exp(acceptance - best_acceptance)

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        def at(configs: Array) -> _Point:
            if self.period is not None:
                configs = configs - self.period * jnp.round(configs / self.period)
            if not self.langevin:
                return _Point(configs, target.evaluate(configs).log_density, 0 * configs)
            log_density, pullback = jax.vjp(lambda x: target.evaluate(x).log_density, configs)
            drift = self.step_size * beta / 2 * pullback(jnp.ones_like(log_density))[0]
            drift = jnp.clip(jnp.nan_to_num(drift), -LONGEST_DRIFT, LONGEST_DRIFT)
            return _Point(configs, log_density, drift.astype(configs.dtype))

        def draw(key: Array) -> tuple[Array, Array]:
            noise_key, accept_key = jax.random.split(key)
            noise = jax.random.normal(noise_key, configs.shape[1:], configs.dtype)
            return noise, jax.random.uniform(accept_key, (), configs.dtype)

        def step(point: _Point, number: Array) -> tuple[_Point, Array]:
            noise, uniform = jax.vmap(draw)(folded(keys, number))
            jump = self.step_size * (noise + point.drift)
            trial = at(point.configs + jump.astype(configs.dtype))
            hastings = (noise**2 - (noise + point.drift + trial.drift) ** 2).sum(axis=-1) / 2
            log_ratio = beta * (trial.log_density - point.log_density) + hastings
            accepted = accepts(point.log_density, log_ratio, uniform)
            return choose(accepted, trial, point), accepted

        point, accepted = jax.lax.scan(step, at(configs), jnp.arange(self.sweep_size))
        return Draws(point.configs, point.log_density, accepted.mean(axis=0, dtype=jnp.float32))
