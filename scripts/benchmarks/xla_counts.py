"""What a program asks of a GPU, counted from the text that XLA has compiled it to."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np

NO_KERNEL = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
SLICING = {"dynamic-slice", "gather", "slice"}


class Instruction(NamedTuple):
    """A line of XLA's compiled program. size: of its results, in bytes."""

    size: int
    operation: str
    operands: list[str]
    attributes: str

    def named(self, attribute: str) -> str:
        found = re.search(rf"{attribute}=(\{{[^}}]*\}}|[^, ]+)", self.attributes)
        return found[1] if found else ""


Program = dict[str, dict[str, Instruction]]


def _size(shape: str) -> int:
    arrays = re.findall(r"(pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        math.prod(map(int, filter(None, lengths.split(",")))) * int(bits or 8) // 8
        for _, bits, lengths in arrays
    )


def parsed(text: str) -> Program:
    """The instructions of each computation, by name. The one that is entered is called ENTRY."""
    program: Program = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if line.endswith("{") and not line.startswith(" "):
            current = program[line.split()[0]] = {}
        elif found := re.match(r" +(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", line):
            name, shape, operation, operands, attributes = found.groups()
            names = re.findall(r"%[\w.-]+|^\d+$", operands)
            current[name] = Instruction(_size(shape), operation, names, attributes)
    return program


def traffic(program: Program, computation: str, kernel: Instruction) -> int:
    """The bytes that a kernel reads and writes. Of an array that it slices, only the slices."""
    sizes = [program[computation][name].size for name in kernel.operands]
    if kernel.operation != "fusion":
        return kernel.size + sum(sizes)
    fused, total = program[kernel.named("calls")], kernel.size + sum(sizes)
    for name, parameter in fused.items():
        if parameter.operation != "parameter":
            continue
        users = [each for each in fused.values() if name in each.operands]
        if all(user.operation in SLICING for user in users):
            total -= max(parameter.size - sum(user.size for user in users), 0)
        elif all(u.operation == "dynamic-update-slice" and u.operands[0] == name for u in users):
            total -= 2 * parameter.size - fused[users[0].operands[1]].size
    return total


def counted(program: Program) -> dict[str, float]:
    """Launches, waits for the host, and bytes.

    A branch waits once, and counts as its costliest arm. A loop of unknown length waits at each
    turn. It counts as one wait and one turn, and is also listed as open.
    """

    @functools.cache
    def of_computation(name: str) -> np.ndarray:
        total = np.zeros(4)
        for each in program[name].values():
            if each.operation == "while":
                turn = of_computation(each.named("body"))
                turns = re.search(r'known_trip_count":\{"n":"(\d+)"', each.attributes)
                total += int(turns[1]) * turn if turns else np.add(turn, [1, 1, 0, 1])
            elif each.operation == "conditional":
                arms = re.findall(r"%[\w.-]+", each.attributes.split("metadata")[0])
                total += np.max(list(map(of_computation, arms)), axis=0) + np.array([0, 1, 0, 0])
            elif each.operation == "call":
                total += of_computation(each.named("to_apply"))
            elif each.operation not in NO_KERNEL:
                total += [1, 0, traffic(program, name, each), 0]
        return total

    launches, waits, moved, open_loops = of_computation("ENTRY")
    counts = {"launches": int(launches), "waits": int(waits), "open_loops": int(open_loops)}
    return counts | {"gb": round(moved / 1e9, 1)}
