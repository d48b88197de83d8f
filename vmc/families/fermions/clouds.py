"""The factor that a determinant needs beside bosons."""

import dataclasses
from typing import Any, Self

import numpy as np

from ansatz.networks.determinants.backflow import Stencil
from ansatz.networks.determinants.clouds import Clouds
from vmc.families.costs import Cost, weight_of
from vmc.families.family import Family, Need
from vmc.families.fermions.rows import Rows
from vmc.families.stencils import stencil_for
from vmc.operators.expansion import on_modes
from vmc.operators.particles.coherent_shifts import CoherentShifts
from vmc.support.checks import Count, DType

# The share of a displacement that follows the fermions at first. The rest is that of their mean.
FOLLOWING = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class CloudsFamily(Family):
    """The bosons beside fermions, as coherent states that follow the particles nearby.

    hidden: the hidden units on each site.
    reach: the distance shells that they see.
    dtype: of the parameters. By default they are real, unless the determinant is complex.
    """

    hidden: Count = Clouds.hidden
    reach: Count = 2
    dtype: DType | None = None

    kind = "clouds"
    spaces = ("mixtures",)

    def with_defaults(self, need: Need) -> Self:
        return self.filling(dtype="float32")

    def network(self, hamiltonian: Any) -> Clouds:
        space, stencil = hamiltonian.space, stencil_for(hamiltonian, self.reach)
        first = Rows(_first_displacements(hamiltonian, stencil).reshape(hamiltonian.n_sites, -1))
        spins = space.fermions.modes_per_site
        return Clouds(spins, space.levels, stencil, first, self.hidden, self.dtype)

    def own_cost(self, hamiltonian: Any) -> Cost:
        """Each move takes a whole pass, and in a chain the other factors take as long again."""
        sites, stencil = hamiltonian.n_sites, stencil_for(hamiltonian, self.reach)
        inputs = stencil.width * (2**hamiltonian.space.fermions.modes_per_site + 1)
        one_pass = weight_of(self.dtype) * sites * (0.05 + 2e-4 * inputs * self.hidden)
        moves = len(hamiltonian.elements.moves) / 2
        return Cost.of(4 * sites * one_pass, moves * one_pass, stencil.kinds * inputs * self.hidden)


def _first_displacements(hamiltonian: Any, stencil: Stencil) -> np.ndarray:
    """With axes (site, place in its stencil, state of the fermions there)."""
    fermions, bosons = hamiltonian.space.fermions, hamiltonian.space.bosons
    sites, spins = hamiltonian.n_sites, fermions.modes_per_site
    found = np.zeros((sites, stencil.width, 2**spins), complex)
    found[:, 0] = np.sqrt(sum(bosons.numbers) / sites)
    filling = sum(fermions.numbers) / fermions.n_sites
    for site, shift in enumerate(CoherentShifts(hamiltonian.operator, sites).shifts):
        for weight, factors in (part for term in shift.terms for part in on_modes(term, fermions)):
            found[site, 0] += weight * filling ** len(modes := {mode for _, mode in factors})
            if (
                len(modes) == 1
                and (other := divmod(min(modes), spins))[0] in stencil.neighbours[site]
            ):
                is_occupied = np.arange(2**spins) >> other[1] & 1
                place = stencil.neighbours[site].index(other[0])
                found[site, place] += FOLLOWING * weight * (is_occupied - filling)
    return found
