"""Operators whose couplings JAX is tracing, so that an energy can be differentiated in them."""

from collections.abc import Iterable
from typing import Any


class TracedSum:
    """Σ cₖ Oₖ, where each Oₖ is an `Operator` or a `Hamiltonian`, and a cₖ may be a JAX tracer."""

    __array_ufunc__ = None

    def __init__(self, parts: Iterable[tuple[Any, Any]]) -> None:
        self.parts = tuple(parts)

    def __add__(self, other: Any) -> "TracedSum":
        if isinstance(other, TracedSum):
            return TracedSum(self.parts + other.parts)
        return TracedSum([*self.parts, (1.0, other)])

    __radd__ = __add__

    def __mul__(self, number: Any) -> "TracedSum":
        return TracedSum((number * coupling, part) for coupling, part in self.parts)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> "TracedSum":
        return self * (1 / number)

    def __matmul__(self, other: Any) -> "TracedSum":
        return TracedSum((coupling, part @ other) for coupling, part in self.parts)

    def __rmatmul__(self, other: Any) -> "TracedSum":
        return TracedSum((coupling, other @ part) for coupling, part in self.parts)

    def __neg__(self) -> "TracedSum":
        return -1 * self

    def __sub__(self, other: Any) -> "TracedSum":
        return self + -other

    def __rsub__(self, other: Any) -> "TracedSum":
        return TracedSum([(1.0, other), *(-self).parts])
