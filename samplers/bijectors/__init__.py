"""Invertible maps. `forward(x)` and `inverse(y)` each return the value and log |det Jacobian|.

This room imports only `programs` and `support`.
"""

from samplers.bijectors.composite import Autodiff, Chain, Coupling, Inverse, Log
from samplers.bijectors.constrained import CorrelationCholesky, Ordered, PositiveDefinite, Simplex
from samplers.bijectors.elementwise import Exp, Interval, Scale, Shift, Softplus
from samplers.bijectors.monotone import Circle, Monotone

__all__ = [
    "Autodiff",
    "Chain",
    "Circle",
    "CorrelationCholesky",
    "Coupling",
    "Exp",
    "Interval",
    "Inverse",
    "Log",
    "Monotone",
    "Ordered",
    "PositiveDefinite",
    "Scale",
    "Shift",
    "Simplex",
    "Softplus",
]
