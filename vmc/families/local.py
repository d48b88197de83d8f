"""The family for H with no sign problem: a small network on the surroundings of each site."""

import dataclasses
import math
from typing import Annotated, Any, Self

import jax
import numpy as np
from jaxtyping import PyTree
from pydantic import Field

from ansatz.networks.local.state import LocalNetwork
from vmc.families.budgets import LONG_BUDGETS, Budget
from vmc.families.costs import Cost
from vmc.families.family import Beginning, Suggestion
from vmc.families.regimes import is_for_a_local_network
from vmc.families.schedule import THERMALIZATION, ScheduledFamily
from vmc.families.surroundings import default_reach, surroundings
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.sampling.settings import Metropolis
from vmc.support.checks import NUMBER, Count
from vmc.support.efforts import Level
from vmc.support.tables import Table

MOST_HIDDEN = 256
Hidden = Annotated[int, Field(ge=1, le=MOST_HIDDEN), NUMBER, "a whole number from 1 to 256"]
# Near a Mott state few hops are accepted.
PROPOSALS_PER_BOSON_SITE = 2
# Of the curvature of log ψ in one site's occupation. A larger one would freeze the chains.
STIFFEST = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalFamily(ScheduledFamily):
    """A network of two layers on each site, which sees those near it, and a Jastrow factor.

    hidden: the hidden units of each layer on each site.
    reach: the distance shells that the first layer sees. By default as many as hold up to 15 sites.
        The second sees the nearest.
    """

    hidden: Hidden = LocalNetwork.hidden
    reach: Count | None = None

    kind = "local"
    size_key = "hidden"
    has_threads = True
    # Its second layer learns only under a small shift, which long steps must not be left to raise.
    shifts, adapts = (1e-3, 1e-3), ("learning_rate",)

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        reason = "H has no sign problem, so the model is a local network"
        return Suggestion(cls(), reason) if is_for_a_local_network(hamiltonian) else None

    def with_defaults(self, need: Any) -> Self:
        return self.filling(reach=default_reach(need.hamiltonian))

    def network(self, hamiltonian: Any) -> LocalNetwork:
        space = hamiltonian.space
        is_soft_core = space.has_particles and space.levels > 2
        middle = float(_usual_occupation(space)) if is_soft_core else (space.levels - 1) / 2
        around = surroundings(hamiltonian, self.reach or 1)
        return LocalNetwork(around, space.spin, middle, self.hidden)

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        if beginning.params is not None or not beginning.hamiltonian.space.has_particles:
            return beginning.params
        model = beginning.network.networks[0].source
        fresh = beginning.fresh(jax.random.key(beginning.seed))
        own, logs = fresh[0] if self.factors else fresh, _gutzwiller(beginning.hamiltonian)
        return beginning.holding(model, model.with_product_state(own, logs))

    def chains(self, hamiltonian: Any) -> Metropolis:
        return Metropolis(sweep_size=_proposals(hamiltonian), thermalization=2 * THERMALIZATION)

    def budget(self, hamiltonian: Any, effort: Level) -> Budget:
        return LONG_BUDGETS[effort]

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
        around, sites = surroundings(hamiltonian, self.reach or 1), hamiltonian.n_sites
        shapes = around.parameter_shapes(hamiltonian.space.levels, self.hidden)
        mixing, inputs = math.prod(shapes["mixing"][1:]), math.prod(shapes["embedding"][1:])
        move = 0.2 + 4e-5 * len(around.neighbours[0]) * mixing
        gradient = sites * (5e-4 * (mixing + inputs) + 5e-3 * sites)
        share = 0.5 if hamiltonian.space.levels == 2 else 0.8  # Of the moves, that are possible.
        return Cost.of(
            sweep=_proposals(hamiltonian) * (0.1 + move),
            image=share * len(hamiltonian.elements.moves) * move + gradient,
            parameters=sum(map(math.prod, shapes.values())),
        )


def _proposals(hamiltonian: LatticeHamiltonian) -> int:
    per_site = PROPOSALS_PER_BOSON_SITE if hamiltonian.space.has_particles else 1
    return per_site * hamiltonian.n_sites | 1


def _usual_occupation(space: Any) -> int:
    """The nearest to the filling that has room for one boson more and one less."""
    filling = space.numbers[0] / space.n_sites if space.numbers else 1
    return int(np.clip(round(filling), 1, space.levels - 2))


def _gutzwiller(hamiltonian: Any) -> np.ndarray:
    """log of the amplitude of each occupation, for one site in the phases of all others.

    It is the ground state of (U/2)(n − n̄)² − K cos φ for small φ: −½ √(U/K) (n − n̄)².
    """
    space, sites = hamiltonian.space, hamiltonian.n_sites
    if space.levels < 3 or not space.numbers:
        return np.zeros(space.levels)
    filling = space.numbers[0] / sites
    occupations = np.full((3, sites), _usual_occupation(space))
    occupations[:, 0] += [-1, 0, 1]
    configs = 2 * occupations - (space.levels - 1)
    repulsion = max(hamiltonian.elements.diagonal(configs).real @ [1, -2, 1], 0)
    hopping = abs(hamiltonian.elements.off_diagonal(configs[1:2])).sum() / sites
    stiffness = min((repulsion / hopping) ** 0.5 / 2, STIFFEST) if hopping else STIFFEST
    return -stiffness * (np.arange(space.levels) - filling) ** 2
