"""A new space, a network with a fast update and a new objective, all from outside the packages."""

import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import rayleigh, thorough

import ansatz
import vmc
from ansatz.core.updates import amplitude_ratios
from samplers import Evaluation, Proposal
from samplers.mcmc.metropolis import Chains, Kernel
from samplers.mcmc.moves import move_table
from samplers.support.pytree import pytree
from vmc.engine.stages import Stage
from vmc.families.own import OwnFamily
from vmc.operators.protocol import AnyHamiltonian, LocalEstimator, MarkovChain
from vmc.runs.runner import Watching, run_in_memory
from vmc.spaces.protocol import Space
from vmc.support.devices import full_precision
from vmc.training.choosing import choose_plan
from vmc.training.driver import TrainingDriver
from vmc.training.request import RunRequest

SITES = 8
FLIPS = move_table([((site, 1),) for site in range(SITES)], levels=2, antiparallel=False)
SAMPLER = vmc.Metropolis(samples=128, final_samples=8192)


def is_allowed(configs):
    return ~((configs > 0) & (jnp.roll(configs, 1, axis=-1) > 0)).any(axis=-1)


class Blockade(Space):
    """A ring of atoms, of which no two neighbours are excited."""

    n_sites, config_dtype, dimension = SITES, np.int32, 47  # The eighth Lucas number.

    def __str__(self):
        return "a blockaded ring"

    def all_configs(self):
        every = np.array(list(itertools.product([-1, 1], repeat=SITES)))
        return every[np.asarray(is_allowed(every))]

    def random_configs(self, key, count):
        return jnp.full((count, SITES), -1, np.int32)


@pytree
class FlipEnergy(LocalEstimator):
    detuning: float

    def __call__(self, psi, configs, keys=None):
        possible = is_allowed(configs[:, None] * (1 - 2 * np.eye(SITES, dtype=np.int32)))
        ratios = amplitude_ratios(psi, configs, jax.tree.map(jnp.asarray, FLIPS), possible)
        return -ratios.sum(axis=1).astype(float) - self.detuning * (configs > 0).sum(axis=1)


class WithinBlockade:
    def __init__(self, target):
        self.evaluate, self.commit, self.target = target.evaluate, target.commit, target

    def ratio(self, before, change, moved):
        log_ratio, pending = self.target.ratio(before, change, moved)
        return Proposal(jnp.where(is_allowed(moved), log_ratio, -jnp.inf), pending)


@pytree
class BlockadedFlips(Kernel):
    flips: Chains

    def sweep(self, keys, target, configs, beta):
        return self.flips.sweep(keys, WithinBlockade(target), configs, beta)


class PXP(AnyHamiltonian):
    """H = −Σ X − Δ Σ n, within the blockade."""

    space, n_sites, detuning = Blockade(), SITES, -0.5
    energy_scale = 1.5

    def estimator(self, terms=None):
        return FlipEnergy(self.detuning)

    def markov_chain(self, moves, sweep_size, step_size):
        return MarkovChain(BlockadedFlips(Chains(FLIPS, SITES + 1)), SITES + 1)


CONFIGS = Blockade().all_configs()
ONE_FLIP_APART = (CONFIGS[:, None] != CONFIGS).sum(axis=-1) == 1
MATRIX = -1.0 * ONE_FLIP_APART - PXP.detuning * np.diag((CONFIGS > 0).sum(axis=1))


class ModeUpdates(NamedTuple):
    fields: jax.Array
    mode: jax.Array

    def evaluate(self, configs):
        amplitude = configs.astype(self.mode.dtype) @ self.mode
        return Evaluation(
            2 * (configs.astype(self.mode.dtype) @ self.fields + amplitude**2), amplitude
        )

    def log_ratio(self, amplitude, change):
        steps = (change.new - change.old).astype(self.mode.dtype)
        after = amplitude + (steps * self.mode[change.sites]).sum(axis=-1)
        return (steps * self.fields[change.sites]).sum(axis=-1) + after**2 - amplitude**2, after

    def ratio(self, before, change, moved):
        log_ratio, amplitude = self.log_ratio(before.cache, change)
        return Proposal(2 * log_ratio, amplitude)

    def commit(self, before, proposal, accepted):
        return Evaluation(
            before.log_density + jnp.where(accepted, proposal.log_ratio, 0),
            jnp.where(accepted, proposal.pending, before.cache),
        )

    def ratios(self, configs, moves, wanted):
        amplitude = self.evaluate(configs).cache[:, None]
        return jnp.exp(self.log_ratio(amplitude, moves.changes(configs))[0])


