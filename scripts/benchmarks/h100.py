"""Compile a workload's step for an H100, with no card, and count what it asks of one.

It needs JAX's CUDA compiler: pip install ".[h100]". Nothing runs, and nothing is tuned.
"""

import argparse
import functools
import importlib.resources
import json
import math
import os
import re
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import workloads
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samplers.support.hardware import H100, shaped_for
from vmc.engine.step import training_step
from vmc.support.devices import full_precision

# NVIDIA's figures for the H100 SXM, under the names that XLA gives them.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3_352_000_000_000,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
# The most launches that each workload may make, and for all of them the most waits for the host.
MOST_LAUNCHES = {"ising_rbm": 700, "j1j2_rbm": 1000, "j1j2_projected": 5000, "j1j2_pairs": 5000}
MOST_WAITS = 10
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


def compiled_step(config: dict[str, Any]) -> Any:
    """A config's training step, as XLA compiles it for one H100."""
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    description = f'platform_name: "CUDA" gpu_device_info {{{fields}}}'
    cards = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    ).devices
    on_card = NamedSharding(Mesh(np.array(cards), ("card",)), PartitionSpec())
    with full_precision(), shaped_for(H100):
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card),
            workloads.step_shapes(config),
        )
        return training_step.lower(*arguments).compile()  # type: ignore[attr-defined]


def use_cuda_compiler() -> None:
    """Call this before JAX does any work."""
    try:
        toolkit = next((importlib.resources.files("nvidia.cu13") / "bin").iterdir()).parent.parent  # type: ignore[attr-defined]
    except (ModuleNotFoundError, FileNotFoundError):
        sys.exit("JAX's CUDA compiler is missing. From the project's root: pip install '.[h100]'")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit}"
    jax.config.update("jax_platforms", "cpu")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--set", action="append", default=[], help="as for vmc run")
    parser.add_argument("--dump", type=argparse.FileType("w"), help="a file for XLA's program")
    args = parser.parse_args()
    use_cuda_compiler()
    step = compiled_step(workloads.workload_config(args.workload, "gpu", args.set))
    if args.dump:
        args.dump.write(step.as_text())
    counts = counted(parsed(step.as_text()))
    held = round(step.memory_analysis().temp_size_in_bytes / 1e9, 1)
    print(json.dumps({"workload": args.workload, **counts, "held_gb": held}))
    has_too_many = counts["launches"] > MOST_LAUNCHES.get(args.workload, math.inf)
    if not args.set and (has_too_many or counts["waits"] > MOST_WAITS):
        sys.exit("That is over the ceiling for this workload.")
