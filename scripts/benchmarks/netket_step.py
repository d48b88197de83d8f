"""Time NetKet's SR step on a workload, with the samples, sweep and shift of the same config."""

import json
import os
import sys
from typing import Any

if "hubbard_slater" in sys.argv:  # It hangs with two threads in XLA's pool, which NetKet starts.
    os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 0)))

import flax.linen as nn
import netket as nk
import numpy as np
import optax
import workloads


class SlaterJastrow(nn.Module):
    """Its Jastrow factor is the same after a translation, as that of the other engines is."""

    modes: Any
    side: int

    @nn.compact
    def __call__(self, occupations: Any) -> Any:
        single: Any = np.float32
        shape = 2, self.side, self.side
        spin, x, y = np.indices(shape).reshape(3, -1, 1)
        couplings = self.param("couplings", nn.initializers.zeros, shape, single)
        matrix = couplings[spin ^ spin.T, (x - x.T) % self.side, (y - y.T) % self.side]
        slater = nk.models.Slater2nd(self.modes, restricted=False, param_dtype=single)
        return slater(occupations) + (occupations @ matrix * occupations).sum(axis=-1) / 2


parser = workloads.argument_parser(__doc__)
parser.add_argument("--dense", action="store_true", help="store the Jacobian")
parser.add_argument("--packed", action="store_true", help="skip matrix elements that are zero")
parser.add_argument("--chunk", type=int, help="configurations in a forward pass")
parser.add_argument("--chunk-bwd", type=int, help="samples in a backward pass")
args = parser.parse_args()
nk.config.netket_experimental_packed_kernel = args.packed

config = workloads.workload_config(args.workload, args.size)
side, couplings, ansatz = config["lattice"]["extent"][0], config["hamiltonian"], config["ansatz"]
chains = {"n_chains": config["sampler"]["samples"], "sweep_size": config["sampler"]["sweep_size"]}
nearest = nk.graph.Square(side)

if couplings["model"] == "ising":
    spins = nk.hilbert.Spin(0.5, side**2)
    operator = nk.operator.IsingJax(spins, nearest, h=couplings["h"], J=-1.0, dtype=np.float32)
    sampler = nk.sampler.MetropolisLocal(spins, **chains)
elif couplings["model"] == "heisenberg":
    spins = nk.hilbert.Spin(0.5, side**2, total_sz=0)
    operator = nk.operator.Heisenberg(spins, nearest, J=1 / 4, dtype=np.float32).to_jax_operator()
    sampler = nk.sampler.MetropolisExchange(spins, graph=nearest, **chains)
elif couplings["model"] == "hubbard":
    numbers = tuple(couplings["electrons"])
    modes = nk.hilbert.SpinOrbitalFermions(side**2, s=0.5, n_fermions_per_spin=numbers)
    operator = nk.operator.FermiHubbardJax(modes, nearest, U=couplings["U"], dtype=np.float32)
    sampler = nk.sampler.MetropolisFermionHop(modes, graph=nearest, **chains)
else:
    spins = nk.hilbert.Spin(0.5, side**2, total_sz=0)
    operator = nk.operator.Heisenberg(
        spins,
        nk.graph.Square(side, max_neighbor_order=2),
        J=[1 / 4, couplings["J2"] / 4],  # NetKet's model is in Pauli matrices.
        sign_rule=[True, False],
        dtype=np.float32,
    ).to_jax_operator()
    sampler = nk.sampler.MetropolisExchange(spins, graph=nearest, **chains)

if ansatz["kind"] == "rbm":
    model = nk.models.RBM(alpha=ansatz["alpha"], param_dtype=np.dtype(ansatz["dtype"]))
elif ansatz["kind"] == "slater":
    model = SlaterJastrow(modes, side)
else:
    model = workloads.black_box(side, ansatz["kind"])

state = nk.vqs.MCState(
    sampler,
    model,
    n_samples=chains["n_chains"],
    n_discard_per_chain=0,
    chunk_size=args.chunk,
    seed=0,
)
driver = nk.driver.VMC_SR(
    operator,
    optax.sgd(config["optimizer"]["learning_rate"]),
    diag_shift=config["optimizer"]["diag_shift"],
    variational_state=state,
    on_the_fly=not args.dense,
    mode="real" if ansatz["kind"] == "slater" else None,  # Its phase is only a sign.
    chunk_size_bwd=args.chunk_bwd,
)


def step() -> Any:
    driver.reset_step()
    _, update = driver.compute_loss_and_update()
    driver.update_parameters(update)
    return state.parameters


seconds = workloads.median_seconds(step, args.steps)
result = {
    "parameters": state.n_parameters,
    "step_s": seconds,
    "energy_per_site": round(float(state.expect(operator).mean.real) / side**2, 4),
    "peak_gb": workloads.peak_gigabytes(),
}
print(json.dumps({"engine": f"netket {nk.__version__}", **vars(args), **result}))
