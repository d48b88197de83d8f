"""Wavefunctions with no Hamiltonians: models, their derivatives and their geometry."""

from ansatz.core.product import Product
from ansatz.core.wrappers import Projected, SignRule
from ansatz.derivatives.batched import (
    chunked_apply,
    chunked_value_and_grad,
    chunked_vjp,
    log_derivatives,
)
from ansatz.derivatives.expectation import expectation
from ansatz.geometry.tensor import geometric_tensor
from ansatz.geometry.transformations import march, natural_gradient, spring
from ansatz.networks.autoregressive import Autoregressive
from ansatz.networks.flows import CircleFlow, CouplingFlow, Flow, GaussianFlow, RingFlow
from ansatz.networks.jastrow import Jastrow
from ansatz.networks.matrix_product import MatrixProduct
from ansatz.networks.pairs.states import PairDeterminant, PairPfaffian
from ansatz.networks.rbm import RBM
from ansatz.numerics.pullback import vjp

__all__ = [
    "RBM",
    "Autoregressive",
    "CircleFlow",
    "CouplingFlow",
    "Flow",
    "GaussianFlow",
    "Jastrow",
    "MatrixProduct",
    "PairDeterminant",
    "PairPfaffian",
    "Product",
    "Projected",
    "RingFlow",
    "SignRule",
    "chunked_apply",
    "chunked_value_and_grad",
    "chunked_vjp",
    "expectation",
    "geometric_tensor",
    "log_derivatives",
    "march",
    "natural_gradient",
    "spring",
    "vjp",
]
