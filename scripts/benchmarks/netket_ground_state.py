"""Train NetKet on a J1-J2 torus, and log each step's energy as `vmc run` does."""

import argparse
import json
import runpy
from pathlib import Path

import jax
import netket as nk
import numpy as np
import optax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True, help="a folder for log.jsonl")
parser.add_argument("--side", type=int, required=True)
parser.add_argument("--J2", type=float, default=0.0)
parser.add_argument(
    "--model", choices=("invariant", "projected", "gcnn", "cnn", "vit"), required=True
)
parser.add_argument("--group", choices=("translation", "space"), default="translation")
parser.add_argument("--width", type=int, default=2, help="α, or the features of a layer")
parser.add_argument("--mode", choices=("irreps", "fft"), default="irreps", help="of the gcnn")
parser.add_argument("--samples", type=int, default=512)
parser.add_argument("--sweep", type=int, help="proposals between samples; by default the sites")
parser.add_argument("--rate", type=float, default=0.05)
parser.add_argument("--shift", type=float, default=1e-3)
parser.add_argument("--momentum", type=float)
parser.add_argument("--longest-step", type=float, default=0.3)
parser.add_argument("--chunk", type=int, default=1024, help="configurations in a forward pass")
parser.add_argument("--on-the-fly", action="store_true", help="do not store the Jacobian")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
nk.config.netket_experimental_packed_kernel = True

square = nk.graph.Square(args.side)
spins = nk.hilbert.Spin(0.5, square.n_nodes, total_sz=0)
bonds = nk.graph.Square(args.side, max_neighbor_order=2) if args.J2 else square
# NetKet's model is in Pauli matrices.
couplings, signs = ([1 / 4, args.J2 / 4], [True, False]) if args.J2 else (1 / 4, True)
operator = nk.operator.Heisenberg(spins, bonds, J=couplings, sign_rule=signs, dtype=np.float32)

group, dtype = getattr(square, f"{args.group}_group")(), np.complex64 if args.J2 else np.float32
if args.model == "invariant":
    # With its default initial weights, a wide machine often diverges.
    small = jax.nn.initializers.normal(0.02)
    model = nk.models.RBMSymm(
        group, dtype, alpha=args.width, use_visible_bias=False, kernel_init=small
    )
elif args.model == "projected":
    model = nk.nn.blocks.SymmExpSum(nk.models.RBM(dtype, alpha=args.width), group)
elif args.model == "gcnn":
    model = nk.models.GCNN(
        square,
        layers=2,
        features=args.width,
        mode=args.mode,
        param_dtype=dtype,
        complex_output=bool(args.J2),
    )
else:
    # By its path, since the time of importing psigrad is not NetKet's.
    file = Path(__file__).parents[2] / f"vmc/examples/user_{args.model}.py"
    model = runpy.run_path(str(file))[{"cnn": "UserCNN", "vit": "UserViT"}[args.model]](args.side)

sampler = nk.sampler.MetropolisExchange(
    spins, graph=bonds, n_chains=args.samples, sweep_size=args.sweep
)
state = nk.vqs.MCState(
    sampler,
    model,
    n_samples=args.samples,
    n_discard_per_chain=0,
    chunk_size=args.chunk,
    seed=args.seed,
    sampler_seed=args.seed,
)
rate = optax.cosine_decay_schedule(args.rate, args.steps, 0.02)
driver = nk.driver.VMC_SR(
    operator.to_jax_operator(),
    optax.chain(optax.sgd(rate), optax.clip_by_global_norm(args.longest_step)),
    diag_shift=args.shift,
    momentum=args.momentum,
    variational_state=state,
    on_the_fly=args.on_the_fly,
)

args.out.mkdir(parents=True, exist_ok=True)
with (args.out / "log.jsonl").open("w") as log:
    for step in range(1, args.steps + 1):
        driver.reset_step()
        statistics, update = driver.compute_loss_and_update()
        driver.update_parameters(update)
        print(
            json.dumps({"step": step, "energy": float(statistics.mean.real)}), file=log, flush=True
        )
