"""The geometric tensor of a model whose log-derivatives are real features, each times a number."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, PyTree

from ansatz.core.protocols import Featured
from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.coordinates import Coordinates
from ansatz.numerics.products import contract, dot, real_dot
from ansatz.numerics.sharding import Shards


def featured_factor(psi: Wavefunction) -> Wavefunction | None:
    """The factor that holds all of the parameters, if there is one and it offers `features`."""
    moving = [f for f in psi.factors or [psi] if Coordinates.COMPLEX.column_count(f.params)]
    is_served = len(moving) == 1 and moving[0].model.offering(Featured) is not None
    is_served = is_served and not (psi.projection or moving[0].projection)
    return moving[0] if is_served and psi.model.uses_fast_paths else None


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureTensor:
    """What a solver asks of a `GeometricTensor`. S is real, which quarters its cost.

    rows: √p (f − ⟨f⟩) of this device's samples, times `scales`.
    steps: the change of each parameter that adds its feature f to log ψ.
    """

    rows: Float[Array, "own parameters"]
    centred: Float[Array, "own parameters"]
    weights: Float[Array, " samples"]
    scales: Float[Array, " parameters"]
    steps: Complex[Array, " parameters"]
    params: PyTree
    shards: Shards

    coordinates = Coordinates.COMPLEX

    @classmethod
    def of(
        cls, psi: Wavefunction, features: Array, weights: Array, shards: Shards
    ) -> "FeatureTensor":
        """features: of every sample, from the `featured_factor` of ψ."""
        factor = featured_factor(psi)
        assert factor is not None
        model, own_weights = factor.model.source, shards.own_terms(weights)
        features = shards.own(features)[0].astype(weights.dtype)
        means = shards.total(dot(own_weights, features))
        scales, steps = model.feature_scales(means), model.feature_steps(factor.variables)
        centred = (features - means) * scales
        rows = jnp.sqrt(own_weights)[:, None] * centred
        return cls(rows, centred, weights, scales, steps, psi.params, shards)

    def dense(self) -> Array:
        return self.shards.total(contract("si,sj->ij", self.rows, self.rows))

    def jvp(self, tangent: PyTree) -> Array:
        columns = self.ravel(tangent) / self.steps
        columns = jnp.where(self.scales > 0, columns / self.scales, 0)
        return self.shards.joined(real_dot(self.centred, columns), len(self.weights))

    def vjp(self, values: Array) -> PyTree:
        own = self.shards.own_terms(values)
        return self.unravel(self.shards.total(real_dot(self.centred.T, own)))

    def scaled(self, tree: PyTree) -> PyTree:
        return self.unravel(self.ravel(tree) * self.scales * self.steps)

    def ravel(self, tree: PyTree) -> Array:
        return self.coordinates.to_columns(tree)

    def unravel(self, vector: Array) -> PyTree:
        return self.coordinates.from_columns(vector, self.params)
