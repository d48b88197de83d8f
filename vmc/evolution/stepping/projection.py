"""Bringing a model closer to a target state, by Gauss–Newton steps on their infidelity.

That is the natural gradient of the infidelity, at the rate that would close the gap in one step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.geometry.solver import least_squares
from ansatz.numerics.centring import centred
from vmc.evolution.stepping.samples import Geometry, Reweighted, Samples, norm
from vmc.operators.protocol import LocalEstimator
from vmc.support.devices import on_mesh

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-2, 1e-4, 1e6
SMALLEST_SHIFT = 1e-12
# Far from the target, a long step gains most by collapsing onto a few configurations.
CAUTION = 0.1


class Goal(NamedTuple):
    """That (1 + iτ (H − E)) ψ be parallel to a target φ. With no estimator, that ψ itself be.

    logs: log φ at the samples.
    """

    logs: Complex[Array, " samples"]
    estimator: LocalEstimator | None = None
    tau: float | Array = 0.0
    energy: float | Array = 0.0

    def mismatch(self, reweighted: Reweighted) -> tuple[Array, Array]:
        """The change of log ψ that would meet the goal to first order, and the infidelity."""
        logs = self.logs - reweighted.logs
        target = jnp.exp(logs - jnp.max(logs.real + jnp.log(reweighted.weights) / 2))
        target = jnp.where(reweighted.weights > 0, target, 0)
        own = 1 + 1j * self.tau * (reweighted.energies - self.energy)
        target, own = (each / norm(each, reweighted.weights) for each in (target, own))
        overlap = reweighted.weights @ (own.conj() * target)
        # As a length, so that a small infidelity keeps its digits and has a small variance.
        apart = (target - overlap * own) * jnp.exp(-1j * jnp.angle(overlap))
        return centred(apart, reweighted.weights), norm(apart, reweighted.weights) ** 2


@on_mesh
def infidelity(geometry: Geometry, psi: Wavefunction, samples: Samples, goal: Goal) -> Array:
    return goal.mismatch(geometry.reweighted(psi, samples, goal.estimator))[1]


@on_mesh
def _gauss_newton(
    geometry: Geometry, psi: Wavefunction, samples: Samples, goal: Goal, damping: Array
) -> tuple[PyTree, Float[Array, ""]]:
    reweighted = geometry.reweighted(psi, samples, goal.estimator)
    change, before = goal.mismatch(reweighted)
    shift = jnp.maximum(jnp.maximum(damping, CAUTION * before) * before, SMALLEST_SHIFT)
    tensor = geometry.tensor(psi, samples, reweighted.weights)
    step = least_squares(tensor, change, shift, geometry.space)
    return jax.tree.map(jnp.add, psi.params, step.tangent), before


class Closer(NamedTuple):
    """A state, the infidelity on the samples before and after it moved, and the next damping."""

    psi: Wavefunction
    before: float
    after: float
    damping: float


def closer(
    geometry: Geometry, psi: Wavefunction, samples: Samples, goal: Goal, damping: float
) -> Closer:
    """One step of Levenberg and Marquardt. One that does not help is not taken."""
    params, found = _gauss_newton(geometry, psi, samples, goal, np.float64(damping))
    moved = psi.with_params(params)
    before, after = float(found), float(infidelity(geometry, moved, samples, goal))
    if after < before:
        return Closer(moved, before, after, max(damping / 3, LEAST_DAMPING))
    return Closer(psi, before, before, min(10 * damping, MOST_DAMPING))
