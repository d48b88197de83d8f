"""The kernel that runs a list of instructions on 16 configurations at a time.

Its memory is a row of slots. Each holds one number of the network, for 16 configurations. An
instruction lists the slots that it reads and writes, so the kernel knows nothing of shapes, and
one compiled kernel serves every network.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ansatz.numerics.any_network.formulas import FORMULAS, operand_count
from ansatz.numerics.kernels.foreign import data, length, workers
from ansatz.numerics.kernels.lanes import WIDTH, filled, store
from ansatz.numerics.kernels.vectors import Vector, tile_columns, tile_of_products, vector_type

# The kernel's arrays: what it reads, and then what it writes.
CODE, WEIGHTS, CONSTANTS, INPUTS, OUTPUTS, MEMORY = range(6)
LOAD, STORE = "load", "store"
STEPS = [LOAD, STORE, *FORMULAS]
# The elements that a chain holds in the registers.
GROUP = 8


class Tile(NamedTuple):
    """The part of a matrix product that stays in the registers while its sums are taken.

    by_weights: whether the right factor is the same for all configurations, and so has no slots.
    """

    rows: int
    columns: int
    by_weights: bool


def tiles(dtype: np.dtype) -> list[Tile]:
    """A product's instruction begins with its tile's number, from 1. A chain's begins with 0."""
    columns = tile_columns(dtype)
    return [Tile(3, columns, True), Tile(1, 3 * columns, True), Tile(3, columns, False)]


class _Writer:
    """Writes the loops of each operation. Positions count the words of the code."""

    def __init__(self, builder: ir.IRBuilder, dtype: np.dtype, pointers: list[Any]) -> None:
        self.builder, self.dtype = builder, dtype
        self.code, self.weights, self.memory = pointers

    def at(self, start: Any, offset: Any, stride: Any = 1) -> Any:
        offset, stride = (start.type(x) if isinstance(x, int) else x for x in (offset, stride))
        return self.builder.add(start, self.builder.mul(offset, stride))

    def word(self, position: Any) -> Any:
        word = self.builder.load(self.builder.gep(self.code, [position]))
        return self.builder.zext(word, position.type)

    def slot(self, position: Any) -> Any:
        return self.builder.gep(self.memory, [self.word(position)])

    def read(self, position: Any) -> Vector:
        return Vector.loaded(self.builder, self.slot(position), self.dtype)

    def weight(self, index: Any) -> Vector:
        return Vector.filled(self.builder, self.builder.gep(self.weights, [index]), self.dtype)

    def chain(self, start: Any) -> Any:
        """Elementwise steps, each on the result of the last, for a group of elements at a time.

        The words are the numbers of groups and of steps, the steps, and the slots that each takes.
        """
        builder, groups, count = self.builder, self.word(start), self.word(self.at(start, 1))
        steps = self.at(start, 2)
        position = cgutils.alloca_once_value(builder, self.at(steps, count))
        held = [cgutils.alloca_once(builder, vector_type(self.dtype)) for _ in range(GROUP)]
        with cgutils.for_range(builder, groups), cgutils.for_range(builder, count) as step:
            first = builder.load(position)
            for name in self.cases(self.word(self.at(steps, step.index)), STEPS):
                slots = 1 if name in (LOAD, STORE) else operand_count(name) - 1
                for element, register in enumerate(held):
                    own = [self.at(first, k * GROUP + element) for k in range(slots)]
                    value = Vector(builder, builder.load(register), self.dtype)
                    if name == STORE:
                        value.store(self.slot(own[0]))
                    elif name == LOAD:
                        value = self.read(own[0])
                    else:
                        value = FORMULAS[name](value, *map(self.read, own))
                    builder.store(value.value, register)
                builder.store(self.at(first, slots * GROUP), position)
        return builder.load(position)

    def cases(self, number: Any, options: list[Any]) -> Iterator[Any]:
        """What is written while an option is yielded runs if `number` is its place in the list."""
        builder, after = self.builder, self.builder.append_basic_block()
        switch = builder.switch(number, after)
        for place, option in enumerate(options):
            switch.add_case(number.type(place), case := builder.append_basic_block())
            builder.position_at_end(case)
            yield option
            builder.branch(after)
        builder.position_at_end(after)

    def product(self, tile: Tile, start: Any) -> Any:
        """The words are five numbers, and the slots of the left factor, the right and the result.

        The axes of a factor are (matrix, tile, term, row or column within the tile).
        """
        builder, at = self.builder, self.at
        matrices, down, across, terms, offset = (self.word(at(start, k)) for k in range(5))
        left_size, right_size = (builder.mul(terms, terms.type(n)) for n in tile[:2])
        strips, size = builder.mul(matrices, down), tile.rows * tile.columns
        left = at(start, 5)
        right = results = at(left, strips, left_size)
        if tile.by_weights:
            right = offset
        else:
            results = at(right, builder.mul(matrices, across), right_size)
        with cgutils.for_range(builder, strips) as strip:
            first_panel = builder.mul(builder.udiv(strip.index, down), across)
            with cgutils.for_range(builder, across) as panel:
                own_right = at(right, builder.add(first_panel, panel.index), right_size)
                own_results = at(results, at(panel.index, strip.index, across), size)
                self._tile(tile, terms, at(left, strip.index, left_size), own_right, own_results)
        return at(results, builder.mul(strips, across), size)

    def _tile(self, tile: Tile, terms: Any, left: Any, right: Any, results: Any) -> None:
        at, read_right = self.at, self.weight if tile.by_weights else self.read
        factors = (
            lambda term, row: self.read(at(at(left, term, tile.rows), row)),
            lambda term, column: read_right(at(at(right, term, tile.columns), column)),
        )
        sums = tile_of_products(self.builder, self.dtype, tile[:2], terms, factors)
        for index, total in enumerate(sums):
            total.store(self.slot(at(results, index)))


