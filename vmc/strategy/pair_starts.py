"""Where a pair state starts: the mean field whose projected state is lowest in a few samples."""

import functools
import json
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
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.signs import Signs
from vmc.operators.spin_estimator import SpinEstimator
from vmc.presets import cells
from vmc.presets.building import build
from vmc.presets.ladders import pair_moves
from vmc.presets.majorana_fields import has_bond_dependent_axes, parton_mean_field
from vmc.presets.mean_fields import classical_order, flux_patterns, jastrow_shapes
from vmc.sampling.batches import ChainBatches, Walkers
from vmc.support import activity
from vmc.support.devices import compiled
from vmc.support.errors import InputError
from vmc.support.tables import Table

PATTERNS = 6
# In units of the strongest hopping.
FIELDS = (0.4, 1.0)
CHAINS, LENGTH = 8, 8
# On a GPU, where so few chains cost no more than their launches.
STARTS_AT_ONCE = 24
# Of each round: the candidates that are left, and the batches in which each of them settles
# and is measured.
Rounds = list[tuple[int | None, int, int]]
FLUX_ROUNDS: Rounds = [(None, 1, 1), (6, 1, 2), (2, 1, 5)]
ORDER_ROUNDS: Rounds = [(None, 3, 2)]
# Relative. It lifts the zeros that a symmetric mean field has, and lets training leave its rank.
NOISE = 2e-3
# Of the stiffest direction of the Jastrow factor. A softer one is lost in the noise.
SOFTEST, LARGEST_SPREAD = 1e-3, 1.0


class Start(NamedTuple):
    """A mean field, a Jastrow factor Σᵢ<ⱼ Wᵢⱼ sᵢ sⱼ for its pair state, and the energy of both."""

    hopping: np.ndarray
    field: np.ndarray | None = None
    jastrow: np.ndarray | float = 0.0
    energy: float = np.inf
    pairing: np.ndarray | None = None


def best_start(hamiltonian: Hamiltonian, table: Table, seed: int) -> tuple[Any, PyTree]:
    """The pair state with these keys, times their Jastrow factor if one follows, and variables."""
    starts = best_fluxes(hamiltonian, table, seed), best_order(hamiltonian, table, seed)
    best = min(filter(None, starts), key=lambda start: start.energy)
    model = _pair_state(hamiltonian, _keys(table))
    variables = _variables(model, best, seed)
    if [each.get("kind") for each in table["factors"][:1]] != ["jastrow"]:
        return model, variables
    sites = hamiltonian.n_sites
    weights = np.broadcast_to(best.jastrow, (sites, sites))
    if cell := table["factors"][0].get("cell"):  # It may be smaller than that of H.
        shifts = cells.translations(hamiltonian.crystal, cell)
        weights = np.mean([weights[np.ix_(shift, shift)] for shift in shifts], axis=0)
    return Product(model, Jastrow(bias=False)), (variables, _jastrow_variables(weights, sites))


def best_fluxes(hamiltonian: Hamiltonian, table: Table, seed: int) -> Start:
    """The lowest pattern of hoppings. Where it can, a determinant finds that for less."""
    if hamiltonian.has_sz_sectors and hamiltonian.space.total_sz is not None:
        table = table | {"kind": "pairs", "dtype": None}
    return _best_fluxes(hamiltonian, _keys(table), seed)


def best_order(hamiltonian: Hamiltonian, table: Table, seed: int) -> Start | None:
    """Those hoppings with a field along the classical order, if the model can hold one."""
    return _best_order(hamiltonian, _keys(table), seed)


def _keys(table: Table) -> str:
    """Those that a start depends on, in a form that can be hashed."""
    return json.dumps({key: table.get(key) for key in ("kind", "cell", "antiperiodic", "dtype")})


@functools.lru_cache(maxsize=32)
def _best_fluxes(hamiltonian: Hamiltonian, keys: str, seed: int) -> Start:
    activity.doing("searching for a mean field to start from")
    table, rng = json.loads(keys), np.random.default_rng(seed)
    if has_bond_dependent_axes(hamiltonian) and str(table["dtype"]).startswith("complex"):
        hopping, pairing = parton_mean_field(hamiltonian, table["antiperiodic"], rng)
        return _lowest(hamiltonian, keys, [Start(hopping, pairing=pairing)], ORDER_ROUNDS, seed)
    patterns = flux_patterns(hamiltonian, table["cell"], table["antiperiodic"], PATTERNS, rng)
    if not patterns:
        raise InputError(
            "H exchanges no spins, so a pair state has no mean field to start from. Set "
            'start = "random", or kind = "rbm", which suits such a model.'
        )
    return _lowest(hamiltonian, keys, list(map(Start, patterns)), FLUX_ROUNDS, seed)


