"""The geometric solve: the change of parameters that best reproduces a change of log ψ."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Inexact, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.centring import centred
from ansatz.numerics.inspection import flop_count, rows_like
from samplers.support.hardware import Hardware, hardware
from vmc.support.errors import InputError

Form = Literal["parameters", "samples", "cg"]

MAX_RETRIES = 8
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
        roots, coordinates = jnp.sqrt(tensor.weights), tensor.coordinates
        rows, inexact = cholesky_solve(tensor.gram(), coordinates.to_rows(roots * target), shift)
        tangent = tensor.pull(roots * coordinates.from_rows(rows))
    elif form == "parameters":
        force = tensor.ravel(tensor.pull(tensor.weights * target))
        columns, inexact = cholesky_solve(tensor.dense(), force, shift)
        tangent = tensor.unravel(columns)
    else:
        force = tensor.pull(tensor.weights * target)
        tangent, residual = tensor.solve(force, shift, CG_TOLERANCE, CG_STEPS)
        inexact = residual > CG_ACCEPTABLE
    return Solution(tensor.scaled(tangent), inexact)


def cholesky_solve(matrix: Array, target: Array, shift: Array) -> tuple[Array, Array]:
    """Solve (matrix + shift) x = target. While Cholesky fails, raise the shift tenfold."""
    real = jnp.finfo(matrix.dtype)
    target = target.astype(matrix.dtype)
    diagonal = jnp.arange(len(matrix))
    rounding = jnp.finfo(jnp.float32).eps * abs(jnp.diagonal(matrix)).max()

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, shift, _ = carry
        shifted = matrix.at[diagonal, diagonal].add(shift)
        # The conjugate transpose is the same matrix, already in LAPACK's column order.
        factor = jax.lax.linalg.cholesky(shifted.conj().T, symmetrize_input=False)
        return tries + 1, jnp.maximum(10 * shift, rounding), cho_solve((factor, True), target)

    def failed(carry: tuple[Array, Array, Array]) -> Array:
        tries, _, solution = carry
        return (tries <= MAX_RETRIES) & ~jnp.isfinite(solution).all()

    start = jnp.zeros((), jnp.int32), jnp.asarray(shift, real.dtype), jnp.full_like(target, jnp.nan)
    if not hardware().is_cpu:  # Then it waits for the host only once, to learn that it is done.
        start = attempt(start)
    tries, _, solution = jax.lax.while_loop(failed, attempt, start)
    return solution, tries > 1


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
