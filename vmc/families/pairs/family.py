"""The pair states as a family: where they suit, and which cell, boundaries and order one takes."""

import dataclasses
import itertools
from typing import Any, ClassVar, Literal, Self

import numpy as np
from jaxtyping import PyTree

from ansatz.core.product import Product
from ansatz.networks.jastrow import Jastrow
from ansatz.networks.pairs.states import MOST_SITES, PairDeterminant, PairPfaffian, PairState
from vmc.engine.race import Entry, Round, race
from vmc.families import cells
from vmc.families.budgets import SAMPLES_PER_PARAMETER, Budget
from vmc.families.cells import Antiperiodic, Cell
from vmc.families.costs import Cost, weight_of
from vmc.families.exchange import exchange_strengths
from vmc.families.family import Beginning, Family, Need, Suggestion, dtype_with_signs
from vmc.families.networks import JastrowFamily
from vmc.families.pairs.majorana_fields import has_bond_dependent_axes
from vmc.families.pairs.mean_fields import classical_order
from vmc.families.pairs.starts import (
    PairStart,
    best_fluxes,
    best_order,
    jastrow_variables,
    pair_moves,
    pair_variables,
)
from vmc.families.rbm import RBMFamily, SymmetricRBMFamily
from vmc.families.regimes import why_an_rbm_is_enough
from vmc.families.schedule import THERMALIZATION, ScheduledFamily
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.signs import choose_signs
from vmc.optimizers.settings import SPRING
from vmc.sampling.settings import Metropolis
from vmc.support.checks import Count, DType, Index
from vmc.support.efforts import Level
from vmc.support.errors import InputError
from vmc.support.tables import Table

