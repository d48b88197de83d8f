"""Take the same training step on a GPU and on a CPU, for each family of wavefunction.

Both start from the same parameters and draw the same samples, so they may differ only by rounding.
Each line printed is JSON.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import workloads
from jax.flatten_util import ravel_pytree

from samplers.support.hardware import H100, shaped_for
from samplers.support.limits import core_count
from vmc.engine.step import advance
from vmc.support.devices import full_precision, replicated

SPINS = {"model": "j1j2", "J2": 0.5}
ELECTRONS = {"model": "hubbard", "U": 4, "electrons": [10, 10]}
# The Hamiltonian, the model, and what it is projected on.
CASES: dict[str, tuple[dict[str, Any], ...]] = {
    "pair state": (SPINS, {"kind": "pairs", "start": "random"}, {"spin_inversion": 1}),
    "backflow": (ELECTRONS, {"kind": "bcs", "backflow": 8, "reach": 1}, {}),
    "complex RBM": (SPINS, {"kind": "rbm", "dtype": "complex64"}, {"spin_inversion": 1}),
    "matrix product": (SPINS, {"kind": "mps", "bond": 8, "start": "random"}, {}),
    "black box": (SPINS, {"kind": "resnet", "width": 4, "depth": 1}, {}),
}
# Relative. Single precision gives under a tenth of each, and products in TF32 would give more.
TOLERANCES = {"energy": 1e-4, "variance": 1e-3, "change": 1e-2}
# Moves the parameters off their start, at which a Jastrow factor and backflow do nothing.
NOISE = 0.03


def step_of(name: str) -> dict[str, Any]:
    hamiltonian, ansatz, symmetry = CASES[name]
    config = {
        "lattice": {"kind": "square", "extent": [6, 4]},
        "hamiltonian": hamiltonian,
        "ansatz": ansatz,
        "symmetry": symmetry,
        "sampler": {"samples": 128},
        "optimizer": {"kind": "sr", "diag_shift": 0.1},
        "stages": [{"steps": 1}],
    }
    run, rng = workloads.begun(config), np.random.default_rng(0)
    plan, params = run.stage.step_plan, jax.device_get(run.state.psi.params)
    params = jax.tree.map(lambda x: (x + NOISE * rng.normal(size=x.shape)).astype(x.dtype), params)
    psi = run.state.psi.with_params(replicated(params, plan.mesh))
    state, records = advance(plan, run.state._replace(psi=psi), 1)
    change = np.asarray(ravel_pytree(state.psi.params)[0] - ravel_pytree(params)[0])
    energy, _, variance = records[0, :3].tolist()
    parts = np.concatenate([change.real, change.imag]).tolist()
    return {"energy": energy, "variance": variance, "change": parts}


def in_own_process(name: str, *options: str, **settings: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--case", name, *options]
    output = subprocess.check_output(command, env=os.environ | settings)
    return json.loads(output.splitlines()[-1])


def agrees(name: str, is_rehearsal: bool) -> bool:
    try:
        found = in_own_process(name, *["--rehearse"] * is_rehearsal)
        expected = in_own_process(name, JAX_PLATFORMS="cpu")
    except subprocess.CalledProcessError:
        print(json.dumps({"case": name, "agrees": False, "error": "see above"}), flush=True)
        return False
    apart = {
        key: np.linalg.norm(np.subtract(found[key], value)) / np.linalg.norm(value)
        for key, value in expected.items()
    }
    is_close = all(apart[key] < tolerance for key, tolerance in TOLERANCES.items())
    shown = {key: f"{value:.1e}" for key, value in apart.items()}
    print(json.dumps({"case": name, "agrees": is_close} | shown), flush=True)
    return is_close


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a GPU's programs on the CPU")
    parser.add_argument("--case", choices=CASES, help="print this one's step, and compare nothing")
    args = parser.parse_args()
    if args.case:
        with full_precision(), shaped_for(H100) if args.rehearse else contextlib.nullcontext():
            print(json.dumps(step_of(args.case)))
        sys.exit()
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not args.rehearse and subprocess.run(probe, capture_output=True).returncode:
        sys.exit("JAX finds no GPU. Install '.[cuda12]' or '.[cuda13]', or pass --rehearse.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The cases share the card.
    with ThreadPoolExecutor(core_count()) as pool:
        sys.exit(not all([*pool.map(agrees, CASES, [args.rehearse] * len(CASES))]))
