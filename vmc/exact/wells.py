"""The wells of a potential on the line, and the tunnelling between them.

Training follows the slope of the energy, so a state can settle in a well that is not the deepest,
or in one of several that the ground state shares. Its variance shows neither.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from ansatz.numerics.tracing import with_private_constants
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.protocol import AnyHamiltonian

# The starts lie this far from the origin, in the widths that the energy scale suggests.
DISTANCES = (0.5, 1, 2, 4, 8, 16)
STARTS_AT_EACH = 4
# Along each ray of starts, the potential is also scanned at these distances for its lowest point.
SCANNED = np.geomspace(1, 10**4, 2048)
MOST_MIXED_STARTS = 32
POINTS = 256
PATH_POINTS = 64


class Well(NamedTuple):
    """A Gaussian |ψ|² whose energy no small change of its centre or widths lowers."""

    energy: float
    centre: np.ndarray
    widths: np.ndarray

    def distances(self, configs: np.ndarray) -> np.ndarray:
        """From the centre, in widths."""
        return np.linalg.norm((configs - self.centre) / self.widths, axis=-1)


@jax.jit
def _potentials(potential: Callable, configs: np.ndarray) -> jax.Array:
    return with_private_constants(jax.vmap(potential), configs)


def potential_at(hamiltonian: ContinuousHamiltonian, configs: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_potentials(hamiltonian.potential, configs))


@jax.jit
@jax.value_and_grad
def _gaussian_energy(
    shape: jax.Array, potential: Callable, mass: float, noise: np.ndarray
) -> jax.Array:
    """Σ 1/(8mσ²) + ⟨V⟩. shape: the centre, and the logarithms of the widths σ."""
    centre, widths = shape[0], jnp.exp(shape[1])
    return (widths**-2).sum() / (8 * mass) + _potentials(potential, centre + widths * noise).mean()


def _relaxed(hamiltonian: ContinuousHamiltonian, start: np.ndarray, width: float) -> Well | None:
    """The well that a Gaussian slides into, or None if it falls or spreads for ever."""
    # Each coordinate sees the same values, and each point has its opposite among the others, so
    # wells that mirror each other get equal energies.
    values = special.ndtri((np.arange(POINTS) + 0.5) / POINTS)
    half = np.random.default_rng(0).permuted(np.outer(values[::2], np.ones(len(start))), axis=0)
    noise = np.concatenate([half, -half]) / values.std()

    def energy(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = _gaussian_energy(
            flat.reshape(2, -1), hamiltonian.potential, hamiltonian.mass, noise
        )
        return float(value) / hamiltonian.energy_scale, np.ravel(slopes) / hamiltonian.energy_scale

    first = np.concatenate([start, np.full(len(start), math.log(width))])
    options = {"ftol": 0, "gtol": 1e-7, "maxiter": 200}
    found = optimize.minimize(energy, first, jac=True, method="L-BFGS-B", options=options)
    centre, log_widths = found.x.reshape(2, -1)
    kinetic = np.exp(-2 * log_widths) / (8 * hamiltonian.mass * hamiltonian.energy_scale)
    slopes = abs(found.jac.reshape(2, -1)) * [np.exp(log_widths), np.ones(len(start))]
    if not (np.isfinite(found.fun) and (slopes < 0.01 * kinetic).all() and kinetic.min() > 1e-6):
        return None
    return Well(float(found.fun) * hamiltonian.energy_scale, centre, np.exp(log_widths))


@functools.lru_cache(maxsize=4)
def find_wells(hamiltonian: ContinuousHamiltonian) -> list[Well]:
    """Those that a search from many starts finds, the deepest first."""
    sites, rng = hamiltonian.n_sites, np.random.default_rng(0)
    length, wells = (hamiltonian.mass * hamiltonian.energy_scale) ** -0.5, list[Well]()

    def add(start: np.ndarray) -> None:
        with jax.enable_x64(True), np.errstate(all="ignore"):
            well = _relaxed(hamiltonian, start, length / 4)
        if well and all(known.distances(well.centre) > 1 for known in wells):
            wells.append(well)
            wells.sort(key=lambda each: each.energy)

    for distance in DISTANCES:
        for direction in (np.ones(sites), *rng.normal(size=(STARTS_AT_EACH - 1, sites))):
            add(distance * length * direction)
            add(-distance * length * direction)
    axes = np.eye(sites)[: 2 * STARTS_AT_EACH]
    for direction in (np.ones(sites), *axes, *rng.normal(size=(STARTS_AT_EACH, sites))):
        add(_lowest_point(hamiltonian, length * direction))
        add(_lowest_point(hamiltonian, -length * direction))
    if len(wells) > 1:  # The nearest neighbours of the deepest differ from it in one coordinate.
        deepest, centres = wells[0].centre, np.array([well.centre for well in wells])
        for site in rng.permutation(sites)[:MOST_MIXED_STARTS]:
            furthest = centres[abs(centres[:, site] - deepest[site]).argmax()]
            add(np.where(np.arange(sites) == site, furthest, deepest))
    return wells[:1] + [well for well in wells[1:] if not _straddles_a_barrier(hamiltonian, well)]


def _lowest_point(hamiltonian: ContinuousHamiltonian, direction: np.ndarray) -> np.ndarray:
    points = SCANNED[:, None] * direction
    heights = potential_at(hamiltonian, points)
    return points[np.where(np.isfinite(heights), heights, np.inf).argmin()]


def _straddles_a_barrier(hamiltonian: ContinuousHamiltonian, well: Well) -> bool:
    """A wide Gaussian can be at rest over two wells. The potential falls away from its centre."""
    steps = np.diag(well.widths) / 2
    points = well.centre + np.concatenate([0 * steps[:1], steps, -steps])
    heights = potential_at(hamiltonian, points)
    return bool((heights[1:].reshape(2, -1).mean(axis=0) < heights[0]).any())


def has_several_wells(hamiltonian: AnyHamiltonian) -> bool:
    """The built-in potentials on the line are convex, so only a user's own is searched."""
    is_own_on_line = bool(hamiltonian.fingerprint) and hamiltonian.space.period is None
    return is_own_on_line and len(find_wells(cast(ContinuousHamiltonian, hamiltonian))) > 1


