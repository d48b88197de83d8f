"""Notes left in a traced program for the transformations to find. To all else they are identities.

A mark passes its values through. Its other operands are what the note's function needs, so that
`jit`, `vmap` and `scan` carry them along as they do any array.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from samplers.programs.tracing import Program, trace

N = TypeVar("N", bound="Note")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Note:
    """function: of all the mark's operands, values first.

    paired: how many operands after the values match them entry for entry.
    vmaps: how many `vmap`s have each put an axis in front of the values.
    """

    name: str
    function: Callable[..., PyTree]
    paired: int = 0
    vmaps: int = 0

    def __repr__(self) -> str:
        return self.name


_mark = Primitive("mark")
_mark.multiple_results = True


def mark(note: Note, values: Sequence[Array], others: Sequence[Any] = ()) -> list[Array]:
    return list(_mark.bind(*values, *others, note=note, count=len(values)))


def note_of(equation: JaxprEqn, kind: type[N]) -> N | None:
    note = equation.params["note"] if equation.primitive is _mark else None
    return note if isinstance(note, kind) else None


def hoisted(fun: Callable[..., PyTree], *args: Array) -> tuple[Callable[..., PyTree], list[Any]]:
    """`fun` as a pure function of `args` and then of all that it closes over, and those arrays."""
    (jaxpr, consts), shapes = trace(fun, *args)
    structure, count = jax.tree.structure(shapes), len(args)

    def function(*operands: Any) -> PyTree:
        return jax.tree.unflatten(structure, Program(jaxpr, operands[count:])(*operands[:count]))

    return function, list(consts)


def _values(*operands: Any, note: Note, count: int) -> list[Any]:
    return list(operands[:count])


def _jvp(primals: Any, tangents: Any, *, note: Note, count: int) -> tuple[list[Any], list[Any]]:
    return mark(note, primals[:count], primals[count:]), list(tangents[:count])


def _batch(operands: Any, axes: Any, *, note: Note, count: int) -> tuple[list[Any], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    in_axes = tuple(
        0 if axis is not None or k < count + note.paired else None for k, axis in enumerate(axes)
    )
    moved = [
        x if wanted is None else batching.bdim_at_front(x, axis, size)
        for x, axis, wanted in zip(operands, axes, in_axes, strict=True)
    ]
    function = jax.vmap(note.function, in_axes)
    note = dataclasses.replace(note, function=function, vmaps=note.vmaps + 1)
    return mark(note, moved[:count], moved[count:]), [0] * count


_mark.def_impl(_values)
_mark.def_abstract_eval(_values)
ad.primitive_jvps[_mark] = _jvp
batching.primitive_batchers[_mark] = _batch
mlir.register_lowering(_mark, lambda context, *operands, **params: _values(*operands, **params))
