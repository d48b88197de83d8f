"""Wavefunctions with no Hamiltonians: models, their derivatives and their geometry."""

from ansatz.autoregressive import Autoregressive
from ansatz.derivatives import chunked_apply, chunked_value_and_grad, chunked_vjp, log_derivatives
from ansatz.flows import CircleFlow, CouplingFlow, Flow, GaussianFlow, RingFlow
from ansatz.geometry import geometric_tensor
from ansatz.jastrow import Jastrow
from ansatz.pullback import vjp
from ansatz.rbm import RBM
from ansatz.wrappers import Projected, SignRule

__all__ = [
    "RBM",
    "Autoregressive",
    "CircleFlow",
    "CouplingFlow",
    "Flow",
    "GaussianFlow",
    "Jastrow",
    "Projected",
    "RingFlow",
    "SignRule",
    "chunked_apply",
    "chunked_value_and_grad",
    "chunked_vjp",
    "geometric_tensor",
    "log_derivatives",
    "vjp",
]
