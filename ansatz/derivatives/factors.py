"""A sample's gradient in a dense layer's weights, left as the two factors of its last product."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import part_cotangents, row_gradient
from samplers.programs.tracing import Program, trace

# Smaller layers are not worth their compiling, and each term is a line of the compiled program.
FEWEST_WEIGHTS = 2048
MOST_TERMS = 36


class Layer(NamedTuple):
    """A leaf's gradient, Σₜ leftₜ ⊗ rightₜ in another order of entries; t counts tokens or sites.

    product: the equation that multiplies the factors. layout: those from the leaf back to it.
    """

    product: JaxprEqn
    layout: list[JaxprEqn]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """(terms, entries) of each operand."""
        sizes = [var.aval.size for var in self.product.invars]  # type: ignore[attr-defined]
        terms = math.isqrt(math.prod(sizes) // self.product.outvars[0].aval.size)  # type: ignore[attr-defined]
        return [(terms, size // terms) for size in sizes]

    @property
    def pays(self) -> bool:
        (terms, left), (_, right) = self.shapes
        return terms <= MOST_TERMS and 2 * terms * (left + right) <= left * right

    def factors(self, operands: list[Array]) -> list[Array]:
        """As matrices over (terms, entries), the narrower first."""
        summed = self.product.params["dimension_numbers"][0]
        matrices = [
            jnp.moveaxis(operand, axes, range(len(axes))).reshape(shape)
            for operand, axes, shape in zip(operands, summed, self.shapes, strict=True)
        ]
        return sorted(matrices, key=jnp.size)

    def arranged(self, leaf: Array) -> Array:
        """An array shaped like the leaf, in the order of left ⊗ right."""
        for equation in self.layout:
            if equation.primitive.name == "transpose":
                leaf = leaf.transpose(np.argsort(equation.params["permutation"]))
            else:
                leaf = leaf.reshape(equation.invars[0].aval.shape)  # type: ignore[attr-defined]
        (_, left), (_, right) = self.shapes
        return leaf.reshape(left, right).T if left > right else leaf.reshape(left, right)


class FactoredGradient(NamedTuple):
    """A traced gradient of one sample. `layers` has an entry for each leaf, or None."""

    program: Program
    layers: list[Layer | None]

    @classmethod
    def of(cls, psi: Wavefunction, configs: Array, with_phase: bool) -> "FactoredGradient":
        def gradient(config: Array, cotangent: Array) -> PyTree:
            return row_gradient(psi, config, conjugate=False)(cotangent)

        (jaxpr, consts), _ = trace(gradient, configs[0], part_cotangents(with_phase)[0])
        makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        layers = [_layer_behind(var, makers) for var in jaxpr.outvars]
        outputs = [
            var
            for leaf, layer in zip(jaxpr.outvars, layers, strict=True)
            for var in (layer.product.invars if layer else [leaf])
        ]
        unnamed = jaxpr.debug_info._replace(result_paths=None)
        return cls(Program(jaxpr.replace(outvars=outputs, debug_info=unnamed), consts), layers)

    def at(self, config: Array, cotangent: Array) -> list[list[Array]]:
        """For each leaf, its two factors, or else its gradient alone as a vector."""
        outputs = iter(self.program(config, cotangent))
        return [
            layer.factors([next(outputs), next(outputs)]) if layer else [jnp.ravel(next(outputs))]
            for layer in self.layers
        ]


def _layer_behind(var: Any, makers: dict[Var, JaxprEqn]) -> Layer | None:
    leaf, layout = var.aval, list[JaxprEqn]()
    while isinstance(var, Var) and (equation := makers.get(var)):
        if equation.primitive.name == "dot_general":
            batched = equation.params["dimension_numbers"][1][0]
            alike = all(operand.aval.dtype == leaf.dtype for operand in equation.invars)  # type: ignore[attr-defined]
            fits = alike and not batched and leaf.size >= FEWEST_WEIGHTS
            return layer if fits and (layer := Layer(equation, layout)).pays else None
        reshapes = equation.primitive.name == "reshape" and equation.params["dimensions"] is None
        if not reshapes and equation.primitive.name != "transpose":
            break
        layout.append(equation)
        var = equation.invars[0]
    return None
