"""Arithmetic on vectors of real numbers, for kernels that are written as LLVM's instructions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from ansatz.numerics.kernels.lanes import WIDTH


def vector_type(dtype: np.dtype) -> ir.VectorType:
    return ir.VectorType(ir.FloatType() if dtype == np.float32 else ir.DoubleType(), WIDTH)


class Vector:
    """`WIDTH` real numbers in a program that is being built. Its arithmetic adds instructions."""

    def __init__(self, builder: ir.IRBuilder, value: Any, dtype: np.dtype) -> None:
        self.builder, self.value, self.limits = builder, value, np.finfo(dtype)

    @classmethod
    def loaded(cls, builder: ir.IRBuilder, address: Any, dtype: np.dtype) -> "Vector":
        address = builder.bitcast(address, vector_type(dtype).as_pointer())
        return cls(builder, builder.load(address, align=4), dtype)

    @classmethod
    def filled(cls, builder: ir.IRBuilder, address: Any, dtype: np.dtype) -> "Vector":
        """The one number at this address, in every lane."""
        empty, index = vector_type(dtype)(ir.Undefined), ir.IntType(32)
        first = builder.insert_element(empty, builder.load(address), index(0))
        everywhere = ir.VectorType(index, WIDTH)([0] * WIDTH)
        return cls(builder, builder.shuffle_vector(first, empty, everywhere), dtype)

    def store(self, address: Any) -> None:
        address = self.builder.bitcast(address, self.value.type.as_pointer())
        self.builder.store(self.value, address, align=4)

    def like(self, other: Any) -> "Vector":
        """Another vector, from a number or from an instruction."""
        if isinstance(other, int | float):
            other = self.value.type([float(other)] * WIDTH)
        return (
            other if isinstance(other, Vector) else Vector(self.builder, other, self.limits.dtype)
        )

    def _with(self, name: str, other: Any) -> "Vector":
        instruction = getattr(self.builder, name)
        return self.like(instruction(self.value, self.like(other).value, flags=("contract",)))

    def __add__(self, other: Any) -> "Vector":
        return self._with("fadd", other)

    def __sub__(self, other: Any) -> "Vector":
        return self._with("fsub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self._with("fmul", other)

    def __truediv__(self, other: Any) -> "Vector":
        return self._with("fdiv", other)

    def called(self, name: str, *others: "Vector") -> "Vector":
        """One of LLVM's own functions of it."""
        values, name = (
            [x.value for x in (self, *others)],
            f"llvm.{name}.v{WIDTH}f{self.limits.bits}",
        )
        kind = ir.FunctionType(self.value.type, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.like(self.builder.call(function, values))

    def where(self, relation: str, other: Any, then: Any, otherwise: Any) -> "Vector":
        """`then` where it stands in this relation to `other`. Only "!=" holds for NaN."""
        compare = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        holds = compare(relation, self.value, self.like(other).value)
        options = (self.like(option).value for option in (then, otherwise))
        return self.like(self.builder.select(holds, *options))

    def clipped(self, lowest: float, highest: float) -> "Vector":
        below = self.where(">", highest, highest, self)
        return below.where("<", lowest, lowest, below)

    def _integers(self, value: int) -> Any:
        return ir.VectorType(ir.IntType(self.limits.bits), WIDTH)([value] * WIDTH)

    def _bits(self) -> Any:
        return self.builder.bitcast(self.value, self._integers(0).type)

    def _from_bits(self, bits: Any) -> "Vector":
        return self.like(self.builder.bitcast(bits, self.value.type))

    def power_of_two(self) -> "Vector":
        """2ⁿ for whole n. The sum puts the biased exponent in the lowest bits."""
        shifted = self + (2**self.limits.nmant + self.limits.maxexp - 1)
        return self._from_bits(self.builder.shl(shifted._bits(), self._integers(self.limits.nmant)))

    def mantissa_and_exponent(self) -> tuple["Vector", "Vector"]:
        """m in [1, 2) and n, of a positive number m · 2ⁿ."""
        builder, digits = self.builder, self.limits.nmant
        fraction = builder.and_(self._bits(), self._integers(2**digits - 1))
        biased = builder.lshr(self._bits(), self._integers(digits))
        exponent = self.like(builder.sitofp(biased, self.value.type)) - (self.limits.maxexp - 1)
        return self._from_bits(builder.or_(fraction, self.like(1)._bits())), exponent


def tile_columns(dtype: np.dtype) -> int:
    """So many vectors fill a quarter of the registers. Three such rows leave room for factors."""
    # Those of Numba's target, which names the kernel on disk, and may differ from this processor's.
    features = cpu_target.target_context.codegen().magic_tuple()[-1].split(",")
    registers = 2048 if "+avx512f" in features else 512
    return registers // (4 * WIDTH * dtype.itemsize)


def tile_of_products(
    builder: ir.IRBuilder,
    dtype: np.dtype,
    shape: tuple[int, int],
    terms: Any,
    factors: tuple[Callable[[Any, int], Vector], Callable[[Any, int], Vector]],
) -> list[Vector]:
    """Σₖ left(k, i) · right(k, j) for each (i, j) in turn, summed within the registers."""
    (rows, columns), (left, right), zero = shape, factors, vector_type(dtype)(None)
    sums = [cgutils.alloca_once_value(builder, zero) for _ in range(rows * columns)]
    with cgutils.for_range(builder, terms) as term:
        lefts = [left(term.index, row) for row in range(rows)]
        for column in range(columns):
            factor = right(term.index, column)
            for own, total in zip(lefts, sums[column::columns], strict=True):
                builder.store((own * factor + builder.load(total)).value, total)
    return [Vector(builder, builder.load(total), dtype) for total in sums]
