"""Time Quantax's SR step on a workload, with the samples, sweep and shift of the same config."""

import json
import os
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import quantax as qtx
import workloads


class FromFlax(eqx.Module):
    """Quantax calls an Equinox module on one configuration."""

    params: Any
    network: Any = eqx.field(static=True)

    def __call__(self, spins: jax.Array) -> Any:
        log_psi: Any = self.network.apply(self.params, spins)
        return qtx.utils.LogArray(jnp.exp(1j * log_psi.imag), log_psi.real)


parser = workloads.argument_parser(__doc__)
parser.add_argument("--chunk", type=int, default=4096, help="configurations in a forward pass")
parser.add_argument("--chunk-bwd", type=int, help="samples in a backward pass")
args = parser.parse_args()

config = workloads.workload_config(args.workload, args.size)
side, couplings, ansatz = config["lattice"]["extent"][0], config["hamiltonian"], config["ansatz"]
samples, sweep = config["sampler"]["samples"], config["sampler"]["sweep_size"]
if ansatz["kind"] in ("pairs", "slater"):  # With only two threads in XLA's pool, this step hangs.
    os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 0)))
dtype = jnp.dtype(ansatz.get("dtype", "complex64"))
jax.config.update("jax_enable_x64", dtype == jnp.float64)
qtx.set_default_dtype(dtype)

if couplings["model"] == "ising":
    qtx.sites.Square(side)
    operator, chains = qtx.operator.Ising(h=couplings["h"]), qtx.sampler.LocalFlip
elif couplings["model"] == "hubbard":
    electrons = qtx.PARTICLE_TYPE.spinful_fermion
    qtx.sites.Square(side, particle_type=electrons, Nparticles=tuple(couplings["electrons"]))
    operator, chains = qtx.operator.Hubbard(U=couplings["U"]), qtx.sampler.ParticleHop
else:
    qtx.sites.Square(side, Nparticles=(side**2 // 2,) * 2)
    in_paulis = [1 / 4, couplings["J2"] / 4]
    operator = qtx.operator.Heisenberg(
        J=in_paulis, n_neighbor=[1, 2], msr=ansatz["kind"] != "pairs"
    )
    chains = qtx.sampler.SpinExchange

if ansatz["kind"] == "rbm":
    model = qtx.model.RBM_Dense(ansatz["alpha"] * side**2, dtype=dtype)
elif ansatz["kind"] == "pairs":
    model = qtx.model.SingletPair(sublattice=tuple(ansatz["cell"]))
elif ansatz["kind"] == "slater":  # Of its determinants, only the general one has fast updates.
    jastrow = qtx.model.Jastrow(sublattice=qtx.symmetry.TransND(), dtype=dtype)
    model = qtx.model.GeneralJastrow(jastrow, qtx.model.GeneralDet())
else:
    model = FromFlax(
        workloads.black_box(side).init(jax.random.key(0), jnp.ones(side**2)),
        workloads.black_box(side),
    )

state = qtx.state.Variational(model, max_parallel=(args.chunk, args.chunk_bwd or samples))
sampler = chains(state, samples, thermal_steps=sweep, sweep_steps=sweep)
shift = config["optimizer"]["diag_shift"]
solver = qtx.optimizer.auto_shift_eig(ashift=shift, dtype=None)  # Not its default, float64.
natural = qtx.optimizer.SR(state, operator, solver=solver)


def step() -> Any:
    state.update(config["optimizer"]["learning_rate"] * natural.get_step(sampler.sweep()))
    return jax.tree.leaves(state.model)


seconds = workloads.median_seconds(step, args.steps)
result = {
    "parameters": state.nparams,
    "step_s": seconds,
    "energy_per_site": round(float(natural.energy.real) / side**2, 4),
    "peak_gb": workloads.peak_gigabytes(),
}
print(json.dumps({"engine": "quantax", **vars(args), **result}))
