"""How a run shares its particles among species whose numbers H conserves and the user left open."""

import itertools
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from vmc.exact.lowest_sector import Estimate
from vmc.exact.sector_theorems import DEGENERATE
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.support import activity
from vmc.support.errors import InputError

# With more, there are too many ways to share, and one state is trained over all of them.
MOST_SPECIES = 4
# A species may pair, and then every other number is a local minimum.
STRIDES = (1, 2)

Shares = tuple[int, ...]


def with_open_species(any_hamiltonian: AnyHamiltonian) -> ParticleHamiltonian | None:
    """The same H if it has a few species that no constraint fixes, and otherwise None."""
    if not any_hamiltonian.space.has_particles:
        return None
    hamiltonian = cast(ParticleHamiltonian, any_hamiltonian)
    if not hamiltonian.space.numbers or hamiltonian.is_free or hamiltonian.fixed_sums:
        return None
    parts = hamiltonian.species
    are_whole = sum(map(len, parts)) == hamiltonian.n_sites
    return hamiltonian if are_whole and 1 < len(parts) <= MOST_SPECIES else None


def in_lowest_shares(
    hamiltonian: ParticleHamiltonian, estimate: Callable[[ParticleHamiltonian], Estimate]
) -> tuple[ParticleHamiltonian, list[str]]:
    """It walks downhill from even shares, or from one species alone. It returns warnings too."""
    found: dict[Shares, Estimate] = {}

    def look_at(shares: Shares) -> None:
        if shares not in found and min(shares) >= 0:
            activity.doing(f"looking for the lowest state with species = {list(shares)}")
            try:
                narrowed = hamiltonian.with_species(list(shares))
            except InputError:  # They do not fit on their sites.
                return
            found[shares] = estimate(narrowed)

    def lowest() -> Shares:
        floor = min(each.energy for each in found.values()) + DEGENERATE * hamiltonian.energy_scale
        return next(shares for shares, each in found.items() if each.energy <= floor)

    for shares in _starts(hamiltonian):
        look_at(shares)
    here, units = None, np.eye(len(hamiltonian.species), dtype=int)
    while found and here != (here := lowest()):
        for stride, (source, sink) in itertools.product(STRIDES, itertools.permutations(units, 2)):
            look_at(tuple((here + stride * (sink - source)).tolist()))
    if here is None:
        return hamiltonian, []
    best = found[here]
    close = [
        list(shares)
        for shares, each in found.items()
        if sorted(shares) != sorted(here)
        and each.energy - best.energy < max(each.uncertainty, best.uncertainty)
    ]
    warning = (
        f"The run takes species = {list(here)}, but short trials could not tell that from "
        f"{', '.join(map(str, close[:3]))}. Give species, and compare the runs."
    )
    return hamiltonian.with_species(list(here)), [warning] if close else []


def _starts(hamiltonian: ParticleHamiltonian) -> Iterator[Shares]:
    count, sizes = sum(hamiltonian.space.numbers), np.array([*map(len, hamiltonian.species)])
    even = np.diff(np.round(count * np.cumsum([0, *sizes]) / sizes.sum()).astype(int))
    yield tuple(even.tolist())
    room = sizes * int(hamiltonian.space.site_states.sum(axis=1).max())
    for first in range(len(sizes)):  # Each is filled in turn, as when they do not mix.
        filled = np.minimum(np.cumsum([0, *np.roll(room, -first)]), count)
        yield tuple(np.roll(np.diff(filled), first).tolist())
