"""One batch of samples, reweighted to serve all the parameters that a step passes through.

The equations of a step are then free of noise, and its error can be told from that of the samples.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Complex, Float, Inexact, Int

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes, without_nodes
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.features import FeatureTensor, featured_factor
from ansatz.geometry.solve_space import SolveSpace
from ansatz.geometry.solver import Tensor
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.sharding import Shards
from samplers.support.pytree import pytree, static
from vmc.engine.prepared_stage import PreparedStage
from vmc.operators.protocol import LocalEstimator
from vmc.sampling.batches import Batch
from vmc.support.devices import on_mesh, replicated
from vmc.support.errors import InputError
from vmc.symmetry.orbits import Orbits

LARGEST_MATRIX = 2**14


class Samples(NamedTuple):
    """Configurations, with their weights and their log ψ at the parameters that drew them.

    features: as `FeatureTensor` takes them, if the model has any.
    """

    configs: Int[Array, "samples sites"]
    weights: Float[Array, " samples"]
    logs: Complex[Array, " samples"]
    features: Array | None


class Reweighted(NamedTuple):
    """The samples at other parameters. energies: the local ones, if there is a Hamiltonian."""

    weights: Float[Array, " samples"]
    logs: Complex[Array, " samples"]
    energies: Complex[Array, " samples"]


@pytree
class Geometry:
    """All that the integrators take from a stage.

    orbit_sizes: the configurations in each orbit, if there are fewer orbits than samples.
    space: that of the solve.
    """

    orbits: Orbits | None
    orbit_sizes: Any
    space: SolveSpace = static()
    coordinates: Coordinates = static()
    block_size: int = static()
    mesh: Mesh = static()

    @classmethod
    def of(cls, stage: PreparedStage) -> "Geometry":
        plan, samples = stage.step_plan, stage.sampling.samples
        sizes = None
        if plan.orbits and (count := len(plan.orbits.configs)) < samples:
            sizes = replicated(np.bincount(plan.orbits.numbers)[:count], plan.mesh)
        rows = (samples if sizes is None else len(sizes)) * plan.coordinates.rows_per_sample
        columns = plan.coordinates.column_count(stage.psi.params)
        if min(rows, columns) > LARGEST_MATRIX:
            raise InputError(
                f"{columns:,} parameters with {samples:,} samples need a matrix past the limit of "
                f"{LARGEST_MATRIX:,} rows. Use a smaller model, or fewer samples."
            )
        by_parameters = columns <= rows or featured_factor(stage.psi)
        space: SolveSpace = "parameters" if by_parameters else "samples"
        return cls(plan.orbits, sizes, space, plan.coordinates, plan.block_size, plan.mesh)

    @property
    def shards(self) -> Shards:
        return Shards(self.mesh.size)

    def logs(self, psi: Wavefunction, configs: Array) -> Array:
        return self.shards.map(functools.partial(log_amplitudes, psi), configs).astype(complex)

    def reweighted(
        self, psi: Wavefunction, samples: Samples, estimator: LocalEstimator | None
    ) -> Reweighted:
        psi = self.orbits.tabulated(psi, self.shards) if self.orbits else psi
        logs = self.logs(psi, samples.configs)
        weights = jax.nn.softmax(jnp.log(samples.weights) + 2 * (logs - samples.logs).real)
        energies = jnp.zeros_like(logs)
        if estimator is not None:
            energies = self.shards.map(functools.partial(estimator, psi), samples.configs)
        return jax.lax.optimization_barrier(Reweighted(weights, logs, energies.astype(complex)))

    def tensor(self, psi: Wavefunction, samples: Samples, weights: Array) -> Tensor:
        if samples.features is not None:
            return FeatureTensor.of(psi, samples.features, weights, self.shards)
        fixed = self.coordinates, self.block_size, self.shards, "float64"
        tensor = GeometricTensor(psi, samples.configs, weights, None, *fixed)
        is_held = self.space == "parameters" and tensor.is_worth_holding
        return tensor.holding() if is_held else tensor


local_values = on_mesh(Geometry.reweighted)


@on_mesh
def kept_samples(geometry: Geometry, psi: Wavefunction, batch: Batch) -> Samples:
    configs, weights = without_nodes(batch.configs, batch.weights), batch.weights
    if geometry.orbits and geometry.orbit_sizes is not None:
        _, sampled, _ = geometry.orbits.merged(configs, weights, weights)
        configs = geometry.orbits.configs
        # An orbit that no chain has reached would go astray, and the table knows its weight.
        known = jax.nn.softmax(2 * geometry.logs(psi, configs).real + jnp.log(geometry.orbit_sizes))
        weights = jnp.where(sampled > 0, sampled, known)
        configs, weights = without_nodes(configs, weights), weights / weights.sum()
    factor = featured_factor(psi)
    features = geometry.shards.map(factor.model.source.features, configs) if factor else None
    return Samples(configs, weights, geometry.logs(psi, configs), features)


def norm(values: Inexact[Array, " samples"], weights: Float[Array, " samples"]) -> Array:
    """√⟨|v|²⟩, which for the local values of a vector is its length beside that of ψ."""
    return jnp.sqrt(weights @ (values.real**2 + values.imag**2))
