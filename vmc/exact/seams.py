"""Joining the two ends of a ring that a matrix product visits in a row.

DMRG changes two neighbours at a time, so it never entangles the ends by itself. One step in
imaginary time under the terms across the seam does, and sweeps then keep what pays.
"""

import numpy as np

from ansatz.networks.matrix_product import MatrixProduct
from vmc.exact.dmrg import MatrixProductState, normalised
from vmc.exact.operator_chain import MOST_FOLDED_SITES, operator_chain
from vmc.operators.algebra import Operator, Term
from vmc.operators.on_lattice import LatticeHamiltonian


def with_seam_joined(
    hamiltonian: LatticeHamiltonian, model: MatrixProduct, state: MatrixProductState
) -> MatrixProductState:
    """(ε − H_seam) times the state, where ε is the summed norm of the terms of H_seam."""
    sites = len(state.tensors)
    order = model.order or tuple(range(sites))
    place = np.argsort(order)

    def spans_it(term: Term) -> bool:
        return bool(term.factors) and np.ptp([place[site] for _, site in term.factors]) > sites / 2

    if sites <= MOST_FOLDED_SITES or not (terms := [*filter(spans_it, hamiltonian.operator.terms)]):
        return state
    seam = hamiltonian.replaced(operator=Operator(terms))
    operators = [each.copy() for each in operator_chain(seam, order)]
    operators[0][0, 1] -= sum(seam.term_norms.values()) * np.eye(hamiltonian.space.levels)

    # A channel may both raise and lower the charge, so each is split by what it has added so far.
    tensors, charges, channels = [], [state.charges[0]], [(0, 0)]
    for k, (operator, tensor) in enumerate(zip(operators, state.tensors, strict=True)):
        gains = state.quanta[k, :, None] - state.quanta[k]
        reached = {
            (int(right), int(added + gains[after, before]))
            for left, added in channels
            for right, after, before in zip(*np.nonzero(operator[left]), strict=True)
        }
        following = sorted(reached) if k < sites - 1 else [(0, 0)]
        split = [[operator[a, b] * (gains == y - x) for b, y in following] for a, x in channels]
        product = np.einsum("lrab,ibj->liarj", np.array(split), tensor)
        tensors.append(product.reshape(len(channels) * len(tensor), tensor.shape[1], -1))
        charges.append(np.concatenate([added + state.charges[k + 1] for _, added in following]))
        channels = following
    joined = normalised(MatrixProductState(tensors, charges, state.quanta))
    return normalised(joined.reversed()).reversed()
