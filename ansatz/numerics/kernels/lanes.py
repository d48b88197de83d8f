"""Sixteen real or complex numbers as one value in a kernel, which a CPU works on at once.

The compiler would not find this form by itself for a product of complex numbers. In memory, a
complex value holds its 16 real parts and then its 16 imaginary ones, as `packed` writes them.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, pack_array, unpack_tuple
from numba.extending import intrinsic, models, overload, register_model

from ansatz.numerics.hyperbolic import parts

WIDTH = 16
# A product and a sum may merge into one instruction.
_FLAGS = ("contract",)


def packed(array: Array) -> Array:
    """An array whose last axis is a multiple of `WIDTH` long, as `load` reads it."""
    return jnp.stack(parts(array.reshape(*array.shape[:-1], -1, WIDTH)), axis=-2)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.real = dtype, getattr(dtype, "underlying_float", dtype)
        self.part_count = 1 if self.real == dtype else 2
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        vector = ir.VectorType(manager.lookup(lanes.real).get_value_type(), WIDTH)
        super().__init__(manager, lanes, ir.ArrayType(vector, lanes.part_count))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    kind = context.get_value_type(Lanes(signature.args[0].dtype))
    return builder.gep(builder.bitcast(array.data, kind.as_pointer()), [arguments[1]])


@intrinsic
def load(typing_context: Any, array: Any, block: Any) -> Any:
    """That block of 16 numbers, counted through the whole array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Lanes(array.dtype)(array, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, block: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, lanes), generate


@intrinsic
def filled(typing_context: Any, number: Any) -> Any:
    """A real number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(arguments[0].type, WIDTH)(ir.Undefined)
        first = builder.insert_element(vector, arguments[0], ir.IntType(32)(0))
        everywhere = ir.VectorType(ir.IntType(32), WIDTH)([0] * WIDTH)
        return pack_array(builder, [builder.shuffle_vector(first, vector, everywhere)])

    return Lanes(number)(number), generate


def _sum(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    return [builder.fadd(x, y, flags=_FLAGS) for x, y in zip(a, b, strict=True)]


def _product(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    terms = [builder.fmul(x, y, flags=_FLAGS) for x in a for y in b]
    if len(a) == 1:
        return terms
    return [builder.fsub(terms[0], terms[3], flags=_FLAGS), *_sum(builder, terms[1:2], terms[2:3])]


def _quotient(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    """By the reciprocal, which two quotients with one denominator share."""
    one = ir.Constant(b[0].type, [1.0] * WIDTH)
    if len(b) == 1:
        return _product(builder, a, [builder.fdiv(one, b[0])])
    conjugate = [b[0], builder.fneg(b[1])]
    scale = builder.fdiv(one, _product(builder, b, conjugate)[0])
    return _product(builder, a, [builder.fmul(part, scale) for part in conjugate])


def _smaller(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    """The smaller modulus to within √2, as the real part."""

    def larger(x: Any, y: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, y), x, y)

    sizes = [[larger(part, builder.fneg(part)) for part in each] for each in (a, b)]
    first, second = (larger(size[0], size[-1]) for size in sizes)
    least = builder.select(builder.fcmp_ordered("<", first, second), first, second)
    return [least, ir.Constant(least.type, None)][: len(a)]


def _lane_by_lane(combine: Callable[..., list[Any]]) -> Any:
    @intrinsic
    def combined(typing_context: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = (unpack_tuple(builder, x) for x in arguments)
            return pack_array(builder, combine(builder, *operands))

        return a(a, b), generate

    return combined


def _over_lanes(combine: Callable[..., list[Any]]) -> Any:
    @intrinsic
    def reduced(typing_context: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vectors, width = unpack_tuple(builder, arguments[0]), WIDTH
            while width := width // 2:
                masks = [list(range(start, start + width)) for start in (0, width)]
                masks = [ir.VectorType(ir.IntType(32), width)(mask) for mask in masks]
                halves = ([builder.shuffle_vector(v, v, mask) for v in vectors] for mask in masks)
                vectors = combine(builder, *halves)
            numbers = [builder.extract_element(vector, ir.IntType(32)(0)) for vector in vectors]
            if len(numbers) == 1:
                return numbers[0]
            number = context.make_complex(builder, lanes.dtype)
            number.real, number.imag = numbers
            return number._getvalue()

        return lanes.dtype(lanes), generate

    return reduced


@intrinsic
def hypotenuse(typing_context: Any, lanes: Any) -> Any:
    """√(1 + x²), of real numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = unpack_tuple(builder, arguments[0])
        kind = x[0].type
        name = f"llvm.sqrt.v{WIDTH}f{lanes.real.bitwidth}"
        root = get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
        squares = _sum(builder, _product(builder, x, x), [ir.Constant(kind, [1.0] * WIDTH)])
        return pack_array(builder, [builder.call(root, squares)])

    return lanes(lanes), generate


def _define(symbol: Callable[..., Any], combine: Callable[..., list[Any]]) -> None:
    function = _lane_by_lane(combine)

    @overload(symbol)
    def on_lanes(a: Any, b: Any) -> Any:
        def combined(a: Any, b: Any) -> Any:
            return function(a, b)

        return combined if isinstance(a, Lanes) and a == b else None


_define(operator.add, _sum)
_define(operator.mul, _product)
_define(operator.truediv, _quotient)
smaller, smallest, product = _lane_by_lane(_smaller), _over_lanes(_smaller), _over_lanes(_product)
total = _over_lanes(_sum)
