"""Operator algebra: sums of products of one-site operators, of spins or of particles."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jax.core import Tracer

from vmc.operators.traced import TracedSum
from vmc.support.errors import InputError

MAX_TERMS = 400_000

ADJOINTS = {
    "X": "X",
    "Y": "Y",
    "Z": "Z",
    "Sx": "Sx",
    "Sy": "Sy",
    "Sz": "Sz",
    "Sp": "Sm",
    "Sm": "Sp",
    "n": "n",
}
SPIN_SYMBOLS = tuple(ADJOINTS)
ANNIHILATORS = {"cdag": "c", "cdag_up": "c_up", "cdag_down": "c_down", "bdag": "b"}
ADJOINTS |= ANNIHILATORS | {removes: adds for adds, removes in ANNIHILATORS.items()}
ADJOINTS |= {"n_up": "n_up", "n_down": "n_down"}
# Operators of a spin in terms of those that change Sᶻ by a fixed amount.
LADDERS: dict[str, list[tuple[complex, str]]] = {
    "Sx": [(0.5, "Sp"), (0.5, "Sm")],
    "Sy": [(-0.5j, "Sp"), (0.5j, "Sm")],
    "X": [(1, "Sp"), (1, "Sm")],
    "Y": [(-1j, "Sp"), (1j, "Sm")],
    "Z": [(2, "Sz")],
}


class Term(NamedTuple):
    """A coupling times a product of (symbol, site) factors, in the order written."""

    coupling: complex
    factors: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        coupling = self.coupling
        number = f"({coupling:g})" if coupling.imag else f"{coupling.real:g}"
        product = " @ ".join(f"{symbol}({site})" for symbol, site in self.factors)
        return f"{number} * {product}" if product else number


def check_term_count(count: int) -> None:
    if count > MAX_TERMS:
        raise InputError(
            f"The operator has {count:,} terms, past the limit of {MAX_TERMS:,}. "
            "Use fewer sites or couplings of shorter range."
        )


class Operator:
    """Combine operators with `+`, `-` and `@` (the product), and with numbers by `*`, `/` and `+`.

    An operator is symbolic: it takes its spin and its number of sites from the Hamiltonian.
    """

    __array_ufunc__ = None  # A NumPy scalar on the left defers to the methods below.

    def __init__(self, terms: Iterable[Term] = ()) -> None:
        self.terms = tuple(terms)
        check_term_count(len(self.terms))

    def __repr__(self) -> str:
        rest = [f"… ({len(self.terms)} terms)"] if len(self.terms) > 6 else []
        return " + ".join([*map(str, self.terms[:6]), *rest]) or "0"

    def __add__(self, other: Any) -> "Operator":
        if isinstance(other, Operator):
            return Operator(self.terms + other.terms)
        if not _is_number(other):
            return NotImplemented
        return self + Operator([Term(complex(other), ())]) if other else self

    __radd__ = __add__

    def __neg__(self) -> "Operator":
        return -1 * self

    def __sub__(self, other: Any) -> "Operator":
        return self + -other

    def __rsub__(self, other: Any) -> "Operator":
        return -self + other

    def __mul__(self, number: Any) -> "Operator":
        if isinstance(number, Operator):
            raise TypeError("* multiplies an operator by a number. For a product, write A @ B.")
        if not _is_number(number):
            return NotImplemented
        if isinstance(number, Tracer):
            return TracedSum([(number, self)])  # type: ignore[return-value]
        return Operator(Term(times(c, complex(number)), factors) for c, factors in self.terms)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> "Operator":
        return self * (1 / number)

    def __matmul__(self, other: "Operator") -> "Operator":
        if not isinstance(other, Operator):
            return NotImplemented
        check_term_count(len(self.terms) * len(other.terms))
        return Operator(
            Term(times(a, b), left + right) for a, left in self.terms for b, right in other.terms
        )

    def dagger(self) -> "Operator":
        """The Hermitian conjugate."""
        return Operator(
            Term(coupling.conjugate(), tuple((ADJOINTS[s], site) for s, site in factors[::-1]))
            for coupling, factors in self.terms
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()


def times(a: complex, b: complex) -> complex:
    """a·b, but an infinite real coupling stays real, to be reported as it was written."""
    return a * b if a.imag or b.imag else complex(a.real * b.real)


def gain_of(symbol: str) -> int:
    """How many particles an operator adds."""
    return int(symbol in ANNIHILATORS) - int(ADJOINTS[symbol] in ANNIHILATORS)


def local_matrix(symbol: str, levels: int) -> np.ndarray:
    """The matrix of a symbol, with rows and columns in order of increasing m, or n."""
    if gain := gain_of(symbol):
        return np.diag(np.sqrt(np.arange(1, levels)), -gain)
    spin = (levels - 1) / 2
    m = np.arange(levels) - spin
    raising = np.diag(np.sqrt(spin * (spin + 1) - m[:-1] * (m[:-1] + 1)), -1)
    matrices = {
        "Sx": (raising + raising.T) / 2,
        "Sy": (raising - raising.T) / 2j,
        "Sz": np.diag(m),
        "Sp": raising,
        "Sm": raising.T,
        "n": np.diag(m + spin),
    }
    if symbol in matrices:
        return matrices[symbol]
    if levels != 2:
        raise InputError(
            f"{symbol} is a Pauli matrix, which needs spin 0.5, but spin = {spin:g}. "
            f"Use S{symbol.lower()}."
        )
    return 2 * matrices[f"S{symbol.lower()}"]


def on_site(symbol: str, site: int) -> Operator:
    if not isinstance(site, numbers.Integral) or site < 0:
        raise InputError(f"{symbol}({site!r}) names no site. Sites are whole numbers from 0.")
    return Operator([Term(1 + 0j, ((symbol, int(site)),))])


def X(site: int) -> Operator:
    """The Pauli matrix σˣ."""
    return on_site("X", site)


def Y(site: int) -> Operator:
    """The Pauli matrix σʸ."""
    return on_site("Y", site)


def Z(site: int) -> Operator:
    """The Pauli matrix σᶻ."""
    return on_site("Z", site)


def Sx(site: int) -> Operator:
    """The spin matrix Sˣ, which is σˣ/2 for spin ½."""
    return on_site("Sx", site)


def Sy(site: int) -> Operator:
    """The spin matrix Sʸ."""
    return on_site("Sy", site)


def Sz(site: int) -> Operator:
    """The spin matrix Sᶻ."""
    return on_site("Sz", site)


def Sp(site: int) -> Operator:
    """S⁺ = Sˣ + iSʸ."""
    return on_site("Sp", site)


def Sm(site: int) -> Operator:
    """S⁻ = Sˣ − iSʸ."""
    return on_site("Sm", site)


def _with_spin(symbol: str, site: int, spin: str | None) -> Operator:
    if spin not in (None, "up", "down"):
        raise InputError(f'{symbol}({site!r}, {spin!r}) names no spin. Use "up" or "down".')
    return on_site(f"{symbol}_{spin}" if spin else symbol, site)


def n(site: int, spin: str | None = None) -> Operator:
    """The number of particles, or of those with a spin. For spins Sᶻ + S, or (1 + Z)/2."""
    return _with_spin("n", site, spin)


def c(site: int, spin: str | None = None) -> Operator:
    """Removes a fermion. For electrons, `cdag(i) @ c(j)` with no spins is summed over both.

    So is each hop of a product, such as `cdag(i) @ c(j) @ cdag(k) @ c(l)`.
    """
    return _with_spin("c", site, spin)


def cdag(site: int, spin: str | None = None) -> Operator:
    """Adds a fermion, with spin "up" or "down" if it has one."""
    return _with_spin("cdag", site, spin)


def b(site: int) -> Operator:
    """Removes a boson."""
    return on_site("b", site)


def bdag(site: int) -> Operator:
    """Adds a boson."""
    return on_site("bdag", site)


def total(operators: Iterable[Operator]) -> Operator:
    """The same as `sum`, in a time that grows only with the number of terms."""
    terms: list[Term] = []
    for operator in operators:
        terms += operator.terms
        check_term_count(len(terms))
    return Operator(terms)


def hermitian_parts(operator: Operator) -> list[Operator]:
    """The Hermitian operators whose means are the real and the imaginary part of its own."""
    return [(operator + operator.dagger()) / 2, (operator - operator.dagger()) / 2j]


def collected(operator: Operator) -> Operator:
    """With equal products added up, and those that cancel left out."""
    alike: dict[tuple, list[complex]] = {}
    for coupling, factors in operator.terms:
        alike.setdefault(factors, []).append(coupling)
    sums = ((sum(each), sum(map(abs, each)), factors) for factors, each in alike.items())
    return Operator(Term(c, factors) for c, size, factors in sums if abs(c) > 1e-13 * size)
