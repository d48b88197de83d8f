"""A step of the time-dependent variational principle.

The parameters move at the velocity v for which (O − ⟨O⟩)·v best fits −i (E_loc − ⟨E⟩). That is
McLachlan's form, which holds alike for real and for complex parameters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.geometry.solver import filtered_least_squares
from ansatz.numerics.centring import centred
from vmc.evolution.stepping.samples import Geometry, Samples, norm
from vmc.operators.protocol import LocalEstimator
from vmc.support.devices import on_mesh

# Kutta's 3/8 rule, of order 4. A fifth stage at the end of the step gives a rule of order 3.
STAGE_TIMES = np.array([0, 1 / 3, 2 / 3, 1, 1])
STAGE_MIXES = np.array(
    [
        [0, 0, 0, 0, 0],
        [1 / 3, 0, 0, 0, 0],
        [-1 / 3, 1, 0, 0, 0],
        [1, -1, 1, 0, 0],
        [1 / 8, 3 / 8, 3 / 8, 1 / 8, 0],
    ]
)
WEIGHTS = STAGE_MIXES[-1]
ERROR_WEIGHTS = WEIGHTS - np.array([1 / 12, 1 / 2, 1 / 4, 0, 1 / 6])


class Stages(NamedTuple):
    """For each stage, lengths in the state's own metric.

    residual: of the motion that the model misses, on the samples that the velocity was fitted to.
    held_out: the same for the velocity that was given, which has not seen these samples.
    error: of the difference between the two rules, per unit of time.
    change: the relative change of the weights since the samples were drawn.
    profile: the mean configuration.
    """

    residual: Array
    held_out: Array
    error: Array
    change: Array
    profile: Array


def mixed(weights: Any, velocities: PyTree) -> PyTree:
    return jax.tree.map(lambda v: jnp.tensordot(weights, v, 1).astype(v.dtype), velocities)


def runge_kutta(
    slope: Callable[[Array, PyTree, PyTree], tuple[PyTree, Any]], start: PyTree, dt: Array
) -> tuple[PyTree, PyTree, Any]:
    """The end of a step, the velocity there, and whatever else `slope` gives at each stage.

    slope: from the number of a stage, its point and the velocities so far, to its own velocity.
    """

    def moved(mix: Any, velocities: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, start, mixed(dt * mix, velocities))

    def stage(velocities: PyTree, number: Array) -> tuple[PyTree, Any]:
        point = moved(jnp.asarray(STAGE_MIXES)[number], velocities)
        velocity, rest = slope(number, point, velocities)
        return jax.tree.map(lambda all_, v: all_.at[number].set(v), velocities, velocity), rest

    none_yet = jax.tree.map(lambda x: jnp.zeros((len(WEIGHTS), *x.shape), x.dtype), start)
    velocities, rest = jax.lax.scan(stage, none_yet, jnp.arange(len(WEIGHTS)))
    return moved(WEIGHTS, velocities), jax.tree.map(lambda v: v[-1], velocities), rest


@on_mesh
def tdvp_step(
    geometry: Geometry,
    psi: Wavefunction,
    samples: Samples,
    estimators: LocalEstimator,
    dt: Array,
    earlier: PyTree,
    noise: Array,
    cutoff: Array,
) -> tuple[PyTree, PyTree, Stages]:
    """The parameters after the step, the velocity there, and what each stage saw.

    estimators: of H at `STAGE_TIMES`, along a first axis. earlier: the last step's final velocity.
    """

    def slope(number: Array, params: PyTree, velocities: PyTree) -> tuple[PyTree, Stages]:
        moved, estimator = psi.with_params(params), jax.tree.map(lambda x: x[number], estimators)
        weights, _, energies = geometry.reweighted(moved, samples, estimator)
        tensor, motion = geometry.tensor(moved, samples, weights), -1j * centred(energies, weights)
        velocity = filtered_least_squares(tensor, motion, noise, cutoff, geometry.space)
        with_own = jax.tree.map(lambda all_, v: all_.at[number].set(v), velocities, velocity)
        three = velocity, earlier, mixed(ERROR_WEIGHTS, with_own)
        own, held_out, error = jax.vmap(tensor.jvp)(jax.tree.map(lambda *x: jnp.stack(x), *three))
        lengths = (norm(each, weights) for each in (own - motion, held_out - motion, error))
        change, profile = abs(weights - samples.weights).sum(), weights @ samples.configs
        return velocity, Stages(*lengths, change, profile)  # type: ignore[call-arg]

    return runge_kutta(slope, psi.params, dt)
