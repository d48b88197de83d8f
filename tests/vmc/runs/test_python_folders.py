"""Runs that a Python call keeps in a folder."""

import signal
import sys
import tomllib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tomli_w
from commands import cli, ended, outcome, result_in, started, steps_logged, wait_for
from oracles import sector_matrix, slow, thorough

import ansatz
import vmc
from vmc import Constraint, InputError, Sz, X, Y, Z, lattices, models, n
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.writing import Writer
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest

pytestmark = pytest.mark.filterwarnings("ignore::vmc.ModelWarning")
RING = lattices.chain(4)
QUICK = {"sampler": vmc.Metropolis(samples=32, final_samples=1024), "steps": 30, "progress": False}


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.kitaev(lattices.honeycomb(2), K=(1, 2, 3), field=np.array([0.1, 0, 0])),
        lambda: models.heisenberg(RING, spin=[0.5, 1]).in_sector(1),
        lambda: models.heisenberg(lattices.edge_list([[0, 1], [1, 2]])) + 0.3 * Sz(0) @ Sz(2) - 2,
        lambda: vmc.Hamiltonian(X(0) @ Y(2) + (0.5 + 1j) * vmc.Sp(1) + (0.5 - 1j) * vmc.Sm(1)),
        lambda: vmc.disordered(models.ising(lattices.square(3), h=1), bonds=0.4, dilution=0.3),
        lambda: models.ising(RING, h=1).constrained(
            Constraint([n(0) @ n(1), Z(2) + 2 * Z(3)], at_most=0.5), moves=X(0) + X(1) @ X(2)
        ),
    ],
)
def test_a_hamiltonian_from_code_survives_being_written_down(make):
    ours = make()
    text = tomli_w.dumps(Writer().config(RunRequest(hamiltonian=ours), None))
    again = build_hamiltonian(tomllib.loads(text)).hamiltonian
    for a, b in zip(sector_matrix(ours), sector_matrix(again), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-14)
    assert repr(again.own_moves) == repr(ours.own_moves)
    if ours.lattice:
        np.testing.assert_array_equal(again.lattice.bonds(), ours.lattice.bonds())


@thorough
def test_a_folder_changes_no_result_and_opens_from_the_command_line(tmp_path):
    hamiltonian, model, out = models.heisenberg(RING), ansatz.RBM(alpha=1), tmp_path / "run"
    plain = vmc.ground_state(hamiltonian, model, **QUICK)
    saved, again = (vmc.ground_state(hamiltonian, model, out=out, **QUICK) for _ in range(2))
    assert plain.summary() == saved.summary() == again.summary() == result_in(out)
    configs = np.array([[1, -1, 1, -1], [1, 1, -1, -1]])
    np.testing.assert_array_equal(again.log_psi(configs), plain.log_psi(configs))
    assert again.history == plain.history
    for name, *flags in [["status"], ["measure", "--only", "none", "--samples", "64"]]:
        assert cli(name, out, *flags).exit_code == 0
    with pytest.raises(InputError, match=r"hamiltonian.j: 1.0 there, 2.0 here"):
        vmc.ground_state(models.heisenberg(RING, J=2), model, out=out, **QUICK)
    with pytest.raises(InputError, match=r"ansatz.alpha"):
        vmc.ground_state(hamiltonian, ansatz.RBM(alpha=3), out=out, **QUICK)
    warm = vmc.ground_state(hamiltonian, model, start_from=saved, **QUICK)
    assert warm.history[0]["energy"] < plain.history[0]["energy"] - 0.1


FRUSTRATED = models.j1j2(lattices.square([6, 4]), J2=0.5)
CHAIN, HUBBARD = models.heisenberg(lattices.chain(24)), models.hubbard(RING, U=4, electrons=[2, 2])
FEW = vmc.Metropolis(samples=64)


class Planned(Exception):
    """Ends a call once it has made its request."""


@pytest.mark.parametrize(
    ("hamiltonian", "arguments"),
    [
        (FRUSTRATED, {"chunk_size": 64}),
        slow(CHAIN, {"chunk_size": 64}),
        slow(HUBBARD, {"chunk_size": 64}),
        slow(HUBBARD, {"sign_rule": "none"}),
        slow(HUBBARD, {"model": {}, "chunk_size": 64}),
        slow(HUBBARD, {"stages": [vmc.Stage(steps=3)]}),
        slow(HUBBARD, {"sampler": vmc.ExactSum()}),
        slow(FRUSTRATED, {"model": {}, "chunk_size": 64}),
        *(
            slow(hamiltonian, arguments)
            for hamiltonian in (FRUSTRATED, CHAIN)
            for arguments in [
                {"model": {}},
                {"model": {"alpha": 1}, "sign_rule": "none"},
                {"sign_rule": "marshall"},
                {"sign_rule": np.pi * (np.arange(24) % 2)},
                {"effort": "quick", "lanczos": True, "seed": 3, "steps": 7},
                {"sampler": FEW},
                {"sampler": vmc.Metropolis(), "optimizer": vmc.SPRING()},
                {"optimizer": vmc.SR(learning_rate=0.01), "effort": "high"},
                {"optimizer": optax.adam(0.01)},
                {"symmetry": vmc.Symmetry()},
                {"symmetry": vmc.Symmetry(spin_inversion=1)},
                {"stages": [vmc.Stage(steps=3), vmc.Stage(steps=4, sampler=FEW)], "steps": 14},
                {"stages": [vmc.Stage(steps=3)], "symmetry": vmc.Symmetry(spin_inversion=1)},
                {"early_stopping": vmc.EarlyStopping(v_score=0.01)},
            ]
        ),
    ],
)
def test_out_changes_no_plan(hamiltonian, arguments, tmp_path, monkeypatch):
    def described(request):
        plan = plan_run(request)
        stages = [
            (x.family.table, vars(x.settings) | {"model": None}, x.prepared.psi.model_rows)
            for x in plan.stages
        ]
        rest = plan.sign_rule, plan.ends_with_lanczos, request.seed, request.early_stopping
        raise Planned(*stages, plan.request.reasons, *rest)

    plans = []
    for module, out in [("ground_state", None), ("training_folder", tmp_path / "run")]:
        monkeypatch.setattr(f"vmc.runs.{module}.choose_run", described)
        with pytest.raises(Planned) as planned:
            vmc.ground_state(hamiltonian, out=out, progress=False, **arguments)
        plans.append(planned.value.args)
    assert plans[0] == plans[1]


