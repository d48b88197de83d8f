"""Dense linear algebra that shares no code with the engine."""

import functools
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

EXACT_CASES = json.loads(Path(__file__).with_name("exact_energies.json").read_text())
ROOT = Path(__file__).parents[1]
thorough = pytest.mark.thorough


def further(*case):
    """A case that CI runs after the quick tests."""
    return pytest.param(*case, marks=thorough)


def slow(*case):
    """A case that repeats what a quicker one of its test covers, and runs with -m slow."""
    return pytest.param(*case, marks=pytest.mark.slow)


def both_ways(names):
    """Each name with True and with False: the quick cases alternate, and CI runs the others."""
    quick = [(name, k % 2 == 0) for k, name in enumerate(names)]
    return quick + [further(name, not flag) for name, flag in quick]


_R2 = np.sqrt(2)
_RAISING = {2: [[0, 0], [1, 0]], 3: [[0, 0, 0], [_R2, 0, 0], [0, _R2, 0]]}
_RAISING[4] = np.diag([np.sqrt(3), 2, np.sqrt(3)], -1)


def site_matrix(symbol, levels):
    """Rows and columns run over increasing m."""
    if symbol == "n":
        return np.diag(np.arange(levels, dtype=complex))
    if symbol in "XYZ":
        return 2 * site_matrix("S" + symbol.lower(), levels)
    up = np.array(_RAISING[levels], complex)
    z = (up @ up.T - up.T @ up) / 2
    return {"Sp": up, "Sm": up.T, "Sx": (up + up.T) / 2, "Sy": (up - up.T) / 2j, "Sz": z}[symbol]


def embed(symbol, site, n, levels=2):
    """levels: of all sites, or of each."""
    sizes = enumerate(np.broadcast_to(levels, n).tolist())
    matrices = [site_matrix(symbol, d) if i == site else np.eye(d) for i, d in sizes]
    return functools.reduce(np.kron, matrices)


def kron_matrix(operator, n, levels=2):
    size = np.broadcast_to(levels, n).prod()
    total = np.zeros((size, size), complex)
    for coupling, factors in operator.terms:
        matrices = [embed(symbol, site, n, levels) for symbol, site in factors]
        total += coupling * functools.reduce(np.matmul, matrices or [np.eye(size)])
    return total


def basis(n, levels=2, total_sz=None):
    values = (range(1 - d, d, 2) for d in np.broadcast_to(levels, n))
    configs = np.array(list(itertools.product(*values)), np.int32)
    return configs if total_sz is None else configs[configs.sum(axis=1) == 2 * total_sz]


def sector_matrix(hamiltonian):
    """The matrix of a Hamiltonian in its sector and constraints, and the configurations there."""
    space = hamiltonian.space
    n, levels = space.n_sites, (2 * np.array(space.spin) + 1).astype(int)
    configs = basis(n, levels)
    kept = np.full(len(configs), True)
    if space.total_sz is not None:
        kept = configs.sum(axis=1) == 2 * space.total_sz
    for constraint in hamiltonian.constraints:
        for operator in constraint.operators:
            values = kron_matrix(operator, n, levels).diagonal().real
            kept &= (values > constraint.low - 1e-9) & (values < constraint.high + 1e-9)
    matrix = kron_matrix(hamiltonian.operator, n, levels)
    return matrix[np.ix_(kept, kept)], configs[kept]


def rayleigh(matrix, log_psi):
    log_psi = np.asarray(log_psi, complex)
    psi = np.exp(log_psi - log_psi.real.max())
    return (psi.conj() @ matrix @ psi).real / (psi.conj() @ psi).real


def lanczos_steps(matrix, psi):
    """The energies and the variances of a vector after no, one and two Lanczos steps."""
    krylov = np.linalg.qr(np.stack([psi, matrix @ psi, matrix @ (matrix @ psi)], axis=1))[0]
    found = []
    for span in (krylov[:, :size] for size in (1, 2, 3)):
        levels, vectors = np.linalg.eigh(span.conj().T @ matrix @ span)
        lowest = span @ vectors[:, 0]
        found.append((levels[0], np.linalg.norm(matrix @ lowest - levels[0] * lowest) ** 2))
    return np.transpose(found)


def to_reals(tree):
    """Each leaf in turn; of a complex one, its real and then its imaginary part."""
    parts = [[x.real, x.imag] if np.iscomplexobj(x) else [x] for x in jax.tree.leaves(tree)]
    return np.concatenate([np.ravel(part) for pair in parts for part in pair])


def from_reals(vector, like):
    leaves, used = [], 0
    for x in jax.tree.leaves(like):
        count = 2 if np.iscomplexobj(x) else 1
        parts = vector[used : used + count * np.size(x)].reshape(count, *np.shape(x))
        leaves.append(parts[0] + 1j * parts[1] if count == 2 else parts[0])
        used += parts.size
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def central_differences(fun, tree, h=1e-6):
    """∂fun/∂x along a last axis, for x = to_reals(tree)."""
    x = to_reals(tree)

    def at(vector):
        return np.asarray(fun(from_reals(vector, tree)))

    return np.stack([(at(x + d) - at(x - d)) / (2 * h) for d in h * np.eye(len(x))], axis=-1)


def randomised(tree, scale, seed=0):
    rng = np.random.default_rng(seed)

    def draw(x):
        value = rng.normal(size=x.shape) + 1j * rng.normal(size=x.shape)
        return (scale * (value if np.iscomplexobj(x) else value.real)).astype(x.dtype)

    return jax.tree.map(draw, tree)


def after_move(target, before, change, moved):
    """A target's evaluation after a move that every chain accepts."""
    proposal = target.ratio(before, change, moved)
    return target.commit(before, proposal, np.ones(len(moved), bool))


def assert_converged(result, exact):
    assert result.exact_energy == pytest.approx(exact, abs=2e-5)
    assert result.verdict == "converged"
    assert -4 * result.error - 2e-5 < result.energy - exact < 1e-3 * result.excess_scale


def coherent(direction, levels=2):
    """The state of one spin with the most of it along a direction."""
    along = sum(
        x * site_matrix(f"S{axis}", levels) for x, axis in zip(direction, "xyz", strict=True)
    )
    return np.linalg.eigh(along)[1][:, -1]


def evolved(matrix_at, state, times, substeps=1):
    """The state at each time, by dense exponentials at the midpoints of equal substeps."""
    states = [state / np.linalg.norm(state)]
    for start, end in itertools.pairwise(times):
        state, dt = states[-1], (end - start) / substeps
        for k in range(substeps):
            values, vectors = np.linalg.eigh(matrix_at(start + (k + 0.5) * dt))
            state = vectors @ (np.exp(-1j * dt * values) * (vectors.conj().T @ state))
        states.append(state)
    return np.array(states)


def means(matrix, states):
    return np.einsum("ti,ij,tj->t", states.conj(), matrix, states)
