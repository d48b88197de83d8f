"""Whether a function is holomorphic, read from its traced derivative."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import PyTree

from ansatz.numerics.pullback import is_complex
from samplers.programs.tracing import trace


def is_holomorphic(fun: Callable[..., PyTree], primal: PyTree, *others: PyTree) -> bool:
    """Whether the derivative of `fun` in the complex leaves of `primal` is always complex-linear.

    The linearised program is real-linear by construction. It is complex-linear too if it never
    conjugates a tangent, and treats the two parts of one alike whenever it splits them, as JAX
    does to combine it with a real array. No value is looked at, so parameters at which a
    non-holomorphic part happens to vanish cannot mislead the test.
    """

    def derivative(tangents: list[Any], primal: PyTree, *others: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(primal)

        def of_complex_leaves(chosen: list[Any]) -> PyTree:
            replacements = iter(chosen)
            merged = [next(replacements) if is_complex(leaf) else leaf for leaf in leaves]
            return fun(jax.tree.unflatten(structure, merged), *others)

        return jax.linearize(of_complex_leaves, list(filter(is_complex, leaves)))[1](tangents)

    tangents = list(filter(is_complex, jax.tree.leaves(primal)))
    program, out = trace(derivative, tangents, primal, *others)
    jaxpr = program.jaxpr
    complex_out = all(map(is_complex, jax.tree.leaves(out)))
    return complex_out and _is_complex_linear(jaxpr, jaxpr.invars[: len(tangents)])


class _Part(NamedTuple):
    """The real or imaginary part of ±source, spread over more axes.

    axes: where each axis of the source that is longer than 1 now lies, counted from the end.
    """

    which: str
    source: Hashable
    negated: bool
    axes: tuple[int, ...]


def _is_complex_linear(jaxpr: Jaxpr, inputs: Iterable[Var]) -> bool:
    tangents = set(inputs)
    parts: dict[Var, _Part] = {}
    broadcasts: dict[Var, Hashable] = {}

    def identity(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return repr(atom.val.tolist() if hasattr(atom.val, "tolist") else atom.val)
        return parts[atom][1:] if atom in parts else broadcasts.get(atom, atom)

    for equation in jaxpr.eqns:
        name, outputs = equation.primitive.name, equation.outvars
        operands = [atom for atom in equation.invars if isinstance(atom, Var)]
        if tangents.isdisjoint(operands):
            if name == "broadcast_in_dim":  # vmap makes one copy for each part.
                broadcasts[outputs[0]] = identity(equation.invars[0]), repr(equation.params)
            continue
        tangents.update(outputs)
        split = [parts[var] for var in operands if var in parts]
        if name in ("real", "imag"):
            parts[outputs[0]] = _Part(name, operands[0], False, _long_axes(outputs[0]))
        elif name == "complex":
            kinds = [part.which for part in split]
            if kinds != ["real", "imag"] or split[0][1:] != split[1][1:]:
                return False
        elif split:
            followed = _follow(split[0], equation, tuple(map(identity, equation.invars)))
            if followed is None:
                return False
            parts[outputs[0]] = followed
        elif _mixes_parts(equation) or not all(
            _is_complex_linear(inner, inner.invars) for inner in jaxprs_in_params(equation.params)
        ):
            return False
    return not any(isinstance(atom, Var) and atom in parts for atom in jaxpr.outvars)


def _follow(part: _Part, equation: JaxprEqn, operands: Hashable) -> _Part | None:
    """What an equation makes of a part, or None if mixed arithmetic has no such equation."""
    name, before, after = equation.primitive.name, equation.invars[0], equation.outvars[0]
    if name in ("mul", "div"):
        return _Part(part.which, (name, operands), False, _long_axes(after))
    if name == "neg":
        return part._replace(negated=not part.negated)
    if name == "broadcast_in_dim":
        places = equation.params["broadcast_dimensions"]
        return part._replace(axes=tuple(places[axis] - len(_shape(after)) for axis in part.axes))
    lengths = [[length for length in _shape(var) if length != 1] for var in (before, after)]
    if name == "reshape" and equation.params["dimensions"] is None and lengths[0] == lengths[1]:
        moved = dict(zip(_long_axes(before), _long_axes(after), strict=True))
        return part._replace(axes=tuple(moved[axis] for axis in part.axes))
    return None


def _mixes_parts(equation: JaxprEqn) -> bool:
    # A hand-written backward rule (custom_lin) cannot be seen into.
    if equation.primitive.name in ("conj", "abs", "custom_lin"):
        return True
    if equation.primitive.name == "convert_element_type" and is_complex(equation.invars[0].aval):
        return not is_complex(equation.outvars[0].aval)
    return False


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def _long_axes(atom: Any) -> tuple[int, ...]:
    shape = _shape(atom)
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] != 1)
