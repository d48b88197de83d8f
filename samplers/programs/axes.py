"""Where an axis of an operation's input ends up in its output, if its entries stay apart."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp complex conj convert_element_type
    copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma
    fmuladd ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow random_gamma real reduce_precision regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square stage stop_gradient sub tan tanh tanpi xor zeta
    """.split()  # noqa: SIM905
)
# These keep every axis that they leave at its length and do not name.
_ALONG_AN_AXIS = frozenset(
    """concatenate cumlogsumexp cummax cummin cumprod cumsum dynamic_slice dynamic_update_slice rev
    slice sort split tile top_k""".split()  # noqa: SIM905
)
_REMOVING = frozenset(
    """argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum squeeze
    unstack""".split()  # noqa: SIM905
)


def follow_axis(equation: JaxprEqn, position: int, axis: int, output: int) -> int | None:
    """The output's axis whose entry i sees only entry i along `axis` of input `position`.

    None if there is none, or the operation is not known here, which is always safe.
    """
    before, after = shape_of(equation.invars[position]), shape_of(equation.outvars[output])
    found = _candidate(equation.primitive.name, equation.params, position, axis, before, after)
    fits = found is not None and found < len(after) and after[found] == before[axis]
    return found if fits else None


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _candidate(
    name: str, params: Any, position: int, axis: int, before: Sequence[int], after: Sequence[int]
) -> int | None:
    if name in ELEMENTWISE:
        return axis
    if name in _ALONG_AN_AXIS:
        return None if axis in _named_axes(params) else axis
    if name in _REMOVING:
        return _rank(axis, other_axes(len(before), _named_axes(params)))
    if name == "stack":
        return axis + (axis >= params["axis"])
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "transpose":
        return list(params["permutation"]).index(axis)
    if name == "pad":
        return None if any(params["padding_config"][axis]) else axis
    if name == "reshape" and params["dimensions"] is None:
        wanted = math.prod(before[:axis]), before[axis]
        return _rank(wanted, [(math.prod(after[:k]), n) for k, n in enumerate(after)])
    if name == "dot_general":
        return _through_product(
            params["dimension_numbers"], position, axis, len(before), len(after)
        )
    if name == "conv_general_dilated" and params["batch_group_count"] == 1:
        numbers = params["dimension_numbers"]
        return numbers.out_spec[0] if (position, axis) == (0, numbers.lhs_spec[0]) else None
    if name == "gather":
        return _through_gather(params["dimension_numbers"], position, axis, len(before), len(after))
    if name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        return _through_scatter(numbers, position, axis, len(before), len(after))
    return None


def _named_axes(params: Any) -> list[int]:
    values = [params[key] for key in ("axis", "axes", "dimension", "dimensions") if key in params]
    return [axis for value in values for axis in (value if hasattr(value, "__len__") else [value])]


def other_axes(ndim: int, *excluded: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if not any(axis in group for group in excluded)]


def _rank(item: Any, items: Sequence[Any]) -> int | None:
    return list(items).index(item) if item in items else None


def _matching(axis: int | None, sources: Sequence[int], targets: Sequence[int]) -> int | None:
    return dict(zip(sources, targets, strict=False)).get(axis)  # type: ignore[arg-type]


def _through_product(numbers: Any, position: int, axis: int, ndim: int, out: int) -> int | None:
    """The output holds the batch axes, then the free axes of the left and of the right."""
    contracted, batch = numbers[0][position], numbers[1][position]
    free = other_axes(ndim, contracted, batch)
    start = out - len(free) if position else len(batch)
    return _matching(axis, [*batch, *free], [*range(len(batch)), *range(start, out)])


def _through_gather(numbers: Any, position: int, axis: int, ndim: int, out: int) -> int | None:
    by_index = other_axes(out, numbers.offset_dims)
    if position == 1:
        return _matching(axis, range(ndim - 1), by_index)
    batching = numbers.operand_batching_dims
    sliced = other_axes(ndim, numbers.collapsed_slice_dims, batching)
    targets = [*numbers.offset_dims, *(by_index[k] for k in numbers.start_indices_batching_dims)]
    return _matching(axis, [*sliced, *batching], targets)


def _through_scatter(numbers: Any, position: int, axis: int, ndim: int, out: int) -> int | None:
    if position == 0:
        return axis
    batching, windows = numbers.operand_batching_dims, numbers.update_window_dims
    if position == 2 and axis in windows:
        return _matching(axis, windows, other_axes(out, numbers.inserted_window_dims, batching))
    index_axis = _rank(axis, other_axes(ndim, windows)) if position == 2 else axis
    return _matching(index_axis, numbers.scatter_indices_batching_dims, batching)
