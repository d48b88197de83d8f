"""Numbers as they are printed."""

import math


def with_error(value: float, error: float) -> str:
    """The value to the second significant digit of its error."""
    if not 0 < error < math.inf:
        return f"{value:.10g}"
    decimals = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"
