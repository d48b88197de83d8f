"""The fast paths of a user's own model, checked against its plain log ψ.

A wrong one would bias the energy with no sign of trouble. Fresh parameters can hide that, so a run
checks them again on the trained ones.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.own_updates import MalformedUpdatesError
from ansatz.core.updates import has_own_updates, is_summed_by_image, local_updates, updates_name
from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.tensor import GeometricTensor
from samplers.mcmc.metropolis import Kernel
from samplers.mcmc.moves import Change
from samplers.mcmc.targets import Evaluation, Proposal, Target
from vmc.engine.step import StepPlan
from vmc.operators.protocol import LocalEstimator
from vmc.sampling.settings import Sampling

PROBED_CONFIGS, CHECKED_CONFIGS = 256, 16
# In roundings of the network's own precision, of which sums over many units gather thousands.
TOLERANCE = 10_000
LARGEST_TOLERANCE, SMALLEST_TOLERANCE = 1e-3, 1e-8


def own_fast_path_fault(
    psi: Wavefunction, configs: Array, plan: StepPlan, sampling: Sampling
) -> str | None:
    """A message if a fast path that the step would use disagrees with the plain one."""
    if not psi.model.own_fast_paths:
        return None
    psi = jax.device_get(psi)
    configs = jnp.asarray(_likeliest(psi, np.asarray(configs)))
    try:
        gaps = _gaps(psi, configs, plan, sampling)
    except MalformedUpdatesError as error:
        return str(error)

    rounding = float(np.finfo(psi.network_dtype(configs)).eps)
    tolerance = np.clip(TOLERANCE * rounding, SMALLEST_TOLERANCE, LARGEST_TOLERANCE)
    for name, gap in gaps.items():
        if not gap <= tolerance:
            return (
                f"{psi.model.name}.{name} differs from what the model's own log ψ gives, by "
                f"{float(gap):.1e} where rounding allows {tolerance:.0e}. Correct that method, or "
                "remove it to use the plain path."
            )
    return None


def _gaps(
    psi: Wavefunction, configs: Array, plan: StepPlan, sampling: Sampling
) -> dict[str, Array]:
    """How far each method that the step would use lies from the plain path, by its name."""
    gaps = {}
    if has_own_updates(psi):
        name, estimator = f"{updates_name(psi)}(...)", jax.device_get(plan.estimator)
        if sampling.chain:
            at_start, on_the_way = _gaps_along_chains(psi, configs, sampling.chain.kernel)
            gaps[f"{name}.evaluate"] = at_start
            # A stale cache shows only in the next ratio, so these two cannot be told apart.
            gaps[f"{name}.ratio or commit"] = on_the_way
        gaps[f"{name}.ratios"] = _gap_in_energies(psi, configs, estimator)
    if "gram" in psi.model.own_fast_paths and psi.fast_gram and len(configs) > 1:
        gaps["gram"] = _gap_in_gram_matrix(psi, configs)
    return gaps


def _likeliest(psi: Wavefunction, configs: np.ndarray) -> np.ndarray:
    """A few configurations, far from the zeros of ψ, where both paths are all rounding."""
    probed = configs[:: math.ceil(len(configs) / PROBED_CONFIGS)]
    order = np.argsort(-np.asarray(log_amplitudes(psi, probed)).real)
    return probed[order[: min(CHECKED_CONFIGS, math.ceil(len(probed) / 2))]]


def _relative_gap(fast: Array, plain: Array) -> Array:
    return abs(fast - plain).max() / jnp.maximum(abs(plain).max(), jnp.finfo(plain.dtype).tiny)


@jax.jit
def _gap_in_energies(psi: Wavefunction, configs: Array, estimator: LocalEstimator) -> Array:
    return _relative_gap(estimator(psi, configs), estimator(psi.without_fast_paths(), configs))


@jax.jit
def _gap_in_gram_matrix(psi: Wavefunction, configs: Array) -> Array:
    weights = jnp.full(len(configs), 1 / len(configs), float)
    coordinates = Coordinates.of(psi, configs)
    fast, plain = (
        GeometricTensor(each, configs, weights, None, coordinates, len(configs)).gram()
        for each in (psi, psi.without_fast_paths())
    )
    return _relative_gap(fast, plain) if fast.shape == plain.shape else jnp.array(jnp.inf)


@jax.jit
def _gaps_along_chains(psi: Wavefunction, configs: Array, kernel: Kernel) -> tuple[Array, Array]:
    psi = psi.without_projection() if is_summed_by_image(psi) else psi
    fast, plain = (local_updates(x, kernel.widest_move) for x in (psi, psi.without_fast_paths()))
    both = _SideBySide(fast, plain)
    keys = jax.random.split(jax.random.key(0), len(configs))
    at_start, swept = both.evaluate(configs), kernel.sweep(keys, both, configs, 1.0)
    return at_start.log_density.max(), swept.log_density.max()


@dataclasses.dataclass(frozen=True)
class _SideBySide:
    """A `Target` that walks as the plain one does, and carries the fast one along.

    A sweep hands back only the log-density, so in its place stands the largest gap so far.
    """

    fast: Target
    plain: Target

    def evaluate(self, configs: Array) -> Evaluation:
        fast, plain = self.fast.evaluate(configs), self.plain.evaluate(configs)
        return Evaluation(_log_gap(fast.log_density, plain.log_density, plain), (fast, plain))

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        fast = self.fast.ratio(before.cache[0], change, moved)
        plain = self.plain.ratio(before.cache[1], change, moved)
        return Proposal(plain.log_ratio, (fast, plain))

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        fast_proposal, plain_proposal = proposal.pending
        fast = self.fast.commit(before.cache[0], fast_proposal, accepted)
        plain = self.plain.commit(before.cache[1], plain_proposal, accepted)
        # Only the chance of acceptance matters, and an unlikely move's ratio has few digits.
        fast_chance, chance = (jnp.exp(jnp.minimum(p.log_ratio, 0)) for p in proposal.pending)
        gap = jnp.maximum(
            _log_gap(fast_chance, chance, plain),
            _log_gap(fast.log_density, plain.log_density, plain),
        )
        return Evaluation(jnp.maximum(before.log_density, gap), (fast, plain))


def _log_gap(fast: Array, plain: Array, at: Evaluation) -> Array:
    """The distance between two numbers, over the growth of rounding with the size of log |ψ|²."""
    gap = abs(fast - plain) / jnp.sqrt(1 + abs(at.log_density))
    return jnp.where(jnp.isfinite(at.log_density), gap, 0).astype(float)