@functools.lru_cache(maxsize=32)
def _best_order(hamiltonian: Hamiltonian, keys: str, seed: int) -> Start | None:
    if not (order := classical_order(hamiltonian)):
        return None
    fluxes, model = best_fluxes(hamiltonian, json.loads(keys), seed), _pair_state(hamiltonian, keys)
    fields = (size * order.as_seen_by(model.mixes_sz) for size in FIELDS)
    starts = [Start(fluxes.hopping, field, pairing=fluxes.pairing) for field in fields]
    try:
        _variables(model, starts[0], seed)
    except ValueError:  # The model's kind, cell or dtype cannot hold this order.
        return None
    activity.doing("trying a start with magnetic order")
    return _lowest(hamiltonian, keys, starts, ORDER_ROUNDS, seed)


def _pair_state(hamiltonian: Hamiltonian, keys: str, **changes: Any) -> Any:
    table = json.loads(keys) | changes | {"factors": []}
    return build(hamiltonian, Signs(None, False), 1, table).model


def _variables(model: Any, start: Start, seed: int) -> PyTree:
    variables = model.from_mean_field(start.hopping, start.pairing, start.field)
    pairs, rng = variables["params"]["pairs"], np.random.default_rng(seed)
    pairs += (NOISE * pairs.std() * rng.normal(size=pairs.shape)).astype(pairs.dtype)
    return variables


def _lowest(
    hamiltonian: Hamiltonian, keys: str, starts: list[Start], rounds: Rounds, seed: int
) -> Start:
    moves = pair_moves(hamiltonian)
    batches = ChainBatches(hamiltonian.markov_chain(moves, None, None).kernel, 2.0, LENGTH)
    key, estimator = jax.random.key(seed), hamiltonian.estimator()
    configs = hamiltonian.space.random_configs(key, CHAINS)
    # Twisted boundaries are a variable, so the untwisted model serves all with one program.
    model, untwisted = (_pair_state(hamiltonian, keys, **x) for x in ({}, {"antiperiodic": False}))

    shapes = jastrow_shapes(hamiltonian)

    product = Product(untwisted, Jastrow(bias=False))

    def sampled(starts: list[Start], settling: int, count: int) -> list[Start]:
        """They go in step, so that a GPU can sample them side by side."""
        pairs = [_variables(model, start, seed) for start in starts]
        jastrows = [start.jastrow for start in starts]
        walkers, energies = [Walkers.at(configs)] * len(starts), []
        for index in range(settling + count):
            factors = (_jastrow_variables(each, hamiltonian.n_sites) for each in jastrows)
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
        return [start._replace(jastrow=jastrow, energy=energy) for start, jastrow, energy in each]

    for kept, *counts in rounds:
        starts = sorted(sampled(starts[:kept], *counts), key=lambda start: start.energy)
    return starts[0]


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


def _jastrow_variables(weights: np.ndarray | float, sites: int) -> PyTree:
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
    couplings, spins = estimator.couplings(psi, batch.configs), batch.configs.astype(float)
    moves, fields = estimator.elements.moves, jnp.einsum("kij,bj->bki", shapes, spins)
    change = moves.changes(batch.configs)
    steps = (change.new - change.old).astype(float)
    within = shapes[:, moves.sites[..., None], moves.sites[:, None]]
    changes = jnp.einsum("bma,bkma->bmk", steps, fields[:, :, moves.sites])
    changes += jnp.einsum("bma,kmac,bmc->bmk", steps, within, steps) / 2
    terms = (couplings.elements * couplings.ratios).real
    stiffness = -jnp.einsum("bm,bmk,bml->bkl", terms, changes, changes) / 2
    return walkers, (couplings.energies.real, (fields * spins[:, None]).sum(axis=-1) / 2, stiffness)
