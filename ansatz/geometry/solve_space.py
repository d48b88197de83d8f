"""Where to solve with the geometric tensor: over the parameters or the samples, or iteratively."""

from typing import Literal

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.coordinates import Coordinates
from ansatz.numerics.inspection import Shaped, flop_count, rows_like
from samplers.support.hardware import hardware

SolveSpace = Literal["parameters", "samples", "cg"]

CG_STEPS, CG_TOLERANCE = 300, 1e-4
# A product with S runs the network about four times over, well below a matrix product's speed.
CG_PASSES = 4 * 4
MATRIX_COPIES = 4


def choose_solve_space(
    requested: SolveSpace | Literal["auto"], psi: Wavefunction, configs: Shaped, is_scaled: bool
) -> SolveSpace:
    """The smaller matrix, unless it does not fit or conjugate gradients take fewer operations.

    is_scaled: whether the columns of the Jacobian are, which no model's own Gram matrix allows.
    """
    coordinates, samples, device = Coordinates.of(psi, configs), configs.shape[0], hardware()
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
            raise ValueError(
                f"solver = {space!r} needs about {needed / 1e9:,.0f} GB for a matrix of size "
                f"{sizes[space]:,}, more than is available. Use solver = 'auto'."
            )
        return space
    per_sample = flop_count(Wavefunction.log_network, psi, rows_like(configs, 1))
    iterative = CG_STEPS * CG_PASSES * samples * per_sample
    is_factorised = psi.fast_gram and not is_scaled and space == "samples"
    building = 0 if is_factorised else rows * columns * sizes[space]
    direct = building + sizes[space] ** 3 / 3
    return "cg" if needed > device.memory / 2 or iterative < direct else space
