"""What can be put around any model: a sign rule, and a projection on a sector.

The variables are always those of the model inside.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike

from ansatz.core.adapters import as_model
from ansatz.core.model import Model
from ansatz.core.particle_signs import ParticleImages
from ansatz.core.projection import Projection


class _Wrapper:
    def init(self, key: Array, configs: Array) -> PyTree:
        return unwrap(self).network.init(key, configs)

    def apply(self, variables: PyTree, configs: Array) -> Array:
        return log_psi_of(self, variables, configs)


def log_psi_of(model: Any, variables: PyTree, configs: Array) -> Array:
    """log ψ of a model within any wrappers."""
    network, angles, projection = unwrap(model)
    log_f = functools.partial(network.apply, variables)
    if projection is None:
        return with_sign_rule(log_f(configs), angles, configs)
    rows = jnp.reshape(configs, (-1, configs.shape[-1]))
    projected = projection(log_f, rows, network.all_images(variables, projection))
    return with_sign_rule(projected, angles, rows).reshape(configs.shape[:-1])


@dataclasses.dataclass(frozen=True)
class SignRule(_Wrapper):
    """ψ(s) = exp(i Σⱼ φⱼ sⱼ / 2) · ψ_model(s): the model, with spin j rotated by φⱼ about z.

    Marshall's rule has φ = π on one sublattice and 0 on the other.
    """

    model: Any
    angles: tuple[float, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "angles", tuple(float(angle) for angle in self.angles))


class Projected(_Wrapper):
    """ψ(s) = Σ_g χ_g* ψ_model(±s[g]), over rows g of `permutations` and their `characters` χ.

    Row g sends site i to g[i], and reverses every spin where `flips` says so. If the rows form a
    group that χ represents, then ψ(±s[g]) = χ_g ψ(s).
    """

    def __init__(
        self,
        model: Any,
        permutations: ArrayLike,
        characters: ArrayLike = 1,
        flips: ArrayLike = False,
        *,
        particles: ParticleImages | None = None,
    ) -> None:
        self.particles = particles
        self.model, self.permutations = model, np.asarray(permutations)
        shape = self.permutations.shape
        if len(shape) != 2 or 0 in shape or (np.sort(self.permutations) != range(shape[1])).any():
            raise ValueError(
                f"permutations, of shape {shape}, is not valid: expected rows that each hold every "
                "site once, numbered from 0."
            )
        if {np.shape(characters), np.shape(flips)} - {(), shape[:1]} or not np.allclose(
            np.abs(characters), 1
        ):
            raise ValueError(
                f"characters and flips have shapes {np.shape(characters)} and {np.shape(flips)}, "
                f"expected a number of modulus 1 and a flag for each of {shape[0]} permutations."
            )
        self.characters = np.broadcast_to(np.asarray(characters, complex), shape[:1])
        self.flips = np.broadcast_to(np.asarray(flips, bool), shape[:1])

    def __repr__(self) -> str:
        return f"Projected({self.model!r}, {len(self.permutations)} images)"


@dataclasses.dataclass(frozen=True)
class FixedSums:
    """A sector, such as of total Sᶻ: Σᵢ wᵢ sᵢ has its given total for each row w of `weights`."""

    weights: tuple[tuple[int, ...], ...]
    totals: tuple[int, ...]

    def hold(self, configs: Array) -> Array:
        """Whether each configuration lies in the sector."""
        inside = jnp.ones(configs.shape[:-1], bool)
        for weights, total in zip(self.weights, self.totals, strict=True):
            inside &= (configs * jnp.array(weights, jnp.int32)).sum(axis=-1) == total
        return inside


class InSector(Model):
    """A model that is zero outside a sector."""

    def __init__(self, model: Any, sector: FixedSums) -> None:
        super().__init__(model)
        self.sector, self._identity = sector, (self._identity, sector)
        self._network = unwrap(model).network
        self.holds_variables = self._network.holds_variables

    def init(self, key: Array, configs: Array) -> PyTree:
        return self._network.init(key, configs)

    def apply(self, variables: PyTree, configs: Array) -> Array:
        inside = self.sector.hold(jnp.asarray(configs))
        return jnp.where(inside, log_psi_of(self.source, variables, configs), -jnp.inf)

    def trainable(self, variables: PyTree) -> PyTree:
        return self._network.trainable(variables)

    @property
    def is_built_in(self) -> bool:
        return self._network.is_built_in

    @property
    def has_own_signs(self) -> bool:
        return self._network.has_own_signs

    def row_bytes(self, variables: PyTree) -> int:
        return self._network.row_bytes(variables)

    def offering(self, protocol: type) -> None:
        return None


class Unwrapped(NamedTuple):
    """A network, then its projection, then a sign rule outside of both."""

    network: Model
    angles: tuple[float, ...] | None
    projection: Projection | None


def unwrap(model: Any) -> Unwrapped:
    if not isinstance(model, SignRule | Projected):
        return Unwrapped(as_model(model), None, None)
    network, angles, projection = unwrap(model.model)
    if isinstance(model, SignRule):
        total = np.add(model.angles, angles or 0.0)
        return Unwrapped(network, tuple(total.tolist()) if total.any() else None, projection)
    if projection is not None:
        raise ValueError("The model is projected twice. Project it once, on the whole group.")
    signs, coefficients = 1 - 2 * model.flips, model.characters.conj()
    projection = Projection(model.permutations, signs, coefficients, angles, model.particles)
    return Unwrapped(network, None, projection)


def own_rule(model: Any) -> tuple[float, ...] | None:
    """The angles of the sign rule that a model's wrappers hold, at whatever depth."""
    if isinstance(model, InSector):
        return own_rule(model.source)
    if isinstance(model, Projected):
        return own_rule(model.model)
    if not isinstance(model, SignRule):
        return None
    return tuple(np.add(model.angles, own_rule(model.model) or 0.0).tolist())


def with_sign_rule(log_psi: Array, angles: tuple[float, ...] | None, configs: Array) -> Array:
    """log ψ + i Σⱼ φⱼ sⱼ / 2."""
    if angles is None:
        return log_psi
    dtype = log_psi.real.dtype
    return log_psi + 0.5j * (jnp.asarray(configs, dtype) * jnp.asarray(angles, dtype)).sum(axis=-1)
