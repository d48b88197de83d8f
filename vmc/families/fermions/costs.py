"""What a determinant costs, in microseconds of one fast core, from its size alone."""

import math

from vmc.families.stencils import stencil_for
from vmc.operators.particles.hamiltonian import ParticleHamiltonian

# Of the moves of H, and of the proposals. Against one site's stencil, the sites near a move.
POSSIBLE, ACCEPTED, NEAR_A_MOVE = 0.45, 0.35, 1.35


def determinant_cost(
    hamiltonian: ParticleHamiltonian, is_paired: bool, hidden: int, reach: int, copies: int = 1
) -> tuple[float, float, int]:
    """Of one sample: its sweep, and its energy and gradient in one image. Then its parameters.

    copies: how many cells share the parameters of its orbitals.
    """
    sites, modes = hamiltonian.n_sites, hamiltonian.space.n_sites
    numbers = hamiltonian.space.numbers
    orbitals = numbers[0] + sites - numbers[1] if is_paired else sum(numbers)
    solve = 3 + 1e-4 * modes * orbitals**2
    parameters = modes * orbitals if copies == 1 else modes**2 // copies
    rows, move, network = 1.0, 0.1, 0.0
    if hidden:
        stencil = stencil_for(hamiltonian, reach)
        width, near = stencil.width, min(NEAR_A_MOVE * stencil.width, sites)
        rows = near * orbitals / sites
        move = width * (1.3e-4 * near * hidden + 1.3e-4 * rows * (32 + hidden) + 8e-4 * rows**2)
        move, network = move + 2e-4 * rows**3, 7e-3 * sites * width * hidden
        parameters += hidden * (3 * modes // sites * width * stencil.kinds + max(stencil.classes))
    update = 2.7e-4 * math.ceil(rows / 4) * modes * orbitals
    sweep = solve + sites * (0.3 + move + ACCEPTED * update)
    image = 3 * solve + network + POSSIBLE * len(hamiltonian.elements.moves) * move
    return sweep, image, parameters