def notebook_module():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, configs):
            return nn.tanh(nn.Dense(4)(configs.astype(jnp.float32))).sum(axis=-1)

    return {"model": Net()}


def hidden_marshall_rule():
    def log_psi(params, configs):
        bonds = configs * jnp.roll(configs, 1, axis=-1)
        return bonds @ params["w"] + 0.5j * np.pi * configs[:, ::2].sum(axis=-1)

    return {"model": log_psi, "params": {"w": jnp.full(4, -0.1, jnp.float32)}}


@thorough
@pytest.mark.parametrize("make", [notebook_module, hidden_marshall_rule])
def test_what_cannot_be_imported_is_passed_in(make, tmp_path):
    hamiltonian, own, out = models.heisenberg(RING), make(), tmp_path / "run"

    def run(out, rate=0.02, **more):
        return vmc.ground_state(
            hamiltonian, **own, optimizer=optax.adam(rate), out=out, **QUICK, **more
        )

    def interrupt(row, model, params):
        if row["step"] == 12:
            signal.raise_signal(signal.SIGINT)

    whole = run(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(out, callbacks=[interrupt])
    assert run(out).resumed_from == [13] and outcome(out) == outcome(tmp_path / "whole")
    assert whole.energy < -1.5
    refused = cli("measure", out)
    assert refused.exit_code == 2 and "passed in from Python" in refused.stderr
    assert cli("report", out).exit_code == cli("status", out).exit_code == 0
    value, error, _ = vmc.measure(out, [], **own)["energy"]
    assert abs(value - whole.energy) < 4 * np.hypot(error, whole.error)
    assert jax.tree.all(jax.tree.map(np.array_equal, vmc.load(out, **own).params, whole.params))
    with pytest.raises(InputError, match=r"optimizer.kind"):
        run(out, rate=0.03)


@pytest.mark.slow
def test_stages_excited_states_and_potentials_are_saved_too(tmp_path):
    hamiltonian, first = models.ising(RING, h=1), ansatz.RBM(alpha=1)
    stages = [vmc.Stage(steps=1), vmc.Stage(steps=1, model=ansatz.Product(first, ansatz.Jastrow()))]
    ground = vmc.ground_state(hamiltonian, first, stages=stages, out=tmp_path / "ground", **QUICK)
    assert len(vmc.load(tmp_path / "ground").params) == 2
    above = vmc.Excited(above=[ground])
    assert vmc.ground_state(hamiltonian, excited=above, out=tmp_path / "next", **QUICK).gap > 0

    well = vmc.ContinuousHamiltonian(lambda x: 2 * (x**2).sum(), 2)
    out, settings = tmp_path / "well", {"steps": 200, "progress": False}
    vmc.ground_state(well, {"kind": "gaussian"}, out=out, **settings)
    functions = {"x2": lambda x: x**2}
    value, error, _ = vmc.measure(out, functions=functions, potential=well.given_potential)["x2"]
    assert (abs(value - 1 / 4) < 4 * error).all() and error.max() < 0.005  # 1/2ω, with ω = 2.


SCRIPT = """
import sys, vmc
from own_net import Net
from vmc import X, Z

ring = vmc.lattices.chain(6)
operator = sum(-Z(i) @ Z(j) - (0.5 + 0.1 * i) * X(i) for i, j in ring.bonds())
sampler = vmc.Metropolis(samples=64, final_samples=1024)
hamiltonian = vmc.Hamiltonian(operator, ring)
vmc.ground_state(hamiltonian, Net(8), sampler=sampler, steps=6000, out=sys.argv[1])
"""
NET = """
import flax.linen as nn

class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, configs):
        return nn.softplus(nn.Dense(self.width)(configs.astype("float32"))).sum(axis=-1)
"""


@pytest.mark.slow
def test_a_script_that_is_killed_and_rerun_ends_bit_for_bit(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "own_net.py").write_text(NET)
    whole, broken, script = (
        tmp_path / "whole",
        tmp_path / "broken",
        [sys.executable, tmp_path / "script.py"],
    )
    assert ended(started(whole, program=script))[0] == 0
    for steps, number, status in [(500, signal.SIGTERM, 75), (3000, signal.SIGKILL, -9)]:
        process = started(broken, program=script)
        wait_for(lambda steps=steps: steps_logged(broken) >= steps, process)
        process.send_signal(number)
        assert ended(process)[0] == status
    assert ended(started(broken, program=script))[0] == 0
    assert outcome(broken) == outcome(whole) and len(result_in(broken)["resumed_from"]) == 2
    assert ended(started("measure", broken, "--only", "none", "--samples", "64"))[0] == 0
