"""The dense matrix that the engine's own tables give."""

import numpy as np

from vmc.symmetry.basis import Basis


def our_matrix(hamiltonian):
    basis, moves = Basis(hamiltonian.space), hamiltonian.elements.moves
    configs = basis.configs.astype(np.int32)
    diagonal, elements = hamiltonian.elements(configs)
    matrix, reached = (
        np.diag(diagonal).astype(complex),
        moves.changes(configs).apply(configs[:, None]),
    )
    move, row = np.nonzero(elements)
    assert hamiltonian.space.holds(np.asarray(reached)[row, move]).all()
    np.add.at(matrix, (row, basis.index(np.asarray(reached)[row, move])), elements[move, row])
    return matrix, configs
