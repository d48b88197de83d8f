"""The kernel's instructions, and slots for their numbers that keep those in the caches.

Each number of the network has a label. Operations name labels, and instructions name slots.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ansatz.numerics.any_network.kernel import GROUP, LOAD, STEPS, STORE
from ansatz.numerics.kernels.lanes import WIDTH

# A chain gets slots for so many elements at a time, so that the next ones can reuse them.
STRIP = 32 * GROUP
COMMUTING = ("add", "mul")


class Elementwise(NamedTuple):
    """A formula for each element. The labels of its result are consecutive."""

    formula: str
    result: np.ndarray
    operands: list[np.ndarray]

    def continues(self, chain: list["Elementwise"]) -> bool:
        """Whether each of its elements needs only the same element of the chain's results."""
        return self.result.size == chain[0].result.size and all(
            np.array_equal(operand, earlier.result)
            or not ((earlier.result[0] <= operand) & (operand <= earlier.result[-1])).any()
            for operand in self.operands
            for earlier in chain
        )


class Instruction(NamedTuple):
    """Its words are the header, and then the slots of `labels`. written: those that are new."""

    header: list[int]
    labels: np.ndarray
    written: np.ndarray


class Code(NamedTuple):
    words: np.ndarray
    slots: int


def assembled(
    operations: list[Elementwise | Instruction], given: np.ndarray, outputs: np.ndarray, count: int
) -> Code:
    """given: the labels of the constants and then of the inputs, which take the first slots.

    count: of all labels. The slot that was freed last is used next, as it is still in the cache.
    """
    named = [x.operands if isinstance(x, Elementwise) else [x.labels] for x in operations]
    reads = np.bincount(
        np.concatenate([outputs, *(x for each in named for x in each)]), None, count
    )
    instructions = list(_in_chains(operations, reads))
    last_use = np.full(count, len(instructions))
    for index, instruction in enumerate(instructions):
        last_use[instruction.labels] = index
    last_use[given] = last_use[outputs] = len(instructions)
    order = np.argsort(last_use, kind="stable")
    ending = np.split(order, np.searchsorted(last_use[order], np.arange(len(instructions)) + 1))

    slots = np.zeros(count, np.int32)
    slots[given] = np.arange(len(given))
    free, top = np.arange(count)[::-1].copy(), count - len(given)
    words = []
    for (header, labels, written), ended in zip(instructions, ending, strict=False):
        top -= len(written)
        slots[written] = free[top : top + len(written)][::-1]
        free[top : top + len(ended)] = slots[ended][::-1]
        top += len(ended)
        words += [np.array(header), WIDTH * slots[labels]]
    words.append(WIDTH * slots[outputs])
    return Code(np.concatenate(words).astype(np.int32), int(slots.max()) + 1)


def _in_chains(
    operations: list[Elementwise | Instruction], reads: np.ndarray
) -> Iterator[Instruction]:
    chain = list[Elementwise]()
    for operation in operations:
        if chain and not (isinstance(operation, Elementwise) and operation.continues(chain)):
            yield from _fused(chain, reads)
            chain = []
        if isinstance(operation, Elementwise):
            chain.append(operation)
        else:
            yield operation
    yield from _fused(chain, reads) if chain else ()


def _fused(chain: list[Elementwise], reads: np.ndarray) -> Iterator[Instruction]:
    """A result stays in the registers for the next step, and is stored only if another reads it."""
    steps, arrays, stored = [], [], []
    operands = [list(each.operands) for each in chain]
    is_handed_on = []
    for earlier, later, own in zip(chain, chain[1:], operands[1:], strict=False):
        if later.formula in COMMUTING and np.array_equal(own[1], earlier.result):
            own.reverse()
        is_handed_on.append(np.array_equal(own[0], earlier.result))
    links = zip(chain, operands, [False, *is_handed_on], [*is_handed_on, False], strict=True)
    for link, own, receives, hands_on in links:
        steps += [link.formula] if receives else [LOAD, link.formula]
        arrays += own[receives:]
        if reads[link.result].max() > hands_on:
            steps.append(STORE)
            arrays.append(link.result)
            stored.append(len(arrays) - 1)

    table = np.stack(arrays)
    for start in range(0, table.shape[1], STRIP):
        strip = table[:, start : start + STRIP]
        # The last element is repeated, which does no harm: no result has the slot of an operand.
        groups = np.pad(strip, [(0, 0), (0, -strip.shape[1] % GROUP)], "edge")
        groups = groups.reshape(len(table), -1, GROUP).swapaxes(0, 1)
        header = [0, len(groups), len(steps), *map(STEPS.index, steps)]
        yield Instruction(header, groups.ravel(), strip[stored].ravel())
