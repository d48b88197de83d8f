"""The family of bosons with no sign problem: a small network on the surroundings of each site."""

import dataclasses
from typing import Annotated, Any, Self

import jax
import numpy as np
from jaxtyping import PyTree
from pydantic import Field

from ansatz.networks.local.state import LocalNetwork
from ansatz.networks.sharing import sharing
from vmc.families import cells
from vmc.families.budgets import Budget
from vmc.families.costs import Cost
from vmc.families.family import Beginning, Suggestion
from vmc.families.rbm import why_an_rbm_is_enough
from vmc.families.schedule import ScheduledFamily
from vmc.families.stencils import distance_ranks, stencil_for
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.signs import choose_signs
from vmc.sampling.settings import Metropolis
from vmc.support.checks import NUMBER, Count
from vmc.support.efforts import Level
from vmc.support.tables import Table

MOST_HIDDEN = 1024
Hidden = Annotated[int, Field(ge=1, le=MOST_HIDDEN), NUMBER, "a whole number from 1 to 1024"]
# The default reach is the largest with which a site sees no more than this many.
MOST_SEEN = 15
# Near a Mott state few hops are accepted, and in the kernel they cost little.
PROPOSALS_PER_SITE = 3
# Of the curvature of log ψ in one site's occupation. A larger one would freeze the chains.
STIFFEST = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalFamily(ScheduledFamily):
    """A small network on each site, which sees those near it, and a Jastrow factor. For bosons.

    hidden: the hidden units on each site.
    reach: the distance shells that a site sees. By default as many as hold up to 15 sites.
    """

    hidden: Hidden = LocalNetwork.hidden
    reach: Count | None = None

    kind = "local"
    spaces = ("bosons",)
    size_key = "hidden"
    has_threads = True

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if why_an_rbm_is_enough(hamiltonian) or not hamiltonian.space.numbers:
            return None
        reason = "the bosons have no sign problem, so the model is a local network"
        return Suggestion(cls(), reason) if choose_signs(hamiltonian, "auto").positive else None

    def with_defaults(self, need: Any) -> Self:
        seen = np.sort(distance_ranks(need.hamiltonian), axis=1)[:, :MOST_SEEN]
        return self.filling(reach=int(np.clip(seen[:, -1].min() - 1, 1, MOST_SEEN)))

    def network(self, hamiltonian: Any) -> LocalNetwork:
        stencil, pairs = stencil_for(hamiltonian, self.reach or 1), _pair_numbers(hamiltonian)
        return LocalNetwork(stencil, cells.as_table(pairs), hamiltonian.space.spin, self.hidden)

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        if beginning.params is not None:
            return beginning.params
        model, fresh = (
            beginning.network.networks[0].source,
            beginning.fresh(jax.random.key(beginning.seed)),
        )
        own = fresh[0] if self.factors else fresh
        return beginning.holding(
            model, model.with_product_state(own, _gutzwiller(beginning.hamiltonian))
        )

    def chains(self, hamiltonian: Any) -> Metropolis:
        return Metropolis(sweep_size=PROPOSALS_PER_SITE * hamiltonian.n_sites | 1)

    def projection_budget(self, hamiltonian: Any, effort: Level) -> Budget | None:
        """Its images cost as much as samples, and gain less, until those are plenty."""
        return self.budget(hamiltonian, effort) if effort == "high" else None

    def projections(self, hamiltonian: Any) -> list[list[str]]:
        return [["point_group"]]

    def enlarged(self, hamiltonian: Any, budget: Budget) -> Table:
        can_grow = budget.growth == "any" and 2 * self.hidden <= MOST_HIDDEN
        return {"hidden": 2 * self.hidden} if can_grow else {}

    def copy_count(self, hamiltonian: Any) -> int:
        return len(hamiltonian.crystal.cells) if hamiltonian.crystal else 1

    def own_cost(self, hamiltonian: Any) -> Cost:
        stencil, sites = stencil_for(hamiltonian, self.reach or 1), hamiltonian.n_sites
        inputs = stencil.width * hamiltonian.space.levels * self.hidden
        move = 0.1 + 1e-3 * stencil.width * self.hidden
        return Cost.of(
            sweep=PROPOSALS_PER_SITE * sites * (0.2 + move),
            image=0.6 * len(hamiltonian.elements.moves) * move + 8e-4 * sites * inputs,
            parameters=stencil.kinds * inputs + (max(stencil.classes) + 1) * self.hidden,
        )


def _pair_numbers(hamiltonian: ParticleHamiltonian) -> np.ndarray:
    """Pairs share a weight if they are translates on a torus, or elsewhere equally far apart."""
    crystal, cell = hamiltonian.crystal, cells.own_cell(hamiltonian)
    if crystal and cell and crystal.periodic.all():
        moved = cells.as_table(cells.translations(crystal, cell))
        numbers = sharing(moved, (), hamiltonian.n_sites, parity=1).numbers
    else:
        numbers = distance_ranks(hamiltonian)
    np.fill_diagonal(numbers := numbers.copy(), -1)
    return np.unique(numbers, return_inverse=True)[1].reshape(numbers.shape)


def _gutzwiller(hamiltonian: ParticleHamiltonian) -> np.ndarray:
    """log of the amplitude of each occupation, for one site in the phases of all others.

    It is the ground state of (U/2)(n − n̄)² − K cos φ for small φ: −½ √(U/K) (n − n̄)².
    """
    space, sites = hamiltonian.space, hamiltonian.n_sites
    if space.levels < 3 or not space.numbers:
        return np.zeros(space.levels)
    filling = space.numbers[0] / sites
    near = int(np.clip(round(filling), 1, space.levels - 2))
    occupations = np.full((3, sites), near)
    occupations[:, 0] += [-1, 0, 1]
    configs = 2 * occupations - (space.levels - 1)
    repulsion = max(hamiltonian.elements.diagonal(configs).real @ [1, -2, 1], 0)
    hopping = abs(hamiltonian.elements.off_diagonal(configs[1:2])).sum() / sites
    stiffness = min((repulsion / hopping) ** 0.5 / 2, STIFFEST) if hopping else STIFFEST
    return -stiffness * (np.arange(space.levels) - filling) ** 2
