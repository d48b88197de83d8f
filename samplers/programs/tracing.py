"""Traced programs: what the transformations need of a jaxpr, on every supported JAX."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import PyTree

# Primitives that only call a program, and the parameter that holds it.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
CALLS = PLAIN_CALLS | CUSTOM_CALLS

# Source lines should be the user's, not this package's.
source_info_util.register_exclusion(str(Path(__file__).parents[1]) + os.sep)


class Program(NamedTuple):
    """A jaxpr and the values that it closes over."""

    jaxpr: Jaxpr
    consts: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Program":
        """From a jaxpr, closed or not."""
        return cls(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))

    def __call__(self, *args: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *args)


def trace(fun: Callable[..., PyTree], *args: PyTree) -> tuple[Program, PyTree]:
    """The program of `fun` over the leaves of `args`, and the shapes of its output."""
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    return Program.of(closed), shapes


def evaluate(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def called_program(equation: JaxprEqn) -> Program:
    return Program.of(equation.params[CALLS[equation.primitive.name]])


def library_name(equation: JaxprEqn) -> str | None:
    """The name of the function of JAX's own that an equation calls, if it calls one."""
    if equation.primitive.name not in CALLS:
        return None
    info = called_program(equation).jaxpr.debug_info
    in_library = (info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep)
    return info.func_name if in_library else None


def scan_parts(equation: JaxprEqn, inputs: Sequence[Any]) -> tuple[list[Any], ...]:
    """One item for each input of a scan, split into constants, carry and scanned arrays."""
    params = equation.params
    if "ft_in" in params:
        constants, carry, _ = map(len, params["ft_in"].unpack())
    else:
        constants, carry = params["num_consts"], params["num_carry"]
    end = constants + carry
    return list(inputs[:constants]), list(inputs[constants:end]), list(inputs[end:])


def source_line(equation: JaxprEqn | None = None) -> str:
    """Where the user's code made an equation, or where it is now."""
    info = equation.source_info if equation else source_info_util.current()
    return source_info_util.summarize(info)
