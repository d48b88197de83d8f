"""Whether a function is holomorphic, read from its traced derivative."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import PyTree

from ansatz.pullback import is_complex


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def is_holomorphic(fun: Callable[..., PyTree], primal: PyTree, *others: PyTree) -> bool:
    """Whether the derivative of `fun` in the complex leaves of `primal` is always complex-linear.

    The linearised program is real-linear by construction. It is complex-linear too if it never
    conjugates a tangent or makes a real number of one. No value is looked at, so parameters at
    which a non-holomorphic part happens to vanish cannot mislead the test.
    """
    verdict = []

    def inspect(primal: PyTree, *others: PyTree) -> None:
        leaves, structure = jax.tree.flatten(primal)

        def of_complex_leaves(chosen: list[Any]) -> PyTree:
            replacements = iter(chosen)
            merged = [next(replacements) if is_complex(leaf) else leaf for leaf in leaves]
            return fun(jax.tree.unflatten(structure, merged), *others)

        chosen = [leaf for leaf in leaves if is_complex(leaf)]
        out, linear = jax.linearize(of_complex_leaves, chosen)
        equations = _equations(jax.make_jaxpr(linear)(chosen).jaxpr)
        complex_out = all(map(is_complex, jax.tree.leaves(out)))
        verdict.append(complex_out and all(map(_is_complex_linear, equations)))

    jax.eval_shape(inspect, primal, *others)
    return verdict[0]


def _is_complex_linear(equation: JaxprEqn) -> bool:
    # A hand-written backward rule (custom_lin) cannot be seen into.
    if equation.primitive.name in ("conj", "real", "imag", "abs", "custom_lin"):
        return False
    if equation.primitive.name == "convert_element_type" and is_complex(equation.invars[0].aval):
        return is_complex(equation.outvars[0].aval)
    return True
