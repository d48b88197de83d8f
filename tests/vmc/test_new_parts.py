"""A new family and a new driver, from outside the packages."""

import dataclasses
import json
import os
import signal
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import log_in, planned

import vmc
from vmc.engine.driver import Driver, Progress
from vmc.families import catalogue, rbm
from vmc.families.family import Family, Suggestion
from vmc.runs.runner import Opened, Watching, run_in_folder
from vmc.support.errors import InputError
from vmc.support.locks import locked


class Fields(nn.Module):
    first: float

    @nn.compact
    def __call__(self, configs):
        return configs @ self.param(
            "fields", nn.initializers.constant(self.first), configs.shape[-1:]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductFamily(Family):
    first: float | None = None

    kind = "product"

    @classmethod
    def suggest(cls, hamiltonian):
        is_free = all(len(term.factors) == 1 for term in hamiltonian.operator.terms)
        return Suggestion(cls(), "no term joins two spins") if is_free else None

    def with_defaults(self, need):
        return self.filling(first=0.125)

    def network(self, hamiltonian):
        return Fields(self.first)


FREE = vmc.Hamiltonian(-sum(vmc.X(i) + vmc.Z(i) for i in range(6)))


def test_the_defaults_choose_a_new_family_where_it_suits(tmp_path, monkeypatch, capsys, x64):
    monkeypatch.setattr(catalogue, "FAMILIES", [ProductFamily, *catalogue.FAMILIES])
    result = vmc.ground_state(FREE, steps=100, out=tmp_path)
    assert "no term joins two spins" in capsys.readouterr().out
    assert result.energy == pytest.approx(-6 * 2**0.5, rel=1e-4)
    assert "first = 0.125" in (tmp_path / "config.toml").read_text()
    fields = vmc.load(tmp_path).params["params"]["fields"]
    np.testing.assert_allclose(fields, np.log(1 + 2**0.5) / 2, rtol=0.02)

    ring = {"lattice": {"kind": "chain", "extent": 6}, "hamiltonian": {"model": "ising", "h": 1}}
    assert planned(ring, tmp_path)[0].family.kind == "rbm"
    with pytest.raises(InputError, match="Did you mean 'first'"):
        planned(ring | {"ansatz": {"kind": "product", "frist": 1}}, tmp_path)


class Scheduled(ProductFamily):
    is_scheduled = True

    def stage_for(self, hamiltonian, effort):
        return vmc.Stage(steps=7)


def test_a_new_family_keeps_its_schedule_when_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "FAMILIES", [*catalogue.FAMILIES, Scheduled])
    ring = {"lattice": {"kind": "chain", "extent": 6}, "hamiltonian": {"model": "ising", "h": 1}}
    plan = planned(ring | {"ansatz": {"kind": "product"}, "effort": "quick"}, tmp_path)[0]
    assert plan.total_steps == 7


def test_a_stored_run_is_built_from_its_plan_and_asks_no_default(tmp_path, monkeypatch):
    hamiltonian = vmc.models.heisenberg(vmc.lattices.chain(6))
    arguments = {"sampler": vmc.ExactSum(), "out": tmp_path, "progress": False}
    result = vmc.ground_state(hamiltonian, steps=2, **arguments)

    def refuse(*_):
        raise AssertionError("A default was asked for.")

    for name in ("suggest", "with_defaults", "default_symmetry"):
        monkeypatch.setattr(rbm.RBMFamily, name, refuse)
    monkeypatch.setattr("vmc.training.sectors.choose_signs", refuse)
    model, params = vmc.load(tmp_path)
    configs = hamiltonian.space.all_configs()
    np.testing.assert_allclose(model.apply(params, configs), result.log_psi(configs), rtol=1e-5)
    assert vmc.ground_state(hamiltonian, steps=3, **arguments).resumed_from == [2]


class Walk(Driver):
    """A random walk of 20 steps, which sends its own process a signal at one of them."""

    end = 20

    def __init__(self, signal_at=None):
        self.signal_at, self.taken = signal_at, 0

    def init(self):
        return Progress({"key": jax.random.key(0), "x": jnp.zeros(())}, [])

    def step(self, state):
        number, self.taken = len(state.history) + 1, self.taken + 1
        if number == self.signal_at:
            os.kill(os.getpid(), signal.SIGINT)
        key, own = jax.random.split(state.arrays["key"])
        x = state.arrays["x"] + jax.random.normal(own)
        return Progress({"key": key, "x": x}, [*state.history, {"step": number, "x": float(x)}])


def walked(walk, out, seed=0):
    return run_in_folder(out, {}, Path(), lambda stored: Opened(walk, {"seed": seed}), Watching())


def test_a_new_driver_gets_signals_checkpoints_and_resuming_from_the_runner(tmp_path, capsys):
    whole = walked(Walk(), tmp_path / "whole")
    assert "step 20/20" in capsys.readouterr().out
    with pytest.raises(KeyboardInterrupt):
        walked(Walk(signal_at=7), tmp_path / "broken")
    assert len(log_in(tmp_path / "broken")) == 7
    with locked(tmp_path / "broken"), pytest.raises(InputError, match="another process"):
        walked(Walk(), tmp_path / "broken")

    with pytest.raises(InputError, match="holds another run"):
        walked(Walk(), tmp_path / "broken", seed=1)

    resumed = walked(walk := Walk(), tmp_path / "broken")
    assert walk.taken == 13
    assert resumed.history == whole.history == log_in(tmp_path / "broken")
    assert json.loads((tmp_path / "broken/run.json").read_text())["resumed_from"] == [7]
