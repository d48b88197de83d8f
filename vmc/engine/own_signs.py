"""Whether a model has the signs of a sign rule in it already, so that the rule would undo them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ansatz.core.wavefunction import bind
from ansatz.core.wrappers import unwrap
from ansatz.derivatives.batched import log_amplitudes
from vmc.engine.model_checks import traced_psi
from vmc.operators.on_lattice import LatticeHamiltonian

CHAINS = 128
MOVES_PER_SITE, FEWEST_MOVES, MOST_MOVES = 4, 64, 400


def rise_by_rule(
    angles: tuple[float, ...],
    hamiltonian: LatticeHamiltonian,
    model: Any,
    params: PyTree | None,
    chunk_size: int | None,
) -> float:
    """How far the rule would raise the energy of a state, over the size of its off-diagonal part.

    A trained state can hide its rule inside a function or a module, or have learned its signs. So
    this looks at the values: a short Metropolis walk along H's moves sums the off-diagonal energy,
    by its bounded estimator Re(H r)/(1 + |r|²), with the rule and without.
    """
    if params is None and not unwrap(model).network.holds_variables:
        return 0.0
    moves, rng = hamiltonian.elements.moves, np.random.default_rng(0)
    configs: Any = np.asarray(hamiltonian.space.random_configs(jax.random.key(0), CHAINS))
    shapes = traced_psi(hamiltonian, model, params, chunk_size)
    if not (len(moves) and jnp.issubdtype(shapes.network_dtype(configs), jnp.complexfloating)):
        return 0.0
    psi = bind(model, params, configs, chunk_size)
    logs, chains = np.asarray(log_amplitudes(psi, configs), complex), np.arange(CHAINS)
    length = min(max(MOVES_PER_SITE * hamiltonian.n_sites, FEWEST_MOVES), MOST_MOVES)
    rise = size = 0.0
    for step in range(length):
        move = rng.integers(len(moves), size=CHAINS)
        # Of the table of every chain's move on every chain, each chain's own.
        elements = hamiltonian.elements.off_diagonal(configs, move)[chains, chains]
        moved = np.asarray(moves.change(configs, move).apply(configs))
        moved = np.where(elements[:, None] != 0, moved, configs)
        moved_logs = np.asarray(log_amplitudes(psi, moved), complex)
        with np.errstate(all="ignore"):
            log_ratios = moved_logs - logs
            bounded_ratios = np.exp(1j * log_ratios.imag) / np.cosh(log_ratios.real)
            energies = np.nan_to_num(elements * bounded_ratios)
        if step >= length // 2:
            phases_of_rule = np.exp(0.5j * (moved - configs) @ angles)
            rise += (energies * (phases_of_rule - 1)).real.sum()
            size += abs(energies).sum()
        log_uniform = np.log1p(-rng.random(CHAINS))
        accepted = (log_uniform < 2 * log_ratios.real) | np.isneginf(logs.real)
        configs = np.where(accepted[:, None], moved, configs)
        logs = np.where(accepted, moved_logs, logs)
    return rise / (size or 1)
