"""Time the public gradients beside the engine's own step. The last line printed is JSON."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import optax
import workloads

import ansatz
import vmc
from vmc.engine.step import advance
from vmc.support.devices import full_precision
from vmc.training.state import RunState


def own_step(start: RunState, config: dict[str, Any]) -> Any:
    """One step of a loop that is built from the public calls, with the config's settings."""
    hamiltonian, model, settings = start.stage.hamiltonian, start.stage.model, config["optimizer"]
    sampler, params = vmc.Metropolis(**config["sampler"]), start.state.psi.variables
    optimizer = optax.sgd(settings["learning_rate"])

    @jax.jit
    def step(key: Any, params: Any, state: Any, configs: Any) -> Any:
        key, own = jax.random.split(key)
        configs = vmc.sample(own, hamiltonian, model, params, configs, sampler=sampler)
        energies = vmc.local_energies(hamiltonian, model, params, configs)
        direction = ansatz.natural_gradient(
            model, params, configs, energies, settings["diag_shift"]
        )
        updates, state = optimizer.update(direction, state)
        return key, optax.apply_updates(params, updates), state, configs

    carried = [
        jax.random.key(0),
        params,
        optimizer.init(params),
        start.state.walkers.configs[:, None],
    ]

    def next_step() -> Any:
        carried[:] = step(*carried)
        return carried

    return next_step


def loop_times(start: RunState, config: dict[str, Any], rounds: int) -> dict[str, float]:
    """In turns, since a machine's speed drifts. Each is the least of its rounds."""
    states, own = [start.state], own_step(start, config)

    def engine() -> Any:
        states[0], _ = advance(start.stage.step_plan, states[0], 1)
        return states

    times = [
        [workloads.median_seconds(step, 3, 1) for step in (engine, own)] for _ in range(rounds)
    ]
    of_run, of_loop = map(min, zip(*times, strict=True))
    return {"run_step_s": of_run, "own_step_s": of_loop, "own_over_run": round(of_loop / of_run, 2)}


def solve_times(start: RunState, shift: float, steps: int) -> dict[str, float]:
    """`S.solve` as it is called, and a compiled Cholesky solve of the dense matrix."""
    psi, configs = start.state.psi, start.state.walkers.configs
    tensor = ansatz.geometric_tensor(start.stage.model, psi.variables, configs)
    vector = tensor @ psi.variables

    @jax.jit
    def dense(tensor: Any, vector: Any) -> Any:
        matrix = tensor.dense()
        shifted = matrix + shift * jnp.eye(len(matrix))
        return jax.scipy.linalg.solve(shifted, tensor.ravel(vector), assume_a="pos")

    ours = workloads.median_seconds(lambda: tensor.solve(vector, shift), steps)
    plain = workloads.median_seconds(lambda: dense(tensor, vector), steps)
    found, expected = tensor.ravel(tensor.solve(vector, shift)[0]), dense(tensor, vector)
    difference = float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))
    return {"solve_s": ours, "dense_solve_s": plain, "difference": float(f"{difference:.1g}")}


if __name__ == "__main__":
    args = workloads.argument_parser(__doc__).parse_args()
    config = workloads.workload_config(args.workload, args.size)
    with full_precision():
        start = workloads.begun(config)
        result = loop_times(start, config, args.steps)
        if start.stage.parameter_count <= start.stage.sampling.samples:
            result |= solve_times(start, config["optimizer"]["diag_shift"], args.steps)
    print(json.dumps({"workload": args.workload} | result))
