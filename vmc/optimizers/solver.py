"""The geometric solve: the change of parameters that best reproduces a change of log ψ."""

from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.features import FeatureTensor
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.centring import centred
from ansatz.numerics.inspection import flop_count, rows_like
from ansatz.numerics.products import real_dot
from ansatz.numerics.sharding import ONE_DEVICE, Shards
from samplers.support.hardware import Hardware
from vmc.optimizers.cholesky import cholesky_solve
from vmc.support.errors import InputError

SolveSpace = Literal["parameters", "samples", "cg"]
Tensor = GeometricTensor | FeatureTensor

CG_STEPS = 300
CG_TOLERANCE = 1e-4
CG_ACCEPTABLE = 0.05
# A product with S runs the network about four times over, well below a matrix product's speed.
CG_PASSES = 4 * 4
MATRIX_COPIES = 4
# A direction is half kept where its signal is this many times its noise.
SIGNAL_TO_NOISE = 1.5


class Solution(NamedTuple):
    """`inexact`: the shift had to be raised, or conjugate gradients stopped far from the answer."""

    tangent: PyTree
    inexact: Array


def least_squares(
    tensor: Tensor, target: Inexact[Array, " samples"], shift: Array, space: SolveSpace
) -> Solution:
    """The δ that minimises ⟨|(O − ⟨O⟩)·δ − target|²⟩ + shift·|δ|², for any complex target.

    With b = √p · target, δ = (A†A + shift)⁻¹ A†b = A†(AA† + shift)⁻¹ b. If the tensor has a scale
    D, A stands for AD and the result is Dδ.
    """
    if space == "cg":
        force = tensor.vjp(tensor.weights * centred(target, tensor.weights))
        tangent, residual = cast(GeometricTensor, tensor).solve(
            force, shift, CG_TOLERANCE, CG_STEPS
        )
        return Solution(tensor.scaled(tangent), residual > CG_ACCEPTABLE)

    def inverted(rows: Array, right: Array, shards: Shards) -> tuple[Array, Array]:
        rows = rows.astype(complex) if jnp.iscomplexobj(right) else rows
        return cholesky_solve(rows, right, shift, shards)

    return _solved_by(inverted, tensor, target, space)


def filtered_least_squares(
    tensor: Tensor,
    target: Inexact[Array, " samples"],
    noise: Array,
    cutoff: Array,
    space: SolveSpace,
) -> PyTree:
    """The same fit with no shift, in the directions in which the samples determine it.

    A direction with the eigenvalue λ of S, along which b has the part β, counts with the factor
    1/(1 + (cutoff · λmax/λ)⁶) · 1/(1 + (1.5 · noise/|β|)⁶), after Schmitt and Heyl.
    noise: the standard deviation of a β, which is the fit's residual over √samples.
    """

    def inverted(rows: Array, right: Array, shards: Shards) -> tuple[Array, Array]:
        matrix, right = shards.joined((rows, right), shards.count * len(rows))
        values, vectors = jnp.linalg.eigh(matrix)
        parts = real_dot(vectors.conj().T, right)
        signals = abs(parts) if space == "samples" else abs(parts) / jnp.sqrt(abs(values))
        kept = _above(values, cutoff * values[-1]) * _above(signals, SIGNAL_TO_NOISE * noise)
        return real_dot(vectors, jnp.where(kept > 0, kept * parts / values, 0)), jnp.zeros((), bool)

    return _solved_by(inverted, tensor, target, space).tangent


def _above(values: Array, threshold: Array) -> Array:
    """A soft step from 0 to 1, which is 0 where a value is not positive."""
    return jnp.where(values > 0, 1 / (1 + (threshold / values) ** 6), 0)


def _solved_by(
    inverted: Callable[[Array, Array, Shards], tuple[Array, Array]],
    tensor: Tensor,
    target: Array,
    space: SolveSpace,
) -> Solution:
    """inverted: from each device's rows of a matrix and of a vector, to the whole solution."""
    target = centred(target, tensor.weights)
    if space == "samples":
        roots, coordinates, shards = jnp.sqrt(tensor.weights), tensor.coordinates, tensor.shards
        own = coordinates.to_rows(shards.own_terms(roots * target))
        rows, inexact = inverted(cast(GeometricTensor, tensor).gram(), own, shards)
        values = jax.vmap(coordinates.from_rows)(rows.reshape(shards.count, -1))
        tangent = tensor.vjp(roots * values.ravel()[: len(roots)])
    else:
        force = tensor.ravel(tensor.vjp(tensor.weights * target))
        columns, inexact = inverted(tensor.dense(), force, ONE_DEVICE)
        tangent = tensor.unravel(columns)
    return Solution(tensor.scaled(tangent), inexact)


def choose_solve_space(
    requested: SolveSpace | Literal["auto"],
    psi: Wavefunction,
    coordinates: Coordinates,
    configs: jax.ShapeDtypeStruct,
    factorised: bool,
    device: Hardware,
) -> SolveSpace:
    """The smaller matrix, unless it does not fit or conjugate gradients take fewer operations."""
    samples = configs.shape[0]
    rows, columns = samples * coordinates.rows_per_sample, coordinates.column_count(psi.params)
    sizes: dict[SolveSpace, int] = {"samples": rows, "parameters": columns}
    is_complex = coordinates is Coordinates.COMPLEX
    space = min(sizes, key=sizes.__getitem__) if requested == "auto" else requested
    if space == "cg":
        return space
    needed = MATRIX_COPIES * sizes[space] ** 2 * (16 if is_complex else 8)
    needed //= device.count if space == "samples" else 1
    if requested != "auto":
        if needed > device.memory:
            raise InputError(
                f"solver = {space!r} needs about {needed / 1e9:,.0f} GB for a matrix of size "
                f"{sizes[space]:,}, more than is available. Use solver = 'auto'."
            )
        return space
    per_sample = flop_count(Wavefunction.log_network, psi, rows_like(configs, 1))
    iterative = CG_STEPS * CG_PASSES * samples * per_sample
    building = 0 if factorised and space == "samples" else rows * columns * sizes[space]
    direct = building + sizes[space] ** 3 / 3
    return "cg" if needed > device.memory / 2 or iterative < direct else space
