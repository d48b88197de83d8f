"""Compile each stage of a config for an H100, with no card, and count what a step asks of one.

It prints a line of JSON for each stage, and fails if one is past a ceiling. Nothing is trained or
tuned. It needs JAX's CUDA compiler: pip install ".[h100]".
"""

import argparse
import functools
import importlib.resources
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np
import workloads
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from stage_calls import Call, stages_of
from xla_counts import counted, parsed

from samplers.support.hardware import H100, shaped_for
from vmc.config.file import read_config
from vmc.support.devices import full_precision
from vmc.support.errors import InputError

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
# A launch takes a few microseconds and a wait some tens, so these cost a step under 0.1 s.
CEILINGS = {"launches": 10_000, "waits": 10}
# These change the code inside the kernels, which is not counted, and save most of the compiling.
QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"


@functools.cache
def _on_card() -> NamedSharding:
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    description = f'platform_name: "CUDA" gpu_device_info {{{fields}}}'
    cards = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    ).devices
    return NamedSharding(Mesh(np.array(cards), ("card",)), PartitionSpec())


def compiled_for_card(call: Call) -> Any:
    def on_card(x: Any) -> Any:
        is_array = hasattr(x, "shape")
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_on_card()) if is_array else x

    return call.function.lower(*jax.tree.map(on_card, call.arguments)).compile()


def counts_of(calls: list[Call], dump: Path | None) -> dict[str, float]:
    """The sums over the programs of one step, and the most memory that any of them holds."""
    total, held = Counter[str](), 0
    for call in calls:
        program = compiled_for_card(call)
        if dump:
            name = f"{dump.name}.{call.function.__name__}.txt"
            dump.with_name(name).write_text(program.as_text())
        total.update(counted(parsed(program.as_text())))
        held = max(held, program.memory_analysis().temp_size_in_bytes)
    return {name: round(x, 1) for name, x in total.items()} | {"held_gb": round(held / 1e9, 1)}


def use_cuda_compiler() -> None:
    """Call this before JAX does any work."""
    try:
        toolkit = next((importlib.resources.files("nvidia.cu13") / "bin").iterdir()).parent.parent  # type: ignore[attr-defined]
    except (ModuleNotFoundError, FileNotFoundError):
        sys.exit("JAX's CUDA compiler is missing. From the project's root: pip install '.[h100]'")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit} {QUICK_COMPILING}"
    jax.config.update("jax_platforms", "cpu")


def print_counts(args: argparse.Namespace) -> list[str]:
    """Returns the stages that are past a ceiling."""
    if args.config in workloads.WORKLOADS:
        config, modules = workloads.workload_config(args.config, "gpu", args.set), workloads.CONFIGS
    elif not args.config.endswith(".toml") and not Path(args.config).exists():
        raise InputError(f"{args.config} is no file, nor one of {', '.join(workloads.WORKLOADS)}.")
    else:
        config, modules = read_config(Path(args.config), args.set), Path(args.config).parent
    too_high, names = [], []
    for stage, calls in stages_of(config, modules):
        names += [stage] * bool(calls)
        if calls and args.only.casefold() in stage.casefold():
            counts = counts_of(calls, args.dump and args.dump / re.sub(r"\W+", "_", stage))
            print(json.dumps({"stage": stage} | counts), flush=True)
            if any(counts[name] >= ceiling for name, ceiling in CEILINGS.items()):
                too_high.append(stage)
    if not any(args.only.casefold() in name.casefold() for name in names):
        raise InputError(f"--only {args.only} names no stage. They are: {'; '.join(names)}.")
    return too_high


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help=f"a file, or one of {', '.join(workloads.WORKLOADS)}")
    parser.add_argument("--set", action="append", default=[], help="as for vmc run")
    parser.add_argument("--only", default="", metavar="TEXT", help="the stages with this name")
    parser.add_argument("--dump", type=Path, help="a folder for XLA's programs")
    args = parser.parse_args()
    if args.dump and args.dump.is_file():
        parser.error(f"--dump {args.dump} is a file. Name a folder.")
    use_cuda_compiler()
    if args.dump:
        args.dump.mkdir(parents=True, exist_ok=True)
    try:
        with full_precision(), shaped_for(H100):
            too_high = print_counts(args)
    except InputError as error:
        sys.exit(str(error))
    if too_high:
        sys.exit(f"These are past a ceiling of {CEILINGS}: {'; '.join(too_high)}")
