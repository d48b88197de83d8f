"""The spectrum of a small cluster, by Lanczos steps from A|ψ⟩ with sums over all configurations."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse
from scipy.linalg import eigh_tridiagonal

from samplers.support.limits import core_count
from vmc.exact.diagonalization import (
    ExactState,
    connections,
    matrix_entries,
    sparse_bands,
    sparse_product,
)
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.spectra.poles import Found, Lines, Resolution, merged, shifts
from vmc.spectra.sources import Channel
from vmc.spectra.translations import Translations
from vmc.spectra.words import row_of, tabulated
from vmc.support import activity
from vmc.support.errors import InputError
from vmc.symmetry.basis import Basis

# States × (moves + sites). It admits 24 spins ½ at fixed Sᶻ, which take a few minutes.
MOST_ENTRIES = 3 * 10**8
# The poles are compared after so many steps.
CHECKED_STEPS = (20, 40, 60, 90, 135, 200, 300, 450)
# In units of the energy scale of H: lines that are one, and a pole that has stopped moving.
SAME, SETTLED = 1e-7, 1e-4
FAINTEST = 1e-5
# Sources whose first steps agree are images of each other.
TELLING_STEPS = 3
ROWS_PER_BLOCK = 2**14


def is_in_reach(hamiltonian: LatticeHamiltonian, channels: list[Channel]) -> bool:
    sectors = [hamiltonian, *filter(None, (_sector_of(hamiltonian, each) for each in channels))]
    return max(map(matrix_entries, sectors)) <= MOST_ENTRIES


def _sector_of(hamiltonian: LatticeHamiltonian, channel: Channel) -> LatticeHamiltonian | None:
    """H in the sector that a channel leads into, or None if that holds no state."""
    if channel.is_neutral:
        return hamiltonian
    numbers = np.add(hamiltonian.sector, channel.charge).tolist()  # type: ignore[arg-type]
    try:
        other = hamiltonian.in_sector(tuple(numbers) if len(numbers) > 1 else numbers[0])
    except InputError:
        return None
    return other if other.space.dimension else None


class Lanczos:
    """steps: the most that any source has taken."""

    def __init__(
        self, hamiltonian: LatticeHamiltonian, state: ExactState, translations: Translations
    ) -> None:
        self._hamiltonian, self._state, self._translations = hamiltonian, state, translations
        self._own_basis, self._scale = Basis(hamiltonian.space), hamiltonian.energy_scale
        self._known: dict[bytes, Found] = {}
        self.resolution, self.steps = Resolution(SAME * self._scale, FAINTEST), 0

    def solve(self, channel: Channel) -> list[Found | None]:
        """For each source. None stands for an operator that annihilates the state."""
        if not (sector := _sector_of(self._hamiltonian, channel)):
            return [None] * len(channel.sources)
        activity.doing(f"building H for {sector.space}")
        basis = self._own_basis if channel.is_neutral else Basis(sector.space)
        seeded, ground = self._seeded(channel, basis), self._state.amplitudes
        energy = self._state.energy - sector.constant
        with ThreadPoolExecutor(core_count()) as pool:
            bands = sparse_bands(sector, basis, np.arange(len(basis)), pool)

            def times(vector: np.ndarray) -> np.ndarray:
                products = pool.map(lambda band: sparse_product(band, vector[:, None]), bands)
                return np.concatenate(list(products))[:, 0] - energy * vector

            def of_source(momentum: int, vector: np.ndarray) -> Found:
                mixture = np.outer(vector, self._translations.waves[momentum]).reshape(-1, 1)
                start = sparse_product(seeded, mixture)[:, 0]
                mean = np.vdot(ground, start) if channel.is_neutral else 0
                found = self._spectrum(times, start - mean * ground if mean else start)
                return found._replace(elastic=np.array([abs(mean) ** 2]))

            by_direction: dict[bytes, Found] = {}
            results: list[Found | None] = []
            for number, (_, momentum, vector) in enumerate(channel.sources):
                activity.doing(f"taking Lanczos steps, for {number} of {len(channel.sources)}")
                largest = vector[abs(vector).round(9).argmax()]
                key = _rounded(np.append(vector / largest, momentum))
                if key not in by_direction:
                    by_direction[key] = of_source(momentum, vector / largest)
                results.append(by_direction[key].times(abs(largest) ** 2))
        return results

    def _seeded(self, channel: Channel, basis: Basis) -> sparse.csr_array:
        """With a column Oψ for each translation O of each seed."""
        expansion, space = self._hamiltonian.expansion, self._hamiltonian.space
        images = [each for seed in channel.seeds for each in self._translations.images(seed)]
        elements = tabulated([row_of(*each, expansion) for each in images], space, expansion)

        def block(start: int) -> sparse.csr_array:
            numbers = np.arange(start, min(start + ROWS_PER_BLOCK, len(basis)))
            column, row, values, reached = connections(elements, basis, numbers)
            values = values * self._state.amplitudes[self._own_basis.index_of_codes(reached)]
            index = row.astype(np.int32), column.astype(np.int32)
            return sparse.csr_array((values, index), (len(numbers), len(images)))

        return sparse.vstack([*map(block, range(0, len(basis), ROWS_PER_BLOCK))], format="csr")

    def _spectrum(self, times: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> Found:
        """The steps go on until the lowest and the strongest pole have settled."""
        weight, nothing = np.vdot(start, start).real, Lines(np.zeros((1, 0)), np.zeros((1, 0)))
        if weight < 1e-16:
            return Found(nothing, nothing, np.zeros(1), np.zeros((1, 2)))
        diagonal, beside, earlier, key = list[float](), [0.0], nothing, None
        before, vector = np.zeros(1), start / weight**0.5
        for step in range(1, CHECKED_STEPS[-1] + 1):
            after = times(vector)
            after -= beside[-1] * before
            diagonal.append(np.vdot(vector, after).real)
            after -= diagonal[-1] * vector
            beside.append(float(np.linalg.norm(after)))
            if step == TELLING_STEPS:
                key = _rounded(np.array(diagonal + beside) / self._scale)
                if key in self._known:
                    return self._known[key].times(weight)
            is_complete = beside[-1] < SAME * self._scale
            if is_complete or step in CHECKED_STEPS:
                omega, vectors = eigh_tridiagonal(diagonal, beside[1:-1])
                lines = Lines(omega[None], vectors[:1] ** 2)
                earlier = lines if is_complete else earlier
                if step == CHECKED_STEPS[-1] or self._has_settled(lines, earlier):
                    break
                earlier = lines
            before, vector = vector, after / beside[-1]
        found = Found(lines, earlier, np.zeros(1), np.array([[1, diagonal[0]]]))
        self.steps = max(self.steps, step)
        self._known |= {key: found} if key else {}
        return found.times(weight)

    def _has_settled(self, lines: Lines, earlier: Lines) -> bool:
        poles = merged(lines, self.resolution)
        moved = shifts(poles, earlier)[[0, poles.weight[0].argmax()]]
        return bool((moved < SETTLED * self._scale).all())


def _rounded(values: np.ndarray) -> bytes:
    return (values.round(7) + 0.0).tobytes()
