"""The kernel's instructions, put in an order and in slots that keep its numbers in the caches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ansatz.numerics.any_network.kernel import Tile, operations
from ansatz.numerics.kernels.lanes import WIDTH

# A chain of elementwise operations takes so many elements at a time, which stay in the first cache.
STRIP = 64


class Instruction(NamedTuple):
    """Each number of the network has a label. These arrays hold labels, until slots replace them.

    header: a product's sizes, and where its weights begin.
    """

    operation: str | Tile
    result: np.ndarray
    operands: list[np.ndarray]
    header: tuple[int, ...] = ()

    def continues(self, chain: list["Instruction"]) -> bool:
        """Whether each of its elements needs only the same element of the chain's results."""
        if self.header or chain[0].header or self.result.size != chain[0].result.size:
            return False
        return all(
            operand.max() < chain[0].result[0]
            or any(np.array_equal(operand, earlier.result) for earlier in chain)
            for operand in self.operands
        )

    def strip(self, start: int) -> "Instruction":
        result, *operands = (x[start : start + STRIP] for x in (self.result, *self.operands))
        return Instruction(self.operation, result, operands)


class Code(NamedTuple):
    words: np.ndarray
    slots: int


def assembled(
    instructions: list[Instruction], given: np.ndarray, outputs: np.ndarray, dtype: np.dtype
) -> Code:
    """given: the labels of the constants and then of the inputs, which take the first slots.

    The slot that was freed last is used next, as it is the likeliest to be in the cache.
    """
    instructions = list(_in_strips(instructions))
    labels = max(given.max(), instructions[-1].result.max()) + 1
    last_use = np.zeros(labels, np.int32)
    for index, instruction in enumerate(instructions):
        for array in (instruction.result, *instruction.operands):
            last_use[array] = index
    last_use[given] = last_use[outputs] = len(instructions)
    order = np.argsort(last_use, kind="stable")
    ending = np.split(order, np.searchsorted(last_use[order], np.arange(1, len(instructions) + 1)))

    slots = np.zeros(labels, np.int32)
    slots[given] = np.arange(len(given))
    free, top = np.arange(labels)[::-1].copy(), labels - len(given)
    words = []
    for instruction, ended in zip(instructions, ending, strict=False):
        result = instruction.result.ravel()
        top -= len(result)
        slots[result] = free[top : top + len(result)][::-1]
        free[top : top + len(ended)] = slots[ended][::-1]
        top += len(ended)
        words += _words(instruction, slots, dtype)
    words.append(WIDTH * slots[outputs])
    return Code(np.concatenate(words).astype(np.int32), int(slots.max()) + 1)


def _words(instruction: Instruction, slots: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    operation = operations(dtype).index(instruction.operation)
    result, *operands = (
        WIDTH * slots[x].ravel() for x in (instruction.result, *instruction.operands)
    )
    if instruction.header:
        return [np.array([operation, *instruction.header]), *operands, result]
    return [np.array([operation, len(result)]), np.stack([result, *operands], axis=1).ravel()]


def _in_strips(instructions: list[Instruction]) -> Iterator[Instruction]:
    chains = [instructions[:1]]
    for instruction in instructions[1:]:
        if instruction.continues(chains[-1]):
            chains[-1].append(instruction)
        else:
            chains.append([instruction])
    for chain in chains:
        if len(chain) == 1:
            yield chain[0]
            continue
        for strip in range(math.ceil(chain[0].result.size / STRIP)):
            yield from (instruction.strip(strip * STRIP) for instruction in chain)