class PlainMode(nn.Module):
    """log ψ = a·s + (w·s)²."""

    scale: float = 0.05

    @nn.compact
    def __call__(self, configs):
        start = nn.initializers.normal(self.scale)
        fields, mode = (self.param(name, start, (SITES,), float) for name in ("fields", "mode"))
        return configs @ fields + (configs @ mode) ** 2


class Mode(PlainMode):
    updates: type = ModeUpdates

    def local_updates(self, variables):
        return self.updates(**variables["params"])


@pytree
class Infidelity:
    """1 − |⟨φ|ψ⟩|², with φ a `PlainMode` of these parameters."""

    target: dict

    def local_values(self, key, psi, batch, energies):
        log_target = PlainMode().apply(self.target, batch.configs)
        ratios = jnp.exp(log_target - psi(batch.configs))
        return -ratios * (batch.weights @ ratios) / (batch.weights @ ratios**2)


def test_a_new_space_trains_a_new_network_through_its_fast_update(capsys, monkeypatch):
    calls, ratio = [], ModeUpdates.ratio
    monkeypatch.setattr("vmc.engine.prepared_stage.own_fast_path_fault", lambda *_: None)
    monkeypatch.setattr("vmc.engine.prepared_stage.own_fast_path_fault", lambda *_: None)
    monkeypatch.setattr(ModeUpdates, "ratio", lambda *given: calls.append(1) or ratio(*given))
    fast = vmc.ground_state(PXP(), Mode(), sampler=SAMPLER, steps=100)
    assert calls and "its own fast paths: local_updates" in capsys.readouterr().out

    plain = vmc.ground_state(PXP(), PlainMode(), sampler=SAMPLER, steps=100, progress=False)
    assert fast.energy == pytest.approx(plain.energy, rel=1e-9)  # The same samples throughout.
    true, lowest = rayleigh(MATRIX, fast.log_psi(CONFIGS)), np.linalg.eigvalsh(MATRIX)[0]
    assert abs(fast.energy - true) < 4 * fast.error < 0.02
    assert 0 < true - lowest < 0.005 * abs(lowest) < fast.excess * fast.excess_scale
    assert fast.total_sz is None and fast.v_score is None


def test_a_new_objective_is_what_training_minimises():
    with full_precision():
        target = PlainMode(scale=0.2).init(jax.random.key(1), CONFIGS)
        request = RunRequest(
            hamiltonian=PXP(),
            model=OwnFamily(source=Mode()),
            objective=Infidelity(target),
            settings=Stage(steps=0, sampler=vmc.ExactSum(), optimizer=vmc.SR(learning_rate=0.3)),
            steps=300,
        )
        result = run_in_memory(TrainingDriver(choose_plan(request)), Watching(verbose=False))
        log_target = PlainMode().apply(target, CONFIGS)
    psi, phi = np.exp(np.array([result.log_psi(CONFIGS), log_target]))
    assert (psi @ phi) ** 2 / (psi @ psi) / (phi @ phi) > 0.9999
    assert result.energy == pytest.approx(rayleigh(MATRIX, log_target), rel=1e-2)
    assert result.energy > 0.8 * np.linalg.eigvalsh(MATRIX)[0] and result.verdict == "unconverged"


class HalvedRatio(ModeUpdates):
    def ratio(self, before, change, moved):
        log_ratio, amplitude = super().ratio(before, change, moved)
        return Proposal(log_ratio / 2, (log_ratio, amplitude))

    def commit(self, before, proposal, accepted):
        return super().commit(before, Proposal(*proposal.pending), accepted)


class StaleCache(ModeUpdates):
    def commit(self, before, proposal, accepted):
        return super().commit(before, proposal, accepted)._replace(cache=before.cache)


class SquaredRatios(ModeUpdates):
    def ratios(self, configs, moves, wanted):
        return super().ratios(configs, moves, wanted) ** 2


class UnsquaredDensity(ModeUpdates):
    def evaluate(self, configs):
        log_density, cache = super().evaluate(configs)
        return Evaluation(log_density / 2, cache)


class NoCommit(ModeUpdates):
    commit = None


class SharedCache(ModeUpdates):
    def evaluate(self, configs):
        return super().evaluate(configs)._replace(cache=self.mode[:3])


class ComplexRatio(ModeUpdates):
    def ratio(self, before, change, moved):
        log_ratio, amplitude = super().ratio(before, change, moved)
        return Proposal(log_ratio + 0j, amplitude)


class UnnamedProposal(ModeUpdates):
    def ratio(self, before, change, moved):
        return tuple(super().ratio(before, change, moved))