@intrinsic
def _execute(typing_context: Any, code: Any, weights: Any, memory: Any, position: Any) -> Any:
    """Run the instruction at this position, and return that of the next."""
    dtype = np.dtype(memory.dtype.name)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = zip(signature.args[:3], arguments[:3], strict=True)
        pointers = [context.make_array(kind)(context, builder, x).data for kind, x in arrays]
        writer, position = _Writer(builder, dtype, pointers), arguments[3]
        start, following = writer.at(position, 1), cgutils.alloca_once_value(builder, position)
        for tile in writer.cases(writer.word(position), [None, *tiles(dtype)]):
            builder.store(writer.product(tile, start) if tile else writer.chain(start), following)
        return builder.load(following)

    return types.intp(code, weights, memory, types.intp), generate


def _operate(frame: int, operation: int, thread: int, stop: int, like: np.ndarray) -> None:
    """The first slots hold the constants and then the inputs. The code ends with the outputs'."""
    blocks, threads = length(frame, INPUTS, 0), length(frame, MEMORY, 0)
    widths = length(frame, INPUTS, 2), length(frame, OUTPUTS, 2)
    code = numba.carray(data(frame, CODE), length(frame, CODE, 0), np.int32)
    weights = numba.carray(data(frame, WEIGHTS), length(frame, WEIGHTS, 0), like.dtype)
    constants = numba.carray(data(frame, CONSTANTS), length(frame, CONSTANTS, 0), like.dtype)
    inputs = numba.carray(data(frame, INPUTS), (blocks, WIDTH, widths[0]), like.dtype)
    outputs = numba.carray(data(frame, OUTPUTS), (blocks, WIDTH, widths[1]), like.dtype)
    memories = numba.carray(data(frame, MEMORY), (threads, length(frame, MEMORY, 1)), like.dtype)
    memory, end = memories[thread], len(code) - widths[1]

    for slot in range(len(constants)):
        store(memory, slot, filled(constants[slot]))
    for block in range(blocks * thread // threads, blocks * (thread + 1) // threads):
        for entry in range(widths[0]):
            for lane in range(WIDTH):
                memory[(len(constants) + entry) * WIDTH + lane] = inputs[block, lane, entry]
        position = 0
        while position < end:
            position = _execute(code, weights, memory, position)
        for entry in range(widths[1]):
            for lane in range(WIDTH):
                outputs[block, lane, entry] = memory[code[end + entry] + lane]


worker = workers("any_network", _operate)
