"""Run a program, and collect the log-probability of each random site on the way."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from samplers.programs.dependence import Path
from samplers.programs.marks import note_of
from samplers.programs.sites import Site, has_site
from samplers.programs.tracing import (
    PLAIN_CALLS,
    Program,
    called_program,
    evaluate,
    scan_parts,
    source_line,
)

Scored = tuple[list[Any], dict[Path, Array]]


def run_with_scores(program: Program, path: Path, *inputs: Any) -> Scored:
    """The outputs, and log p by site: stacked over a scan, and zero in a branch not taken."""
    jaxpr, scores = program.jaxpr, {}
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for index, equation in enumerate(jaxpr.eqns):
        outputs, found = _run_equation(equation, (*path, index), list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
        scores.update(found)
    return list(map(read, jaxpr.outvars)), scores


def _run_equation(equation: JaxprEqn, path: Path, inputs: list[Any]) -> Scored:
    name = equation.primitive.name
    if site := note_of(equation, Site):
        return evaluate(equation, inputs), {path: site.function(*inputs).log_prob}
    if not has_site(equation):
        return evaluate(equation, inputs), {}
    if name in PLAIN_CALLS:
        call = functools.partial(run_with_scores, called_program(equation), path)
        return (jax.checkpoint(call) if name == "remat2" else call)(*inputs)
    if name == "scan":
        return _run_scan(equation, path, inputs)
    if name == "cond":
        return _run_cond(equation, path, inputs)
    raise ValueError(
        f"A random site lies inside {name}, at {source_line(equation)}, where its score cannot be "
        "collected. Draw it outside, or in jit, vmap, scan, cond or a fori_loop of fixed length."
    )


def _run_scan(equation: JaxprEqn, path: Path, inputs: list[Any]) -> Scored:
    constants, carry, scanned = scan_parts(equation, inputs)
    body = Program.of(equation.params["jaxpr"])

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], Scored]:
        outputs, scores = run_with_scores(body, path, *constants, *carry, *rows)
        return outputs[: len(carry)], (outputs[len(carry) :], scores)

    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(turn, carry, scanned, **options)
    return carry + stacked[0], stacked[1]


def _run_cond(equation: JaxprEqn, path: Path, inputs: list[Any]) -> Scored:
    branches = [
        functools.partial(run_with_scores, Program.of(branch), (*path, k))
        for k, branch in enumerate(equation.params["branches"])
    ]
    index, *operands = inputs
    shapes = [jax.eval_shape(branch, *operands)[1] for branch in branches]
    zeros = {site: jnp.zeros_like(shape) for found in shapes for site, shape in found.items()}

    def padded(branch: Any, *operands: Any) -> Scored:
        outputs, scores = branch(*operands)
        return outputs, zeros | scores

    return jax.lax.switch(index, [functools.partial(padded, b) for b in branches], *operands)
