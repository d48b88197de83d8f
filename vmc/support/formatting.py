"""Numbers and verdicts as they are printed."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

# An error this far below its value is none.
ROUNDING = 1e-14
SOURCES = {
    "exact": "the exact energy",
    "projection": "the projected energy",
    "error_bar": "the error bar",
    "residual": "the residual of H",
    "product_state": "the best product state",
    "other_well": "the other wells",
    "other_sz": "the other sectors",
    "other_start": "the other starts of DMRG",
    "sampling": "doubts about the sampling",
    "learned_signs": "the signs that were learned",
    "level_order": "doubts about the order of levels",
}


def with_error(value: float, error: float) -> str:
    """The value to the second significant digit of its error."""
    if not ROUNDING * abs(value) < error < math.inf:
        return f"{value:.10g}"
    decimals = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def verdict_text(result: Mapping[str, Any]) -> str:
    """The verdict of a result.json, with its excess and the evidence that decided it."""
    evidence = result["evidence"]
    source = SOURCES.get(max(evidence, key=evidence.get, default=""), "other evidence")
    return f"{result['verdict']} (excess {result['excess']:.1e}, from {source})"


def trust_text(trusted_until: float | None, end: float) -> str:
    if trusted_until is None:
        return "not trusted at any time"
    return f"trusted up to t = {trusted_until:g}" + (
        ", the end" if trusted_until == end else f", of {end:g}"
    )


def count_text(count: float) -> str:
    """A number of states, which may be too large for a float, or infinite."""
    if count == math.inf:
        return "infinitely many"
    return f"{count:,}" if count < 10**12 else f"{Decimal(count):.1e}"
