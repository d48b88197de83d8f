"""The geometric solve: the change of parameters that best reproduces a change of log ψ."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.centring import centred
from ansatz.numerics.inspection import flop_count, rows_like
from samplers.support.hardware import Hardware
from vmc.optimizers.cholesky import cholesky_solve
from vmc.support.errors import InputError

Form = Literal["parameters", "samples", "cg"]

CG_STEPS = 300
CG_TOLERANCE = 1e-4
CG_ACCEPTABLE = 0.05
# A product with S runs the network about four times over, well below a matrix product's speed.
CG_PASSES = 4 * 4
MATRIX_COPIES = 4


class Solution(NamedTuple):
    """`inexact`: the shift had to be raised, or conjugate gradients stopped far from the answer."""

    tangent: PyTree
    inexact: Array


def least_squares(
    tensor: GeometricTensor, target: Inexact[Array, " samples"], shift: Array, form: Form
) -> Solution:
    """The δ that minimises ⟨|(O − ⟨O⟩)·δ − target|²⟩ + shift·|δ|², for any complex target.

    With b = √p · target, δ = (A†A + shift)⁻¹ A†b = A†(AA† + shift)⁻¹ b. If the tensor has a scale
    D, A stands for AD and the result is Dδ.
    """
    target = centred(target, tensor.weights)
    if form == "samples":
        roots, coordinates, shards = jnp.sqrt(tensor.weights), tensor.coordinates, tensor.shards
        own = coordinates.to_rows(shards.own_terms(roots * target))
        rows, inexact = cholesky_solve(tensor.gram(), own, shift, shards)
        values = jax.vmap(coordinates.from_rows)(rows.reshape(shards.count, -1))
        tangent = tensor.pull(roots * values.ravel()[: len(roots)])
    elif form == "parameters":
        force = tensor.ravel(tensor.pull(tensor.weights * target))
        columns, inexact = cholesky_solve(tensor.dense(), force, shift)
        tangent = tensor.unravel(columns)
    else:
        force = tensor.pull(tensor.weights * target)
        tangent, residual = tensor.solve(force, shift, CG_TOLERANCE, CG_STEPS)
        inexact = residual > CG_ACCEPTABLE
    return Solution(tensor.scaled(tangent), inexact)


def choose_form(
    requested: Form | Literal["auto"],
    psi: Wavefunction,
    coordinates: Coordinates,
    configs: jax.ShapeDtypeStruct,
    factorised: bool,
    device: Hardware,
) -> Form:
    """The smaller matrix, unless it does not fit or conjugate gradients take fewer operations."""
    samples = configs.shape[0]
    rows, columns = samples * coordinates.rows_per_sample, coordinates.column_count(psi.params)
    sizes: dict[Form, int] = {"samples": rows, "parameters": columns}
    is_complex = coordinates is Coordinates.COMPLEX
    form = min(sizes, key=sizes.__getitem__) if requested == "auto" else requested
    if form == "cg":
        return form
    needed = MATRIX_COPIES * sizes[form] ** 2 * (16 if is_complex else 8)
    needed //= device.count if form == "samples" else 1
    if requested != "auto":
        if needed > device.memory:
            raise InputError(
                f"solver = {form!r} needs about {needed / 1e9:,.0f} GB for a matrix of size "
                f"{sizes[form]:,}, more than is available. Use solver = 'auto'."
            )
        return form
    per_sample = flop_count(Wavefunction.log_network, psi, rows_like(configs, 1))
    iterative = CG_STEPS * CG_PASSES * samples * per_sample
    building = 0 if factorised and form == "samples" else rows * columns * sizes[form]
    direct = building + sizes[form] ** 3 / 3
    return "cg" if needed > device.memory / 2 or iterative < direct else form