class NarrowedCache(ModeUpdates):
    def commit(self, before, proposal, accepted):
        log_density, cache = super().commit(before, proposal, accepted)
        return Evaluation(log_density, cache.astype(jnp.float32))


class TransposedRatios(ModeUpdates):
    def ratios(self, configs, moves, wanted):
        return super().ratios(configs, moves, wanted).T


class WithAnOption(PlainMode):
    def local_updates(self, variables, updates=SquaredRatios):
        return updates(**variables["params"])


class WrongGram(PlainMode):
    def gram(self, variables, left, right, dtype):
        return left.astype(dtype) @ right.astype(dtype).T  # It forgets the mode.


RING = vmc.models.ising(vmc.lattices.chain(SITES), h=1)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Mode(updates=HalvedRatio), "ratio or commit"),
        (Mode(updates=StaleCache), "ratio or commit"),
        (Mode(updates=SquaredRatios), r"\.ratios differs"),
        (Mode(updates=UnsquaredDensity), r"\.evaluate differs"),
        (Mode(updates=NoCommit), "has no method commit"),
        (Mode(updates=SharedCache), "evaluate returned the cache .* chains as their first axis"),
        (Mode(updates=ComplexRatio), "ratio returned a log_ratio of complex128.* real part"),
        (Mode(updates=UnnamedProposal), "ratio returned a tuple. Return samplers.Proposal"),
        (Mode(updates=NarrowedCache), "commit returned .*float32.* that evaluate gives"),
        (Mode(updates=TransposedRatios), r"ratios returned .* \(batch, moves\)"),
        (WithAnOption(), r"\.ratios differs"),
        (WrongGram(), "WrongGram.gram differs"),
    ],
)
def test_a_wrong_fast_path_is_refused_before_the_first_step(model, words):
    with pytest.raises(vmc.InputError, match=words):
        vmc.ground_state(RING, model, progress=False)


@thorough
def test_a_fast_path_that_fresh_parameters_excuse_is_caught_on_the_trained_ones():
    with pytest.raises(vmc.RunError, match="On the trained parameters"):
        vmc.ground_state(RING, Mode(scale=1e-6, updates=StaleCache), steps=300, progress=False)


class OneSiteAtATime(ModeUpdates):
    def log_ratio(self, amplitude, change):
        return super().log_ratio(amplitude, jax.tree.map(lambda array: array[..., :1], change))


def test_observables_do_not_rest_on_moves_that_were_never_checked():
    model = Mode(scale=0.2, updates=OneSiteAtATime)
    result = vmc.ground_state(RING, model, sampler=vmc.ExactSum(), steps=0, progress=False)
    found = vmc.measure(result, groups=[], operators={"xx": vmc.X(0) @ vmc.X(1)}, exact=False)
    configs = np.array(list(itertools.product([-1, 1], repeat=SITES)))
    flipped = configs * np.where(np.arange(SITES) < 2, -1, 1)
    psi, partner = (np.exp(result.log_psi(each)) for each in (configs, flipped))
    assert found.own["xx"].value == pytest.approx(psi @ partner / (psi @ psi), rel=1e-9)


class OwnRBM(ansatz.RBM):
    def local_updates(self, variables):
        return super().local_updates(variables)

    def projected_updates(self, variables, projection):
        return super().projected_updates(variables, projection)

    def gram(self, variables, left, right, dtype):
        return super().gram(variables, left, right, dtype)


@thorough
@pytest.mark.parametrize("symmetry", [None, vmc.Symmetry(momentum=3)], ids=["plain", "with zeros"])
def test_right_fast_paths_pass_in_single_precision(symmetry, capsys):
    hamiltonian = vmc.models.heisenberg(vmc.lattices.chain(6))
    options = {"symmetry": symmetry, "sampler": SAMPLER, "steps": 100}
    result = vmc.ground_state(hamiltonian, OwnRBM(dtype="complex64"), **options)
    assert "local_updates, projected_updates, gram" in capsys.readouterr().out
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-3)


def test_a_method_that_only_shares_a_name_is_no_fast_path(capsys):
    class Unrelated(PlainMode):
        def gram(self, features):
            raise AssertionError

    vmc.ground_state(RING, Unrelated(), sampler=vmc.ExactSum(), steps=1)
    assert "fast paths" not in capsys.readouterr().out


def test_a_new_space_is_told_what_needs_spins():
    for options, words in [
        ({}, "Pass a model of your own"),
        ({"model": Mode(), "symmetry": vmc.Symmetry(momentum=0)}, "symmetry of spins"),
        ({"model": Mode(), "sign_rule": "marshall"}, "rotates spins"),
    ]:
        with pytest.raises(vmc.InputError, match=words):
            vmc.ground_state(PXP(), **options)
