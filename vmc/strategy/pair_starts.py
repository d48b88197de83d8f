"""Where a pair state starts: the mean field whose projected state is lowest in a few samples."""

import functools
import json
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.numerics.sharding import ONE_DEVICE
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.signs import Signs
from vmc.operators.spin_estimator import SpinEstimator
from vmc.presets.building import build
from vmc.presets.mean_fields import classical_order, flux_patterns
from vmc.sampling.batches import ChainBatches, Walkers
from vmc.support import activity
from vmc.support.tables import Table

PATTERNS = 6
# In units of the strongest hopping.
FIELDS = (0.3, 0.7, 1.5)
CHAINS, LENGTH = 8, 8
# Of each round: the candidates that are left, and the batches that each of them gets.
ROUNDS = ((None, 1), (6, 2), (2, 5))
# Relative. It lifts the zeros that a symmetric mean field has, and lets training leave its rank.
NOISE = 2e-3


class Start(NamedTuple):
    """A mean field, the variables of its pair state, and the sampled energy of that."""

    hopping: np.ndarray
    field: np.ndarray | None
    variables: PyTree
    energy: float = np.inf


def best_start(hamiltonian: Hamiltonian, table: Table, seed: int) -> Start:
    """For the pair state with these keys, before any factor or projection."""
    keys = {key: table[key] for key in ("kind", "cell", "antiperiodic", "dtype") if key in table}
    return _best_start(hamiltonian, json.dumps(keys, sort_keys=True), seed)


@functools.lru_cache(maxsize=32)
def _best_start(hamiltonian: Hamiltonian, keys: str, seed: int) -> Start:
    activity.doing("searching for a mean field to start from")
    table, rng = json.loads(keys), np.random.default_rng(seed)
    model = _pair_state(hamiltonian, table)

    def start(hopping: np.ndarray, field: np.ndarray | None = None) -> Start:
        variables = model.from_mean_field(hopping, field=field)
        pairs = variables["params"]["pairs"]
        pairs += (NOISE * pairs.std() * rng.normal(size=pairs.shape)).astype(pairs.dtype)
        return Start(hopping, field, variables)

    if model.mixes_sz and hamiltonian.has_sz_sectors:  # A determinant finds the fluxes for less.
        patterns = [best_start(hamiltonian, table | {"kind": "pairs", "dtype": None}, seed).hopping]
    else:
        patterns = flux_patterns(
            hamiltonian, table.get("cell"), table["antiperiodic"], PATTERNS, rng
        )
    # Twisted boundaries are a variable, so the untwisted model serves all with one program.
    untwisted = _pair_state(hamiltonian, table | {"antiperiodic": False})
    best = _lowest(hamiltonian, untwisted, list(map(start, patterns)), seed)

    ordered = []
    for strength in FIELDS:
        if order := classical_order(hamiltonian):
            try:
                ordered.append(start(best.hopping, strength * order.as_seen_by(model.mixes_sz)))
            except ValueError:  # The model's kind, cell or dtype cannot hold this order.
                break
    return _lowest(hamiltonian, untwisted, [best, *ordered], seed) if ordered else best


def _pair_state(hamiltonian: Hamiltonian, table: Table) -> Any:
    return build(hamiltonian, Signs(None, False), 1, table | {"factors": []}).model


def _lowest(hamiltonian: Hamiltonian, model: Any, starts: list[Start], seed: int) -> Start:
    moves = "auto" if hamiltonian.space.total_sz is None else "exchange"
    batches = ChainBatches(hamiltonian.markov_chain(moves, None, None).kernel, 2.0, LENGTH)
    key, estimator = jax.random.key(seed), hamiltonian.estimator()
    configs = hamiltonian.space.random_configs(key, CHAINS)

    def energy(start: Start, count: int) -> float:
        psi = bind(model, start.variables, configs, CHAINS * LENGTH)
        walkers, energies = Walkers.at(configs), []
        for index in range(count + 1):  # The first batch only brings the chains to equilibrium.
            walkers, found = _sampled(batches, estimator, psi, walkers, key, index)
            energies.append(found)
        return float(np.nan_to_num(np.mean(energies[1:]), nan=np.inf))

    for kept, count in ROUNDS:
        starts = [start._replace(energy=energy(start, count)) for start in starts[:kept]]
        starts.sort(key=lambda start: start.energy)
    return starts[0]


@jax.jit
def _sampled(
    batches: ChainBatches,
    estimator: SpinEstimator,
    psi: Wavefunction,
    walkers: Walkers,
    key: Array,
    index: int,
) -> tuple[Walkers, Array]:
    batch, walkers = batches.draw(jax.random.fold_in(key, index), psi, walkers, 0, ONE_DEVICE)
    return walkers, estimator(psi, batch.configs).real.mean()
