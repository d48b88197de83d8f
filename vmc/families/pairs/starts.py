"""Where a pair state starts: the mean field whose projected state is lowest in a few samples."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.product import Product
from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.networks.jastrow import Jastrow
from ansatz.numerics.sharding import ONE_DEVICE
from samplers.support.hardware import hardware
from vmc.engine.race import Entry, Round, race
from vmc.families.exchange import jastrow_shapes
from vmc.families.pairs.majorana_fields import has_bond_dependent_axes, parton_mean_field
from vmc.families.pairs.mean_fields import classical_order, flux_patterns
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.protocol import MoveChoice
from vmc.operators.spin_estimator import SpinEstimator
from vmc.sampling.batches import ChainBatches, Walkers
from vmc.support import activity
from vmc.support.devices import compiled
from vmc.support.errors import InputError

PATTERNS = 6
# In units of the strongest hopping.
FIELDS = (0.4, 1.0)
CHAINS, LENGTH = 8, 8
# On a GPU, where so few chains cost no more than their launches.
STARTS_AT_ONCE = 24
# Relative. It lifts the zeros that a symmetric mean field has, and lets training leave its rank.
NOISE = 2e-3
# Of the stiffest direction of the Jastrow factor. A softer one is lost in the noise.
SOFTEST, LARGEST_SPREAD = 1e-3, 1.0


class Sampling(NamedTuple):
    """A round: the batches in which each start settles and is measured. kept: how many enter."""

    kept: int | None
    settling: int
    measuring: int


FLUX_ROUNDS = [
    Sampling(kept=None, settling=1, measuring=1),
    Sampling(kept=6, settling=1, measuring=2),
    Sampling(kept=2, settling=1, measuring=5),
]
ORDER_ROUNDS = [Sampling(kept=None, settling=3, measuring=2)]


@dataclasses.dataclass(frozen=True, eq=False)
class PairStart:
    """A mean field, a Jastrow factor Σᵢ<ⱼ Wᵢⱼ sᵢ sⱼ for its pair state, and the energy of both."""

    hopping: np.ndarray
    field: np.ndarray | None = None
    jastrow: np.ndarray | float = 0.0
    energy: float = np.inf
    pairing: np.ndarray | None = None


def pair_moves(hamiltonian: LatticeHamiltonian) -> MoveChoice:
    """Plain exchanges where they are enough, as a pair state sweeps those in one kernel."""
    return "auto" if hamiltonian.space.total_sz is None else "exchange"


@functools.lru_cache(maxsize=32)
def best_fluxes(hamiltonian: LatticeHamiltonian, family: Any, seed: int) -> PairStart:
    """The lowest pattern of hoppings, for the pair state of a `PairFamily`."""
    activity.doing("searching for a mean field to start from")
    rng = np.random.default_rng(seed)
    if has_bond_dependent_axes(hamiltonian) and family.dtype.startswith("complex"):
        hopping, pairing = parton_mean_field(hamiltonian, family.antiperiodic, rng)
        return _lowest(
            hamiltonian, family, [PairStart(hopping, pairing=pairing)], ORDER_ROUNDS, seed
        )
    patterns = flux_patterns(hamiltonian, family.cell, family.antiperiodic, PATTERNS, rng)
    if not patterns:
        raise InputError(
            "H exchanges no spins, so a pair state has no mean field to start from. Set "
            'start = "random", or kind = "rbm", which suits such a model.'
        )
    return _lowest(hamiltonian, family, list(map(PairStart, patterns)), FLUX_ROUNDS, seed)


@functools.lru_cache(maxsize=32)
def best_order(
    hamiltonian: LatticeHamiltonian, family: Any, seed: int, fluxes: PairStart
) -> PairStart | None:
    """Those hoppings with a field along the classical order, if the model can hold one."""
    if not (order := classical_order(hamiltonian)):
        return None
    model = family.network(hamiltonian)
    fields = (size * order.as_seen_by(model.mixes_sz) for size in FIELDS)
    starts = [PairStart(fluxes.hopping, field, pairing=fluxes.pairing) for field in fields]
    try:
        pair_variables(model, starts[0], seed)
    except ValueError:  # The model's kind, cell or dtype cannot hold this order.
        return None
    activity.doing("trying a start with magnetic order")
    return _lowest(hamiltonian, family, starts, ORDER_ROUNDS, seed)


def pair_variables(model: Any, start: PairStart, seed: int) -> PyTree:
    variables = model.from_mean_field(start.hopping, start.pairing, start.field)
    pairs, rng = variables["params"]["pairs"], np.random.default_rng(seed)
    pairs += (NOISE * pairs.std() * rng.normal(size=pairs.shape)).astype(pairs.dtype)
    return variables


def _lowest(
    hamiltonian: LatticeHamiltonian,
    family: Any,
    starts: list[PairStart],
    rounds: list[Sampling],
    seed: int,
) -> PairStart:
    moves = pair_moves(hamiltonian)
    batches = ChainBatches(hamiltonian.markov_chain(moves, None, None).kernel, 2.0, LENGTH)
    key, estimator = jax.random.key(seed), hamiltonian.estimator()
    configs = hamiltonian.space.random_configs(key, CHAINS)
    # Twisted boundaries are a variable, so the untwisted model serves all with one program.
    untwisted = dataclasses.replace(family, antiperiodic=False).network(hamiltonian)
    model, shapes = family.network(hamiltonian), jastrow_shapes(hamiltonian)
    product = Product(untwisted, Jastrow(bias=False))

    def sampled(settling: int, measuring: int, starts: list[PairStart]) -> list[Entry[PairStart]]:
        """They go in step, so that a GPU can sample them side by side."""
        pairs = [pair_variables(model, start, seed) for start in starts]
        jastrows = [start.jastrow for start in starts]
        walkers, energies = [Walkers.at(configs)] * len(starts), []
        for index in range(settling + measuring):
            factors = (jastrow_variables(each, hamiltonian.n_sites) for each in jastrows)
            psis = [
                bind(product, x, configs, CHAINS * LENGTH) for x in zip(pairs, factors, strict=True)
            ]
            outcomes = _each_sampled(psis, walkers, batches, estimator, shapes, key, index)
            walkers, found = map(list, zip(*outcomes, strict=True))
            energies.append([np.mean(each[0]) for each in found])
            if index:  # The first batch only brings the chains to equilibrium.
                steps = np.array([_newton_step(*each) for each in found]) / index**0.5
                jastrows = [
                    x + np.tensordot(step, shapes, 1)
                    for x, step in zip(jastrows, steps, strict=True)
                ]
        means = np.nan_to_num(np.mean(energies[settling:], axis=0), nan=np.inf).tolist()
        each = zip(starts, jastrows, means, strict=True)
        return [
            Entry(energy, dataclasses.replace(x, jastrow=w, energy=energy)) for x, w, energy in each
        ]

    each = [Round(functools.partial(sampled, settling, n), kept) for kept, settling, n in rounds]
    return race(starts, each)[0].candidate


def _each_sampled(psis: list[Wavefunction], walkers: list[Walkers], *shared: Any) -> list[Any]:
    """`_sampled` for each state. A GPU takes full groups, so that one program serves them all."""
    if hardware().is_cpu:
        return jax.device_get([_sampled(*own, *shared) for own in zip(psis, walkers, strict=True)])
    stacked = jax.tree.map(lambda *x: np.stack(x), *zip(psis, walkers, strict=True))
    outcomes = []
    for first in range(0, len(psis), STARTS_AT_ONCE):
        rows = np.arange(first, first + STARTS_AT_ONCE) % len(psis)
        group = jax.tree.map(operator.itemgetter(rows), stacked)
        found = jax.device_get(_sampled_side_by_side(group, shared))
        outcomes += [jax.tree.map(operator.itemgetter(k), found) for k in range(STARTS_AT_ONCE)]
    return outcomes[: len(psis)]


@compiled
def _sampled_side_by_side(group: tuple[Wavefunction, Walkers], shared: tuple[Any, ...]) -> Any:
    return jax.vmap(lambda own: _sampled(*own, *shared))(group)


def jastrow_variables(weights: np.ndarray | float, sites: int) -> PyTree:
    upper = np.broadcast_to(weights, (sites, sites))[np.triu_indices(sites, 1)]
    return {"params": {"weights": upper.astype(np.float32)}}


def _newton_step(energies: np.ndarray, logs: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
    """A factor exp(g·U) changes the energy by 2 g·F + g·M·g, with F = Cov(U, E_loc).

    Far from the minimum that overshoots, so the step is cut to a spread of g·U.
    """
    force, matrix = (energies - energies.mean()) @ logs / len(logs), stiffness.mean(axis=0)
    if not np.isfinite(matrix + force).all():
        return np.zeros_like(force)
    sizes, modes = np.linalg.eigh(matrix)
    modes, sizes = (x[..., sizes > SOFTEST * abs(sizes).max()] for x in (modes, sizes))
    step = -modes @ (force @ modes / sizes)
    return step / max(np.std(logs @ step) / LARGEST_SPREAD, 1)


@jax.jit
def _sampled(
    psi: Wavefunction,
    walkers: Walkers,
    batches: ChainBatches,
    estimator: SpinEstimator,
    shapes: Array,
    key: Array,
    index: int,
) -> tuple[Walkers, tuple[Array, ...]]:
    """For each sample: E_loc, U = ½ sᵀWs for each shape W, and M = −½ Σ t ΔU ΔU over the moves."""
    batch, walkers = batches.draw(jax.random.fold_in(key, index), psi, walkers, 0, ONE_DEVICE)
    connected, spins = estimator.connected(psi, batch.configs), batch.configs.astype(float)
    moves, fields = estimator.elements.moves, jnp.einsum("kij,bj->bki", shapes, spins)
    change = moves.changes(batch.configs)
    steps = (change.new - change.old).astype(float)
    within = shapes[:, moves.sites[..., None], moves.sites[:, None]]
    changes = jnp.einsum("bma,bkma->bmk", steps, fields[:, :, moves.sites])
    changes += jnp.einsum("bma,kmac,bmc->bmk", steps, within, steps) / 2
    terms = (connected.elements * connected.ratios).real
    stiffness = -jnp.einsum("bm,bmk,bml->bkl", terms, changes, changes) / 2
    return walkers, (connected.energies.real, (fields * spins[:, None]).sum(axis=-1) / 2, stiffness)
