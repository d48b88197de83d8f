"""The elementwise functions that the kernel knows, written as vector instructions.

LLVM has no vector form of exp, log or sin, so they are series here, good to a few roundings.
"""

import math
from collections.abc import Callable

from ansatz.numerics.kernels.vectors import Vector

# The first parts of log 2 and of π have so few bits that their whole multiples are exact.
LOG_2_HIGH, LOG_2_LOW = 0.693359375, -2.1219444005469058e-4
PI_HIGH, PI_LOW = 3.140625, 9.676535897932384626e-4
# Terms of each series, by the bits of a number.
WAVE_TERMS, ARCTAN_TERMS = {32: 7, 64: 11}, {32: 9, 64: 20}
EXP_TERMS, LOG_TERMS = {32: 7, 64: 13}, {32: 5, 64: 11}
# Beyond this, tanh is ±1 and exp − 1 is −1, in either precision.
SATURATION = 40.0


def _series(x: Vector, coefficients: list[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """A whole n and a small p, with exp x = 2ⁿ (1 + p)."""
    n = (x * (1 / math.log(2))).called("rint")
    rest = x - n * LOG_2_HIGH - n * LOG_2_LOW
    terms = range(1, EXP_TERMS[x.limits.bits] + 1)
    return n, rest * _series(rest, [1 / math.factorial(k) for k in terms])


def _exp(x: Vector) -> Vector:
    """2ⁿ is applied in two halves, so that the product overflows or vanishes as it should."""
    n, small = _reduced(x.clipped(-x.limits.maxexp, x.limits.maxexp))
    half = (n * 0.5).called("rint")
    return (small + 1) * half.power_of_two() * (n - half).power_of_two()


def _bounded_expm1(x: Vector) -> Vector:
    n, small = _reduced(x.clipped(-SATURATION, SATURATION))
    power = n.power_of_two()
    return small * power + (power - 1)


def _expm1(x: Vector) -> Vector:
    return x.where(">", SATURATION, _exp(x), _bounded_expm1(x))


def _tanh(x: Vector) -> Vector:
    excess = _bounded_expm1(x + x)
    return excess / (excess + 2)


def _cosh(x: Vector) -> Vector:
    root = _exp(x.called("fabs") * 0.5)  # Its square would overflow a little before cosh does.
    half = root * 0.5 * root
    return half + x.like(0.25) / half


def _log(x: Vector) -> Vector:
    """n log 2 + 2 artanh((m − 1)/(m + 1)), for x = m · 2ⁿ with m within √2 of 1."""
    m, n = x.mantissa_and_exponent()
    m, n = m.where(">", 2**0.5, m * 0.5, m), m.where(">", 2**0.5, n + 1, n)
    z = (m - 1) / (m + 1)
    odd_terms = [2 / (2 * k + 1) for k in range(LOG_TERMS[x.limits.bits])]
    finite = x.where("<", math.inf, n * math.log(2) + z * _series(z * z, odd_terms), x)
    return x.where(">", 0, finite, x.where("==", 0, -math.inf, math.nan))


def _log1p(x: Vector) -> Vector:
    """With a correction for the digits of x that 1 + x has lost."""
    total = x + 1
    lost = (x - (total - 1)) / total
    return _log(total) + lost.where("==", lost, lost, 0)


def _wave(x: Vector, first_power: int) -> Vector:
    """sin for the power 1 and cos for 0, from the series about the nearest multiple of π."""
    n = (x * (1 / math.pi)).called("rint")
    rest = (x - n * PI_HIGH - n * PI_LOW).clipped(-2, 2)
    powers = range(first_power, 2 * WAVE_TERMS[x.limits.bits], 2)
    series = _series(rest * rest, [(-1) ** (k // 2) / math.factorial(k) for k in powers])
    sign = (n * 0.5).where("==", (n * 0.5).called("rint"), 1, -1)
    return sign * (series * rest if first_power else series)


def _atan2(y: Vector, x: Vector) -> Vector:
    """The series is for an angle within π/8 of an axis or of a diagonal."""
    height, width = y.called("fabs"), x.called("fabs")
    slope = height.where(">", width, width, height) / height.where(">", width, height, width)
    slope = height.where("==", width, height.where("==", 0, 0, 1), slope)
    t = slope.where(">", 2**0.5 - 1, (slope - 1) / (slope + 1), slope)
    odd_terms = [(-1) ** k / (2 * k + 1) for k in range(ARCTAN_TERMS[x.limits.bits])]
    angle = t * _series(t * t, odd_terms) + slope.where(">", 2**0.5 - 1, math.pi / 4, 0)
    angle = height.where(">", width, x.like(math.pi / 2) - angle, angle)
    angle = x.like(1).called("copysign", x).where("<", 0, x.like(math.pi) - angle, angle)
    return angle.called("copysign", y)


def _extreme(relation: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.where("!=", a, a, a.where(relation, b, a, b))


def _comparison(relation: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.where(relation, b, 1, 0)


_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# By the names of JAX's primitives. True and False are 1 and 0.
FORMULAS: dict[str, Callable[..., Vector]] = {
    "add": Vector.__add__,
    "sub": Vector.__sub__,
    "mul": Vector.__mul__,
    "div": Vector.__truediv__,
    "max": _extreme(">"),
    "min": _extreme("<"),
    "neg": lambda x: x * -1,
    "abs": lambda x: x.called("fabs"),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (x.like(1) - x) * (x + 1),
    "reciprocal": lambda x: x.like(1) / x,
    "sign": lambda x: x.where(">", 0, 1, x.where("<", 0, -1, x)),
    "not": lambda x: x.like(1) - x,
    "sqrt": lambda x: x.called("sqrt"),
    "rsqrt": lambda x: x.like(1) / x.called("sqrt"),
    "exp": _exp,
    "expm1": _expm1,
    "logistic": lambda x: x.like(1) / (_exp(x * -1) + 1),
    "tanh": _tanh,
    "cosh": _cosh,
    "sinh": lambda x: (_expm1(x) - _expm1(x * -1)) * 0.5,
    "sin": lambda x: _wave(x, 1),
    "cos": lambda x: _wave(x, 0),
    "atan2": _atan2,
    "log": _log,
    "log1p": _log1p,
    "is_finite": lambda x: x.called("fabs").where("<", math.inf, 1, 0),
    "select_n": lambda which, no, yes: which.where("==", 0, no, yes),
    **{name: _comparison(relation) for name, relation in _RELATIONS.items()},
}


def operand_count(name: str) -> int:
    return FORMULAS[name].__code__.co_argcount
