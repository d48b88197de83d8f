"""The blocks of a one-body matrix, against the whole matrix."""

import numpy as np
import pytest

import vmc
from vmc.families.fermions.bloch import Bloch
from vmc.lattices import honeycomb, square, triangular


@pytest.mark.parametrize(
    ("lattice", "cell"),
    [
        (square([6, 4]).twisted(["pi", 0]), [2, 2]),
        (triangular([[3, 3], [-3, 6]]).twisted([0, "pi"]), [[1, 1], [-1, 2]]),
        (honeycomb([4, 2], periodic=[True, False]), [2, 2]),
    ],
)
def test_the_blocks_have_the_levels_and_the_square_of_the_whole(lattice, cell):
    flux = vmc.term(lattice, "cdag c", (0.1, 0.3), shell=2, add_conjugate=True)
    hamiltonian = vmc.models.hubbard(lattice, U=0, electrons=[2, 2]) + flux
    whole, bloch = hamiltonian.mean_field.free_levels(), Bloch(hamiltonian, cell)
    blocks = bloch.blocks(whole)
    assert len(blocks) > 1
    levels = np.sort(np.linalg.eigvalsh(blocks), axis=None)
    np.testing.assert_allclose(levels, np.linalg.eigvalsh(whole), atol=1e-12)
    np.testing.assert_allclose(bloch.matrix(blocks @ blocks), whole @ whole, atol=1e-12)
