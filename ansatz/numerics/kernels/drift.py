"""When a kernel that carries an inverse from hop to hop must solve anew: near a node of ψ."""

from typing import Any

import numpy as np

from ansatz.numerics.kernels.foreign import kernel

# A ratio is a difference of products of entries, so at this bound it keeps about 7 digits.
LARGEST_SQUARED_NORM = 1e9
# An update divides by the ratio.
SMALLEST_RATIO = 1e-4


@kernel
def keeps_digits(table: np.ndarray) -> bool:
    """Whether an update can start from this table."""
    total = 0.0
    for i in range(table.shape[0]):
        for j in range(table.shape[1]):
            total += table[i, j].real * table[i, j].real + table[i, j].imag * table[i, j].imag
    return total < LARGEST_SQUARED_NORM


@kernel
def passes_node(ratio: Any) -> bool:
    return not abs(ratio) > SMALLEST_RATIO
