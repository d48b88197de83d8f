"""H = Σ cₖ Oₖ at any couplings c, in tables that keep their shapes, so that nothing recompiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from vmc.operators.algebra import Operator
from vmc.operators.expansion import Expansion
from vmc.operators.matrix_elements import MatrixElements, rows_by_move, tabulated_rows
from vmc.operators.on_lattice import LatticeHamiltonian


class LinearParts:
    """whole: a Hamiltonian that has every term of the operators. It gives the space and moves."""

    def __init__(self, whole: LatticeHamiltonian, operators: Sequence[Operator]) -> None:
        self._whole, self.expansions = whole, [Expansion(each, whole.space) for each in operators]
        rows = rows_by_move(whole.expansion)
        diagonal = {product: 0j for product in rows.pop((), {}) if product}

        def of_part(part: Expansion) -> tuple[np.ndarray, np.ndarray]:
            own = [
                {p: part.coefficients.get(p, 0j) for p in row} for row in (diagonal, *rows.values())
            ]
            table = tabulated_rows(
                whole.elements.moves, own[:1], own[1:], part.basis, whole.space.n_sites
            )
            return table.diagonal_terms.coefficients, table.move_terms.coefficients

        self._tables = list(map(np.array, zip(*map(of_part, self.expansions), strict=True)))
        self.constants = np.array([part.coefficients.get((), 0j).real for part in self.expansions])

    def elements(self, couplings: Any) -> MatrixElements:
        """Of H less its constant. The couplings are an array of NumPy's, or of JAX's."""
        elements, arrays = self._whole.traceless_elements, couplings.__array_namespace__()
        diagonal, moving = (arrays.tensordot(couplings, table, 1) for table in self._tables)
        return dataclasses.replace(
            elements,
            diagonal_terms=dataclasses.replace(elements.diagonal_terms, coefficients=diagonal),
            move_terms=dataclasses.replace(elements.move_terms, coefficients=moving),
        )
