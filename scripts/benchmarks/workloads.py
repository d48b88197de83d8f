"""What the benchmarks share: the workloads, as configs, and the way a step is timed."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from vmc.config.file import read_config
from vmc.config.user_models import import_named
from vmc.engine.step import State, StepPlan
from vmc.runs.load import read_run
from vmc.sampling.batches import Walkers
from vmc.training.choosing import choose_plan
from vmc.training.driver import TrainingDriver
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.state import RunState

CONFIGS = Path(__file__).parents[2] / "vmc/examples"
BLACK_BOXES = ("j1j2_vit", "heisenberg_cnn")
WORKLOADS = (
    *("ising_rbm", "j1j2_rbm", "j1j2_pairs", "j1j2_projected", "hubbard_slater"),
    *BLACK_BOXES,
)
GPU_SIZE = ["lattice.extent=[10, 10]", "sampler.samples=4096", "sampler.sweep_size=100"]
# For rehearsals, whose times mean nothing.
SMALL_SIZE = ["sampler.samples=64", "sampler.chains=64"]
LONGEST_SECONDS = 600


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--size", choices=("cpu", "gpu", "small"), default="cpu")
    parser.add_argument("--steps", type=int, default=7, help="timed steps, after two to warm up")
    return parser


def workload_config(workload: str, size: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    if size == "small":
        overrides = [*SMALL_SIZE, *overrides]
    elif size == "gpu" and workload == "j1j2_projected":
        overrides = ["sampler.samples=2048", *overrides]
    elif size == "gpu":
        side = ["ansatz.side=10"] if workload in BLACK_BOXES else []
        chains = ["sampler.chains=4096"] if workload in ("j1j2_pairs", "hubbard_slater") else []
        filling = ["hamiltonian.electrons=[44, 44]", "ansatz.cell=[10, 10]"]
        filling = filling if workload == "hubbard_slater" else []
        overrides = [*GPU_SIZE, *side, *chains, *filling, *overrides]
    return read_config(CONFIGS / f"bench_{workload}.toml", overrides)


def black_box(side: int, kind: str = "user_vit:UserViT") -> Any:
    """One of the networks that every engine gets as a user's own."""
    return import_named("kind", kind, CONFIGS)(side)


def planned(config: dict[str, Any]) -> RunPlan:
    """The plan that `vmc run` makes of a config. Call it inside `full_precision`."""
    return choose_plan(read_run(config, CONFIGS))


def begun(config: dict[str, Any]) -> RunState:
    """A config's run before its first step. Call it inside `full_precision`."""
    return TrainingDriver(planned(config)).init()


def step_shapes(config: dict[str, Any]) -> tuple[StepPlan, State]:
    """The arguments of a config's last stage's step, as shapes, with nothing run or allocated."""
    stage = plan_run(read_run(config, CONFIGS)).stages[-1].prepared
    walkers = jax.eval_shape(
        lambda: Walkers.at(stage.sampling.settings.start(jax.random.key(0), stage.hamiltonian))
    )

    def first_state(psi: Any, walkers: Walkers) -> State:
        optimizer = stage.step_plan.rule.init(psi.params)
        return State(psi, optimizer, walkers, jax.random.key(0), jax.numpy.int32(0))

    return stage.step_plan, jax.eval_shape(first_state, stage.psi, walkers)


def median_seconds(step: Callable[[], object], steps: int, warm_up: int = 2) -> float:
    """The median time of `steps` calls, after those that compile and warm up."""
    seconds = []
    for _ in range(warm_up + steps):
        start = time.perf_counter()
        jax.block_until_ready(step())
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds[warm_up:]), 5)


def outcome_of(script: str, *arguments: object, python: str = sys.executable) -> dict[str, Any]:
    """The last line of another benchmark, which runs in a process of its own."""
    command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return json.loads(subprocess.check_output(command, timeout=LONGEST_SECONDS).splitlines()[-1])


def peak_gigabytes() -> float:
    """The device's peak memory, or on a CPU that of the whole process."""
    if stats := jax.devices()[0].memory_stats():
        return round(stats["peak_bytes_in_use"] / 1e9, 2)
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2)
