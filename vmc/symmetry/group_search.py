"""The search for a Hamiltonian's whole group, among the lattice's symmetries and turns of spins."""

import functools
from collections.abc import Iterator

import numpy as np

from vmc.lattices.crystal import Crystal
from vmc.lattices.point_group import point_operations
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.symmetry.full_group import FullGroup, Layer
from vmc.symmetry.invariance import Invariance
from vmc.symmetry.named_sector import NamedSector, SectorKeeping
from vmc.symmetry.transformations import Transformation, turns_beside


class GroupSearch:
    """A symmetry of the lattice counts too if it keeps H only with a turn, or with phases.

    axes: of the rotations that keep H, whatever was named.
    """

    def __init__(self, hamiltonian: LatticeHamiltonian, named: NamedSector) -> None:
        self._n = hamiltonian.n_sites
        self._crystal = hamiltonian.lattice.crystal if hamiltonian.lattice else None
        self._invariance, self.sector = Invariance(hamiltonian), SectorKeeping(hamiltonian, named)
        self.axes = self._invariance.axes()

    def group(self, is_singlet: bool = False) -> FullGroup:
        """What keeps the named sector. Rotations do not move a singlet out of any."""
        invariance = self._invariance
        axes = self.axes if is_singlet else self.sector.axes(self.axes)
        # For particles with no spin, the two turns stand for the identity and for conjugation.
        turns = turns_beside(axes if invariance.has_spin else np.eye(3))
        self._turns = [turn for turn in turns if len(axes) == 3 or self.sector.allows(turn)]
        identity = Transformation.identity(self._n)
        on_site = [identity, *self._symmetries(identity.sites, self._turns[1:])]
        layers = list(_on_site_layers(on_site))
        if self._crystal:
            self._turns = _one_of_each_coset(self._turns, [g.spin for g in on_site])
            layers += self._lattice_layers(self._crystal)
        layers = [layer for layer in layers if len(layer.elements) > 1]
        step = invariance.number_step
        return FullGroup(self._n, invariance.of_spins, axes, tuple(layers), step, is_singlet)

    def _symmetries(self, sites: np.ndarray, turns: list[np.ndarray]) -> Iterator[Transformation]:
        for turn in turns if self._invariance.may_keep(sites) else []:
            if (g := self._invariance.symmetry(sites, turn)) and self.sector.keeps(g):
                yield g

    def _lattice_layers(self, crystal: Crystal) -> Iterator[Layer]:
        positions = crystal.positions

        @functools.cache
        def shift_to(site: int) -> np.ndarray | None:
            """The translation that sends site 0 there. It may be by a part of a cell."""
            sites = crystal.site_index(positions + positions[site] - positions[0])
            return sites if sites.min() >= 0 else None

        # The translations that were found send site 0 to `reached`.
        reached = np.zeros(1, int)

        def after(operation: np.ndarray, tried: np.ndarray) -> Transformation | None:
            """A symmetry that is an operation and then a shift, one of each coset being tried."""
            while not tried.all():
                tried[site := int(tried.argmin())] = True
                if (shift := shift_to(site)) is not None:
                    tried[shift[reached]] = True
                    if g := next(self._symmetries(shift[operation], self._turns), None):
                        return g
            return None

        identity, tried = Transformation.identity(self._n), np.arange(self._n) == 0
        while g := after(identity.sites, tried):
            powers = [identity, g]
            while powers[-1].sites[0] not in reached:
                powers.append(powers[-1].then(g))
            reached = np.concatenate([power.sites[reached] for power in powers[:-1]])
            tried[reached] = True
            yield from (Layer("translations", each) for each in _prime_factors(powers[:-1]))

        distinct = {sites.tobytes(): sites for sites in point_operations(crystal).values()}
        found = (after(sites, np.zeros(self._n, bool)) for sites in distinct.values())
        yield Layer("the point group", [identity, *filter(None, found)])


def _on_site_layers(elements: list[Transformation]) -> Iterator[Layer]:
    """The rotations among them, and then one that conjugates."""
    rotations = [g for g in elements if not g.conjugates]
    # Beside rotations about an axis, the half turn across it is all that is left.
    is_flip = len(rotations) == 2 and np.isclose(rotations[1].spin[2, 2], -1)
    yield Layer("spin inversion" if is_flip else "discrete spin rotations", rotations)
    # One that keeps Sᶻ tells its breaking apart from that of spin inversion.
    conjugating = sorted((g for g in elements if g.conjugates), key=lambda g: -np.trace(g.spin))
    yield Layer("time reversal", elements[:1] + conjugating[:1])


def _one_of_each_coset(turns: list[np.ndarray], subgroup: list[np.ndarray]) -> list[np.ndarray]:
    """Turns that differ by a symmetry keep H beside the same permutations."""
    kept: list[np.ndarray] = []
    for turn in turns:
        if not any(np.allclose(turn, each @ other) for each in subgroup for other in kept):
            kept.append(turn)
    return kept


def _prime_factors(powers: list[Transformation]) -> Iterator[list[Transformation]]:
    """Short lists whose products are these powers, so that a mean over them takes few steps."""
    while len(powers) > 1:
        prime = next(p for p in range(2, len(powers) + 1) if len(powers) % p == 0)
        yield powers[:prime]
        powers = powers[::prime]
