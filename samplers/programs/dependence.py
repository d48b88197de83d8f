"""Which random sites each output of a program depends on, and along which axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from samplers.programs.axes import follow_axis, shape_of
from samplers.programs.marks import Note, note_of
from samplers.programs.sites import Site
from samplers.programs.tracing import CALLS, Program, called_program, scan_parts

# The positions of the equations that lead to a site, through any calls, scans and branches.
Path = tuple[int, ...]

# For each axis of a site's log-probability, stacked over the scans around it: the axis of an array
# whose entry i depends on the site's entry i alone, or None. In the body of a scan at depth d, −d
# stands for that scan's axis.
Links = tuple[int | None, ...]
Sources = dict[Path, Links]


def find_sources(jaxpr: Jaxpr) -> tuple[dict[Path, Site], list[Sources]]:
    """The program's sites in order, and the sources of each output."""
    search = _Search()
    return search.sites, search.program(jaxpr, [{} for _ in jaxpr.invars], (), 0)


def _merged(several: Sequence[Sources]) -> Sources:
    merged: Sources = {}
    for path, links in (item for sources in several for item in sources.items()):
        pairs = zip(merged.get(path, links), links, strict=True)
        merged[path] = tuple(a if a == b else None for a, b in pairs)
    return merged


def _relinked(sources: Sources, move: Callable[[int], int | None]) -> Sources:
    return {
        path: tuple(None if axis is None else move(axis) for axis in links)
        for path, links in sources.items()
    }


def _moved(sources: Sources, move: Callable[[int], int | None]) -> Sources:
    """The links after an operation that moves the array's own axes."""
    return _relinked(sources, lambda axis: axis if axis < 0 else move(axis))


class _Search:
    def __init__(self) -> None:
        self.sites: dict[Path, Site] = {}

    def program(self, jaxpr: Any, inputs: list[Sources], path: Path, depth: int) -> list[Sources]:
        jaxpr = Program.of(jaxpr).jaxpr
        found = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Sources:
            return {} if isinstance(var, Literal) else found.get(var, {})

        for index, equation in enumerate(jaxpr.eqns):
            outputs = self._equation(
                equation, list(map(read, equation.invars)), (*path, index), depth
            )
            found.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(
        self, equation: JaxprEqn, inputs: list[Sources], path: Path, depth: int
    ) -> list[Sources]:
        name = equation.primitive.name
        if site := note_of(equation, Site):
            return self._site(site, equation, inputs, path, depth)
        if note_of(equation, Note):
            return inputs[: len(equation.outvars)]
        if name in CALLS:
            return self.program(called_program(equation), inputs, path, depth)
        if name == "scan":
            return self._scan(equation, inputs, path, depth + 1)
        if name == "while":
            return self._while(equation.params, inputs, path, depth)
        if name == "cond":
            branches = [
                self.program(branch, inputs[1:], (*path, k), depth)
                for k, branch in enumerate(equation.params["branches"])
            ]
            return [_merged([inputs[0], *options]) for options in zip(*branches, strict=True)]
        return [
            _merged(
                [
                    _moved(sources, functools.partial(follow_axis, equation, k, output=output))
                    for k, sources in enumerate(inputs)
                ]
            )
            for output in range(len(equation.outvars))
        ]

    def _site(
        self, site: Site, equation: JaxprEqn, inputs: list[Sources], path: Path, depth: int
    ) -> list[Sources]:
        self.sites[path] = site
        batch = jax.eval_shape(site.function, *(var.aval for var in equation.invars)).log_prob.shape
        scans = tuple(-d for d in range(1, depth + 1))

        def links(value: Any) -> Links:
            leads = shape_of(value)[: len(batch)] == batch
            return scans + tuple(k if leads and n > 1 else None for k, n in enumerate(batch))

        return [sources | {path: links(v)} for sources, v in zip(inputs, equation.outvars)]  # noqa: B905

    def _scan(
        self, equation: JaxprEqn, inputs: list[Sources], path: Path, depth: int
    ) -> list[Sources]:
        constants, carry, scanned = scan_parts(equation, inputs)
        rows = [_moved(sources, lambda axis: axis - 1 if axis else -depth) for sources in scanned]

        def turn(carry: list[Sources]) -> list[Sources]:
            outputs = self.program(equation.params["jaxpr"], constants + carry + rows, path, depth)
            carried = [_relinked(s, lambda axis: None if axis == -depth else axis) for s in outputs]
            return carried[: len(carry)] + outputs[len(carry) :]

        def stacked(axis: int) -> int:
            return 0 if axis == -depth else axis + (axis >= 0)

        carry = _fixed_point(turn, carry)
        return carry + [_relinked(sources, stacked) for sources in turn(carry)[len(carry) :]]

    def _while(self, params: Any, inputs: list[Sources], path: Path, depth: int) -> list[Sources]:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]

        def turn(carry: list[Sources]) -> list[Sources]:
            test = self.program(params["cond_jaxpr"], inputs[:first] + carry, (*path, 0), depth)
            body = self.program(
                params["body_jaxpr"], inputs[first:second] + carry, (*path, 1), depth
            )
            return [_merged([*test, sources]) for sources in body]

        return _fixed_point(turn, inputs[second:])


def _fixed_point(
    turn: Callable[[list[Sources]], list[Sources]], carry: list[Sources]
) -> list[Sources]:
    while True:
        grown = [_merged(pair) for pair in zip(carry, turn(carry), strict=False)]
        if grown == carry:
            return carry
        carry = grown