# The cost of a Pfaffian, against a determinant's.
PFAFFIAN = 7
# Hidden units for each site, of the RBM that it gains at high effort.
FACTOR_ALPHA = 2.0
# Of the energy. A smaller gain is one that the simpler state finds by itself, at far less cost.
CLEAR_GAIN = 0.01
# Up to this size a run draws tens of samples for each entry of F, enough to train them all.
MOST_SITES_UNSHARED = 64
# At high effort the images leave a step few samples. Bolder steps doubled the variance by their
# noise, and the end of the stage could not take that out again.
QUIET_STEPS = SPRING(momentum=0.8, diag_shift=0.01, schedule="cosine")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairFamily(ScheduledFamily):
    """A pair state that is a determinant. It needs a conserved Sᶻ.

    cell: the pair amplitudes repeat over this many cells along each axis, or over tilted edges such
        as [[2, -1], [1, 1]]. It is chosen from the Hamiltonian.
    antiperiodic: whether they change sign across the boundary, for all axes or for each. By
        default a search takes the choice with the lowest start.
    dtype: of the parameters. By default they are complex only for a complex H.
    total_spin: projects on this whole number.
    spin_angles: the angles of that projection, at most 64. The cost grows by their number, or for a
        Pfaffian by its square.
    start: "search" for the best mean field, or "random".
    """

    cell: Cell | None = None
    antiperiodic: Antiperiodic | None = None
    dtype: DType | None = None
    total_spin: Index | None = None
    spin_angles: Count = PairState.spin_angles
    start: Literal["search", "random"] = "search"

    kind = "pairs"
    spaces = ("spins",)
    holds_signs = has_threads = wants_devices = True
    # A shift that rose with the length of the steps ended no lower, and mostly higher.
    shifts, adapts = (3e-3, 3e-3), ("learning_rate",)
    mixes_sz: ClassVar[bool] = False

    def __hash__(self) -> int:
        """Its starts are kept by its keys, of which some are lists."""
        return hash(repr(self))

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        space = hamiltonian.space
        if space.spin != 0.5 or space.total_sz is None or space.n_sites > MOST_SITES:
            return None
        if space.is_constrained or why_an_rbm_is_enough(hamiltonian):
            return None
        moves_every_spin = exchange_strengths(hamiltonian).any(axis=0).all()
        if not (hamiltonian.elements.moves.antiparallel and moves_every_spin):
            return None
        is_positive = choose_signs(hamiltonian, "auto").positive
        cause = "H is not uniform" if is_positive else "H is frustrated"
        return Suggestion(cls(), f"{cause}, so the model is a pair state")

    def with_defaults(self, need: Need) -> Self:
        hamiltonian = need.hamiltonian
        cell, dtype = cells.doubled_cell(hamiltonian), dtype_with_signs(hamiltonian)
        own = self.filling(cell=cell, dtype=dtype, antiperiodic=False)
        # Fluxes and order enlarge the cell of the pairs, and do not show in a factor of the Sᶻ.
        jastrow = JastrowFamily(cell=cells.own_cell(hamiltonian) if own.cell else None)
        return own.filling(factors=(jastrow,))

    def network(self, hamiltonian: Any) -> PairState:
        crystal, space = hamiltonian.crystal, hamiltonian.space
        if space.spin != 0.5:
            raise InputError("A pair state is for spins ½. Use kind = 'mps' or 'rbm'.")
        if not (self.mixes_sz or hamiltonian.conserves_sz):
            raise InputError("kind = 'pairs' needs a conserved Sz. Use kind = 'pfaffian'.")
        translations: Any = cells.translations(crystal, self.cell)
        signs: Any = cells.boundary_signs(crystal, self.cell, self.antiperiodic)
        keys = self.picked("dtype", "total_spin", "spin_angles")
        state = PairPfaffian if self.mixes_sz else PairDeterminant
        return state(translations, signs, total_sz=space.total_sz, **keys)

    @property
    def _bare(self) -> Self:
        """With only the keys that its start depends on."""
        return type(self)(**self.picked("cell", "antiperiodic", "dtype"))

    def _fluxes(self, hamiltonian: Any, seed: int) -> PairStart:
        """The lowest pattern of hoppings. Where it can, a determinant finds that for less."""
        family: PairFamily = self._bare
        if hamiltonian.has_sz_sectors and hamiltonian.space.total_sz is not None:
            keys = self.picked("cell", "antiperiodic")
            family = PairFamily(dtype=dtype_with_signs(hamiltonian), **keys)
        return best_fluxes(hamiltonian, family, seed)

    def _ordered(self, hamiltonian: Any, seed: int) -> PairStart | None:
        return best_order(hamiltonian, self._bare, seed, self._fluxes(hamiltonian, seed))

    def twists(self, hamiltonian: Any) -> list[Self]:
        """Itself with each choice of periodic and antiperiodic boundaries."""
        if not (hamiltonian.crystal and self.cell):
            return [dataclasses.replace(self, antiperiodic=False)]
        choices = [(False, True) if wraps else (False,) for wraps in hamiltonian.crystal.periodic]
        return [dataclasses.replace(self, antiperiodic=x) for x in itertools.product(*choices)]  # type: ignore[arg-type]

    def with_order(self, hamiltonian: Any) -> "PairFamily | None":
        """The Pfaffian with the same boundaries that holds the classical order, if there is one."""
        if not (order := classical_order(hamiltonian)):
            return None
        is_real = order.is_real and not (hamiltonian.is_complex or self.mixes_sz)
        return PfaffianFamily(
            cell=self.cell and (order.cell or self.cell),
            antiperiodic=self.antiperiodic,
            dtype="float32" if is_real else "complex64",
        )

    def searched(self, asked: Self | None, hamiltonian: Any, seed: int) -> Suggestion | None:
        """The cell, boundaries and order of the lowest start, as far as they are left open."""
        if not self.is_searched or (asked and asked.antiperiodic is not None):
            return None

        def best_twist(family: Self) -> Entry[Self]:
            def compare(twisted: list[Self]) -> list[Entry[Self]]:
                return [Entry(each._fluxes(hamiltonian, seed).energy, each) for each in twisted]

            return race(family.twists(hamiltonian), [Round(compare)])[0]

        best, is_large = best_twist(self._bare), hamiltonian.n_sites > MOST_SITES_UNSHARED
        if is_large and not self.cell and (cell := cells.pair_cells(hamiltonian)[-1]):
            # On an odd torus. Shared parameters train far sooner, so the whole cluster has to pay.
            shared = best_twist(self._bare.filling(cell=cell))
            best = shared if shared.energy - best.energy < CLEAR_GAIN * abs(best.energy) else best
        reason = "its fluxes and boundaries are those of the lowest start"
        if asked:
            return Suggestion(
                asked.filling(**best.candidate.picked("antiperiodic", "cell")), reason
            )
        pfaffian = best.candidate.with_order(hamiltonian)
        if pfaffian and (ordered := pfaffian._ordered(hamiltonian, seed)):
            gain = (best.energy - ordered.energy) / abs(best.energy)
            if gain > CLEAR_GAIN:
                return Suggestion(pfaffian, f"{reason}, which magnetic order lowers by {gain:.1%}")
        return Suggestion(best.candidate, reason)

    def variants(self, hamiltonian: Any) -> list["PairFamily"]:
        sized = (self.filling(cell=cell) for cell in cells.pair_cells(hamiltonian))
        twisted = [each for family in sized for each in family.twists(hamiltonian)]
        return [*twisted, *filter(None, (each.with_order(hamiltonian) for each in twisted))]

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        """The best start, with its Jastrow factor if the next factor is one."""
        if beginning.params is not None or not self.is_searched:
            return beginning.params
        hamiltonian, seed = beginning.hamiltonian, beginning.seed
        starts = self._fluxes(hamiltonian, seed), self._ordered(hamiltonian, seed)
        best = min(filter(None, starts), key=lambda start: start.energy)
        model = self._bare.network(hamiltonian)
        variables = pair_variables(model, best, seed)
        if not (self.factors and self.factors[0].kind == JastrowFamily.kind):
            return beginning.holding(model, variables)
        weights = np.broadcast_to(best.jastrow, (hamiltonian.n_sites,) * 2)
        if cell := self.factors[0].cell:  # It may be smaller than that of H.
            shifts = cells.translations(hamiltonian.crystal, cell)
            weights = np.mean([weights[np.ix_(shift, shift)] for shift in shifts], axis=0)
        jastrow = jastrow_variables(weights, hamiltonian.n_sites)
        return beginning.holding(Product(model, Jastrow(bias=False)), (variables, jastrow))

    def chains(self, hamiltonian: Any) -> Metropolis:
        return Metropolis(moves=pair_moves(hamiltonian), thermalization=THERMALIZATION)

    def optimizer_for(self, hamiltonian: Any, effort: Level) -> SPRING:
        return QUIET_STEPS if effort == "high" else super().optimizer_for(hamiltonian, effort)

    def enlarged(self, hamiltonian: Any, budget: Budget) -> Table:
        """It gains a larger cell, an RBM or hidden units for that, or both.

        Under a projection the cell gains far more, so it comes first.
        """
        kinds = [factor.kind for factor in self.factors or ()]
        has_rbm = len(kinds) == 2 and kinds[1] in (RBMFamily.kind, SymmetricRBMFamily.kind)
        if budget.growth == "none" or kinds[: len(kinds) - has_rbm] != [JastrowFamily.kind]:
            return {}

        def symmetries_with(changes: Table) -> set[str]:
            """None, if they leave too few samples for its parameters."""
            changed = dataclasses.replace(self, **changes)
            symmetry, seconds = changed.largest_projection(hamiltonian, budget)
            needed = SAMPLES_PER_PARAMETER * changed.own_cost(hamiltonian).parameters
            return set(symmetry.asked) if needed * seconds <= budget.training else set()

        options = ({"cell": cell} for cell in cells.larger(hamiltonian.crystal, self.cell))
        wanted = symmetries_with({}) if budget.growth == "cell" else set()
        wanted |= {"momentum", "point_group"}
        larger = next((x for x in options if symmetries_with(x) >= wanted), {})
        if budget.growth == "cell":
            return larger
        rbm = _rbm_factor(hamiltonian, larger.get("cell", self.cell))
        if has_rbm:
            rbm = dataclasses.replace(self.factors[1], alpha=2 * self.factors[1].alpha)
        both = larger | {"factors": (self.factors[0], rbm)}
        return larger if larger and symmetries_with(both) != symmetries_with(larger) else both

    def own_cost(self, hamiltonian: Any) -> Cost:
        sites, weight = hamiltonian.n_sites, weight_of(self.dtype)
        blocks, is_turned = 1 + self.mixes_sz, self.total_spin is not None
        turns = self.spin_angles**blocks if is_turned else 1
        solve = 1e-4 * sites**3 * weight * turns * (PFAFFIAN if blocks > 1 or is_turned else 1)
        parameters = weight * sites**2 * blocks / self.copy_count(hamiltonian)
        return Cost.of(sweep=15 + 1.1 * solve, image=8 + solve, parameters=parameters)


class PfaffianFamily(PairFamily):
    """A pair state that is a Pfaffian, for order in the plane or no conserved Sᶻ."""

    kind = "pfaffian"
    mixes_sz = True

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if hamiltonian.n_sites > MOST_SITES or not has_bond_dependent_axes(hamiltonian):
            return None
        reason = "the bonds prefer different axes, so the model is a Pfaffian of Kitaev's partons"
        is_needed = not why_an_rbm_is_enough(hamiltonian)
        return Suggestion(cls(dtype="complex64"), reason) if is_needed else None


def _rbm_factor(hamiltonian: LatticeHamiltonian, cell: Any) -> Family:
    if cell:
        return SymmetricRBMFamily(cell=cell, alpha=FACTOR_ALPHA)
    if cells.is_uniform(hamiltonian):
        return SymmetricRBMFamily(padded=True, alpha=FACTOR_ALPHA)
    return RBMFamily(alpha=FACTOR_ALPHA)