def _tunnelling(hamiltonian: ContinuousHamiltonian, first: Well, second: Well) -> float:
    """t = (ω/2π) exp(−∫ √(2m(V − V₀ − ω/2)) dx) along the straight path, as in WKB."""
    line, mass = second.centre - first.centre, hamiltonian.mass
    length = float(np.linalg.norm(line))
    frequency = np.mean([(w.distances(w.centre + line) / length) ** 2 for w in (first, second)])
    frequency /= 2 * mass
    path = first.centre + np.linspace(0, 1, PATH_POINTS)[:, None] * line
    heights = potential_at(hamiltonian, path)
    barrier = np.maximum(heights - max(heights[0], heights[-1]) - frequency / 2, 0)
    action = length * np.sqrt(2 * mass * np.nan_to_num(barrier, nan=np.inf)).mean()
    return float(frequency / (2 * math.pi) * np.exp(-action))


def hopping_matrix(hamiltonian: ContinuousHamiltonian, wells: list[Well]) -> np.ndarray:
    """H among the wells: their energies above the first, and −t between them."""
    matrix = np.diag([well.energy - wells[0].energy for well in wells])
    for i, j in zip(*np.triu_indices(len(wells), 1), strict=True):
        matrix[i, j] = matrix[j, i] = -_tunnelling(hamiltonian, wells[i], wells[j])
    return matrix


def ground_shares(hamiltonian: ContinuousHamiltonian) -> np.ndarray:
    """About how much of the ground state lies in each well. Equal wells get equal shares."""
    matrix = hopping_matrix(hamiltonian, find_wells(hamiltonian))
    energies, vectors = np.linalg.eigh(matrix)
    lowest = energies < energies[0] + 1e-6 * hamiltonian.energy_scale
    return (vectors[:, lowest] ** 2).mean(axis=1)


def gain_from_other_wells(
    hamiltonian: ContinuousHamiltonian, configs: np.ndarray, weights: np.ndarray
) -> float:
    """About how much lower the energy would be, were these samples best shared among the wells."""
    wells = find_wells(hamiltonian)
    nearest = np.argmin([well.distances(configs) for well in wells], axis=0)
    amplitudes = np.sqrt(np.bincount(nearest, weights, len(wells)))
    matrix = hopping_matrix(hamiltonian, wells)
    return float(amplitudes @ matrix @ amplitudes - np.linalg.eigvalsh(matrix)[0])
