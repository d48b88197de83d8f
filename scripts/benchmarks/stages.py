"""Time each stage of a workload's step, beside its floor. Each line printed is JSON.

A floor is the longer of two times: the stage's operations at the rate of a large matrix product,
and the bytes that it must read and write at the rate of a copy.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import workloads

from ansatz.core.wavefunction import Wavefunction
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.cholesky import cholesky_solve
from ansatz.numerics.inspection import flop_count, tree_bytes
from vmc.support.devices import compiled, full_precision
from vmc.training.state import RunState

# Real operations for each hidden unit, by whether it is complex. A proposal adds to θ and takes an
# exponential (12) and perhaps a cosine (16); a ratio multiplies by P + Q·table.
RBM_PROPOSAL = {False: 18, True: 40}
RBM_RATIO = {False: 3, True: 14}


class Work(NamedTuple):
    operations: float
    bytes: float
    dtype: str = "float32"


def count_work(start: RunState, configs: jax.Array) -> dict[str, Work]:
    plan, psi, (samples, sites) = start.stage.step_plan, start.state.psi, configs.shape
    proposals = samples * start.stage.sampling.proposals_per_sample
    ratios = np.count_nonzero(start.stage.hamiltonian.elements.off_diagonal(np.asarray(configs)))  # type: ignore[attr-defined]
    rows, inputs = samples * plan.coordinates.rows_per_sample, tree_bytes((psi.params, configs))
    is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(psi.params)))
    product, matrix = (4, 16 * rows**2) if is_complex else (1, 8 * rows**2)
    if psi.fast_gram:
        hidden = psi.params["params"]["weights"].shape[1]
        forward = 2.0 * sites * hidden * (1 + is_complex)
        proposal, ratio = RBM_PROPOSAL[is_complex] * hidden, RBM_RATIO[is_complex] * hidden
        gram = rows**2 * (sites + product * hidden) + samples * forward
    else:
        proposal = ratio = forward = flop_count(Wavefunction.log_network, psi, configs[:1])
        columns = plan.coordinates.column_count(psi.params)
        gram = product * rows**2 * columns + (samples + 2 * rows) * forward
    return {
        "sweep": Work(samples * forward + proposals * proposal, inputs),
        "local energies": Work(samples * forward + ratios * ratio, inputs),
        "Gram matrix": Work(gram, inputs + matrix),
        "solve": Work(product * rows**3 / 3, 2 * matrix, "float64"),
        "update": Work(3 * samples * forward, 2 * inputs),
    }


def time_stages(start: RunState, steps: int) -> tuple[dict[str, float], jax.Array]:
    """The seconds of each stage, compiled alone, and the samples that they worked on."""
    plan, state, seconds = start.stage.step_plan, start.state, {}

    def timed(name: str, stage: Callable[..., Any], *args: Any) -> Any:
        run = compiled(stage)
        seconds[name] = workloads.median_seconds(lambda: run(*args), steps)
        return run(*args)

    def draw(batches: Any, *args: Any) -> Any:
        return batches.draw(*args, 0, plan.shards)[0]

    batch = timed("sweep", draw, plan.batches, state.key, state.psi, state.walkers)
    estimate = type(plan.estimator).__call__
    energies = timed("local energies", estimate, plan.estimator, state.psi, batch.configs)
    tensor = GeometricTensor(
        state.psi, batch.configs, batch.weights, None, plan.coordinates, plan.block_size
    )
    gram = timed("Gram matrix", GeometricTensor.gram, tensor)
    timed("solve", cholesky_solve, gram, plan.coordinates.to_rows(energies), np.float64(1e-3))
    timed("update", GeometricTensor.vjp, tensor, energies)
    return seconds, batch.configs


def machine_rates() -> dict[str, float]:
    """Operations a second in each precision, and bytes a second."""
    size, rates = 2048 if jax.default_backend() == "cpu" else 8192, {}

    def seconds(fun: Callable[..., Any], array: jax.Array) -> float:
        run = compiled(fun)
        return workloads.median_seconds(lambda: run(array), 5)

    for dtype in ("float32", "float64"):
        rates[dtype] = 2 * size**3 / seconds(lambda x: x @ x, jnp.ones((size, size), dtype))
    # Many passes over one array, so that its allocation does not count.
    array, passes = jnp.ones(16 * size**2, "float32"), 16
    copying = seconds(lambda x: jax.lax.fori_loop(0, passes, lambda _, x: x + 1, x), array)
    return rates | {"bytes": 2 * passes * array.nbytes / copying}


if __name__ == "__main__":
    args = workloads.argument_parser(__doc__).parse_args()
    with full_precision():
        rates = machine_rates()
        print(json.dumps({f"giga_{name}_per_s": round(rate / 1e9) for name, rate in rates.items()}))
        start = workloads.begun(workloads.workload_config(args.workload, args.size))
        seconds, configs = time_stages(start, args.steps)
        for stage, work in count_work(start, configs).items():
            floor = max(work.operations / rates[work.dtype], work.bytes / rates["bytes"])
            row = {
                "gflop": round(work.operations / 1e9, 3),
                "mb": round(work.bytes / 1e6, 1),
                "floor_ms": round(1e3 * floor, 2),
                "ms": round(1e3 * seconds[stage], 2),
                "over_floor": round(seconds[stage] / floor, 1),
            }
            print(json.dumps({"workload": args.workload, "stage": stage} | row))
