"""The mean field of Kitaev's partons, for spins ½ whose bonds prefer different axes.

Each spin is σᵅ = i c bᵅ, in four Majorana fermions. On a bond with the exchange Σ Jᵅᵝ σᵅσᵝ, c hops
with the size of J, and bᵅ goes to bᵝ with Jᵅᵝ. Projected, that is exact for the Kitaev model.
"""

import functools
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from vmc.lattices.periodic_images import points_forward, shortest_jumps
from vmc.operators.on_lattice import LatticeHamiltonian

# (c, bˣ, bʸ, bᶻ) from (f↑, f↓, f↑†, f↓†).
MAJORANAS = np.array([[1, 0, 1, 0], [0, -1j, 0, 1j], [0, -1, 0, -1], [-1j, 0, 1j, 0]])
# The axis of each basis matrix, Z, X and ZX = iY, and its factor on that Pauli matrix.
PAULI_OF = {1: (2, 1), 2: (0, 1), 3: (1, 1j)}
GAUGES = 12
# Kitaev's bonds have 0.82, and they fall to this with a Heisenberg exchange of about half of K.
LEAST_ANISOTROPY = 0.5


@functools.lru_cache(maxsize=4)
def exchange_tensor(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """Jᵅᵝ of each pair of sites, with axes (site, site, axis, axis)."""
    tensor = np.zeros((hamiltonian.n_sites,) * 2 + (3, 3))
    for product, coefficient in hamiltonian.expansion.coefficients.items():
        if len(product) == 2:
            (i, (a, first)), (j, (b, second)) = ((site, PAULI_OF[k]) for site, k in product)
            tensor[i, j, a, b] = tensor[j, i, b, a] = (coefficient * first * second).real
    return tensor


def has_bond_dependent_axes(hamiltonian: LatticeHamiltonian) -> bool:
    """Whether it is on a torus, and its exchange differs so much from bond to bond as Kitaev's."""
    crystal, space = hamiltonian.crystal, hamiltonian.space
    if space.spin != 0.5 or space.is_constrained or hamiltonian.conserves_sz or space.n_sites % 2:
        return False
    if crystal is None or not crystal.periodic.all():
        return False
    bonds = exchange_tensor(hamiltonian).reshape(-1, 3, 3)
    squares = bonds @ bonds.swapaxes(1, 2)  # The signs that a rotation removes drop out.
    sizes = np.trace(squares, axis1=1, axis2=2)
    if not sizes.any():
        return False
    shapes, weights = squares[sizes > 0] / sizes[sizes > 0, None, None], sizes[sizes > 0] ** 0.5
    spread = shapes - np.average(shapes, axis=0, weights=weights)
    return np.average(np.linalg.norm(spread, axis=(1, 2)), weights=weights) > LEAST_ANISOTROPY


def parton_mean_field(
    hamiltonian: LatticeHamiltonian, antiperiodic: Any, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The hopping and the pairing, with axes (site, spin, site, spin), with no flux in any cell.

    The projected state is the same in any SU(2) gauge. Of a few, this is the one that lies nearest
    to the vacuum, where the pair matrix is best conditioned.
    """
    crystal, tensor, sites = hamiltonian.crystal, exchange_tensor(hamiltonian), hamiltonian.n_sites
    assert crystal
    first, second = np.nonzero(np.triu(tensor.any(axis=(2, 3))))
    jumps = shortest_jumps(crystal, first, second)
    signs = np.where(points_forward(jumps.vectors), 1, -1)
    signs *= 1 - 2 * ((jumps.laps * antiperiodic).sum(axis=1) % 2)
    own, majorana = tensor[first, second], np.zeros((sites, sites, 4, 4))
    majorana[first, second, 1:, 1:] = signs[:, None, None] * own
    majorana[first, second, 0, 0] = signs * np.linalg.norm(own, axis=(1, 2))
    majorana = majorana.transpose(0, 2, 1, 3).reshape(4 * sites, -1) / abs(majorana).max()

    def in_a_gauge() -> np.ndarray:
        cell = [MAJORANAS @ _gauge_rotation(rng) for _ in crystal.basis]
        to_majoranas = block_diag(*cell * len(crystal.cells)).reshape(4 * sites, sites, 2, 2)
        to_majoranas = to_majoranas.swapaxes(1, 2).reshape(4 * sites, -1)
        return 1j * to_majoranas.conj().T @ (majorana - majorana.T) @ to_majoranas

    def least_emptiness(nambu: np.ndarray) -> float:
        particles = np.linalg.eigh(nambu)[1][: 2 * sites, 2 * sites :]
        return np.linalg.svd(particles, compute_uv=False).min()

    nambu = max((in_a_gauge() for _ in range(GAUGES)), key=least_emptiness) / 4
    one_body, gap = (x.reshape(sites, 2, sites, 2) for x in np.hsplit(nambu[: 2 * sites], 2))
    return -one_body, gap / 2


def _gauge_rotation(rng: np.random.Generator) -> np.ndarray:
    """f↑ → a f↑ + b f↓†, and f↓ → a f↓ − b f↑†, which leaves the spin as it is."""
    parts = rng.normal(size=4)
    a, b = (parts / np.linalg.norm(parts)).view(complex)
    upper = np.array([[a, 0, 0, b], [0, a, -b, 0]])
    return np.vstack([upper, np.roll(upper.conj(), 2, axis=1)])
