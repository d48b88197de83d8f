"""The families of fermions: determinants with backflow, and their Jastrow factor."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import jax
import numpy as np
from jaxtyping import PyTree
from pydantic import Field

from ansatz.networks.determinants.jastrow import TERMS, OccupationJastrow
from ansatz.networks.determinants.states import Determinant
from vmc.engine.trained import Trained
from vmc.exact.diagonalization import is_quick
from vmc.families import cells
from vmc.families.budgets import BUDGETS, Budget
from vmc.families.cells import Cell
from vmc.families.costs import Cost, weight_of
from vmc.families.family import Beginning, Entrant, Family, Need, Suggestion
from vmc.families.fermions import orbitals, orders
from vmc.families.fermions.bloch import antiperiodic_axes
from vmc.families.fermions.clouds import CloudsFamily
from vmc.families.fermions.costs import determinant_cost
from vmc.families.fermions.mean_fields import likely_pairing, turned_into_plane
from vmc.families.fermions.rows import Rows
from vmc.families.networks import JastrowFamily
from vmc.families.schedule import PROJECTIONS, THERMALIZATION, ScheduledFamily
from vmc.families.stencils import stencil_for
from vmc.lattices.crystal import DISTANCE_TOLERANCE
from vmc.operators.algebra import gain_of
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.optimizers.settings import SPRING
from vmc.sampling.settings import Metropolis
from vmc.support import activity
from vmc.support.checks import NUMBER, Count, DType, pick
from vmc.support.efforts import Level
from vmc.support.errors import InputError
from vmc.support.tables import Table

OrbitalStart = Literal["mean_field", "polarised", "random"]
Hidden = Annotated[int, Field(ge=0, le=1024), NUMBER, "a number of hidden units, from 0 to 1024"]
Terms = Annotated[list[str], Field(min_length=1), f"a list of any of {', '.join(TERMS)}"]
USUAL_REACH, HIDDEN, MOST_HIDDEN = 2, 32, 1024
# Microseconds for a sample. Backflow may take that long, or this many times the time without it.
QUICK_SAMPLE, SLOWDOWN, HIGH_EFFORT_FACTOR = 1300, 2, 3
# Backflow learns with many short steps. Here `least_total` is for each site.
FERMION_BUDGETS: dict[Level, Budget] = {
    "quick": Budget(training=40, measuring=8, least_total=1500, steps=150, samples=256),
    "normal": Budget(training=130, measuring=30, least_total=1500, steps=300, samples=1024),
    "high": BUDGETS["high"]._replace(least_total=6000, steps=1000),
}
WITHOUT_MOMENTUM = [["point_group", "spin_inversion"], ["point_group"], ["spin_inversion"]]
# Against random orbitals. It gives free ones a part in every sector.
ORBITAL_NOISE = 0.1
RACED_ORDERS = 2
# In units of one over the energy scale. Backflow learns best from longer steps than would adapt.
RATE = 0.25


def _site_translations(hamiltonian: ParticleHamiltonian, cell: Any) -> Any:
    return Rows(cells.translations(hamiltonian.site_crystal, cell))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeterminantFamily(ScheduledFamily):
    cell: Cell | None = None
    dtype: DType | None = None
    backflow: Hidden = 0
    reach: Count = USUAL_REACH
    start: OrbitalStart = "mean_field"

    spaces = "fermions", "mixtures"
    holds_signs = has_threads = True
    shifts, adapts = (0.003, 0.02), ()
    is_paired: ClassVar[bool] = False
    mixes_spins = cast(bool, False)

    def with_defaults(self, need: Need) -> Self:
        hamiltonian = need.hamiltonian.fermions_alone
        cell = self.cell or orbitals.default_cell(hamiltonian, self.is_paired, self.mixes_spins)
        jastrow = OccupationFamily(cell=cells.own_cell(hamiltonian) if cell else None)
        dtype = "complex64" if _needs_phases(need.hamiltonian) else "float32"
        clouds = (CloudsFamily(),) * bool(need.hamiltonian.space.boson_stride)
        return self.filling(cell=cell, dtype=dtype, factors=(jastrow, *clouds))

    def network(self, hamiltonian: Any) -> Determinant:
        beside_bosons, hamiltonian = (
            bool(hamiltonian.space.boson_stride),
            hamiltonian.fermions_alone,
        )
        space, antiperiodic = hamiltonian.space, antiperiodic_axes(hamiltonian)
        if self.is_paired and len(space.numbers) != 2:
            raise InputError("kind = 'bcs' needs electrons = [up, down]. Use kind = 'slater'.")
        if not space.numbers:
            raise InputError(
                "A determinant has a fixed number of particles. Fix it, or use kind = 'rbm'."
            )
        if self.reach != USUAL_REACH and not self.backflow:
            raise InputError("reach is that of the backflow, and there is none. Set backflow = 32.")
        if self.start == "polarised" and not (self.mixes_spins and space.can_turn_spins):
            raise InputError(
                'start = "polarised" is for electrons, in a Slater determinant that mixes their '
                'spins. Set kind = "slater", and leave mixes_spins out.'
            )
        orbitals.check_size(hamiltonian)
        cell = self.cell if self.translation_count(hamiltonian) > 1 else None
        if cell is not None and antiperiodic is None:
            raise InputError("cell needs periodic or antiperiodic boundaries. Remove it.")
        if _needs_phases(hamiltonian) and not str(self.dtype).startswith("complex"):
            raise InputError(
                f"dtype = '{self.dtype}' cannot hold the phases of this H. Use 'complex64'."
            )
        signs = cells.boundary_signs(hamiltonian.site_crystal, cell, cell and antiperiodic)
        model = Determinant(
            hamiltonian.n_sites,
            space.modes_per_site,
            numbers=(sum(space.numbers),) if self.mixes_spins else space.numbers,
            is_paired=self.is_paired,
            translations=_site_translations(hamiltonian, cell),
            boundary_signs=cast(Any, Rows(signs)),
            dtype=self.dtype,
            hidden=self.backflow,
            stencil=stencil_for(hamiltonian, self.reach) if self.backflow else None,
            beside_bosons=beside_bosons,
        )
        if not model.orbital_count:
            raise InputError(f"{space} leave a determinant no orbitals. Use kind = 'jastrow'.")
        return model

    def above(self, lower: Sequence[Trained]) -> Self:
        return self

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        if beginning.params is not None or self.start == "random":
            return beginning.params
        activity.doing("finding the mean field to start from")
        hamiltonian, model = (
            beginning.hamiltonian.fermions_alone,
            beginning.network.networks[0].source,
        )
        fresh = beginning.fresh(jax.random.key(beginning.seed))
        own = fresh[0] if self.factors else fresh
        if (found := self.named_orbitals(hamiltonian)) is None:
            found = orbitals.first_orbitals(hamiltonian, model, self.cell)
            if not model.translations and (beginning.is_projected or beginning.lower is not None):
                found = found + ORBITAL_NOISE * own["reference"]["orbitals"]
        variables = model.with_orbitals(own, found)
        if not model.beside_bosons:
            variables = beginning.holding(model, variables)
        elif self.factors:  # The bosons' factor starts at their own mean field, and is not flat.
            variables = (variables, *fresh[1:])
        for factor in variables[1:] if self.factors and self.start == "mean_field" else ():
            if "gutzwiller" in (params := factor.get("params", {})):
                params["gutzwiller"] = params["gutzwiller"] + orbitals.first_gutzwiller(hamiltonian)
        return variables

    def named_orbitals(self, hamiltonian: Any) -> np.ndarray | None:
        """Those of a start that its keys name, in place of the usual one."""
        return None

    def starts_exact(self, hamiltonian: Any) -> bool:
        return hamiltonian.is_free and self.start == "mean_field" and not self.is_paired

    def budget(self, hamiltonian: Any, effort: Level) -> Budget:
        budget = FERMION_BUDGETS[effort]
        return budget._replace(least_total=budget.least_total * hamiltonian.n_sites)

    def optimizer_for(self, hamiltonian: Any, effort: Level) -> SPRING:
        usual = super().optimizer_for(hamiltonian, effort)
        return dataclasses.replace(usual, learning_rate=RATE / hamiltonian.energy_scale)

    def projection_budget(self, hamiltonian: Any, effort: Level) -> Budget | None:
        """Where diagonalisation tells the sector, the first two stages take the same projection."""
        is_known = effort == "quick" and is_quick(hamiltonian)
        return super().projection_budget(hamiltonian, "normal" if is_known else effort)

    def projections(self, hamiltonian: Any) -> list[list[str]]:
        has_own_momentum = self.translation_count(hamiltonian) > 1
        return WITHOUT_MOMENTUM if has_own_momentum else PROJECTIONS + WITHOUT_MOMENTUM

    def chains(self, hamiltonian: Any) -> Metropolis:
        return Metropolis(thermalization=THERMALIZATION)

    def enlarged(self, hamiltonian: Any, budget: Budget) -> Table:
        """Backflow gains hidden units, and reaches further if that is affordable."""
        if not self.backflow or budget.growth != "any":
            return {}
        hidden = min(2 * self.backflow, MOST_HIDDEN)
        larger = self.with_backflow(hamiltonian, hidden, margin=1, allowance=HIGH_EFFORT_FACTOR)
        keys = {"backflow": hidden, "reach": max(larger.reach, self.reach)}
        return {key: value for key, value in keys.items() if value != vars(self)[key]}

    def with_backflow(
        self, hamiltonian: Any, hidden: int = HIDDEN, margin: int = 0, allowance: float = 1
    ) -> Self:
        """It reaches two shells and `margin` bonds past the range of the interaction, if it can."""
        lattice, wanted, hamiltonian = hamiltonian.lattice, USUAL_REACH, hamiltonian.fermions_alone
        if lattice and len(distances := lattice.shell_distances):
            radius = _interaction_range(hamiltonian) + distances[:2].max() + margin * distances[0]
            wanted = int((distances <= radius * (1 + DISTANCE_TOLERANCE)).sum())

        def cost(hidden: int, reach: int) -> float:
            return sum(determinant_cost(hamiltonian, self.is_paired, hidden, reach)[:2])

        most, reach = max(allowance * QUICK_SAMPLE, SLOWDOWN * cost(0, 0)), 1
        while reach < wanted and cost(hidden, reach + 1) <= most:
            reach += 1
        return dataclasses.replace(self, backflow=hidden, reach=reach)

    def own_cost(self, hamiltonian: Any) -> Cost:
        sizes = self.is_paired, self.backflow, self.reach, self.copy_count(hamiltonian)
        cost = determinant_cost(hamiltonian.fermions_alone, *sizes)
        return Cost.of(*(weight_of(self.dtype) * x for x in cost))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlaterFamily(DeterminantFamily):
    """A Slater determinant of the occupied modes' orbitals.

    cell: the state repeats over this many cells along each axis. By default it is chosen from the
        mean field. The whole cluster leaves every orbital free.
    dtype: of the parameters. By default they are complex only for a complex H.
    mixes_spins: whether an orbital may hold both spins. By default only if `order` or `start` has
        magnetic order, which then lies in the plane.
    backflow: the hidden units of the backflow on each site. The default model has 32.
    reach: the distance shells that the backflow sees.
    start: "mean_field" for Hartree–Fock or BCS, "polarised" for a ferromagnet, or "random".
    order: starts from this one of the ordered states that Hartree–Fock finds on larger cells, such
        as stripes. The lowest is 1.
    """

    mixes_spins: bool | None = None  # type: ignore[assignment]
    order: Count | None = None

    kind = "slater"

    def with_defaults(self, need: Need) -> Self:
        hamiltonian, own = need.hamiltonian.fermions_alone, self
        if self.start == "polarised":
            crystal = hamiltonian.crystal
            own = self.filling(mixes_spins=True, cell=crystal and cells.as_key(crystal.periods))
        elif order := self._order(hamiltonian):
            is_unpolarised = hamiltonian.space.fixed_sz == 0
            own = self.filling(mixes_spins=order.has_spins and is_unpolarised, cell=order.cell)
        return DeterminantFamily.with_defaults(own.filling(mixes_spins=False), need)

    def _order(self, hamiltonian: Any) -> orders.Order | None:
        if self.order is None:
            return None
        if self.start != "mean_field":
            raise InputError(f'order is a mean field, and start = "{self.start}". Remove one.')
        if self.order > len(found := orders.ordered_states(hamiltonian.fermions_alone)):
            cure = f"Use at most {len(found)}." if found else "Remove it."
            raise InputError(
                f"order = {self.order}, but Hartree–Fock finds {len(found)} ordered states. {cure}"
            )
        return found[self.order - 1]

    def named_orbitals(self, hamiltonian: Any) -> np.ndarray | None:
        if self.start == "polarised":
            return orders.polarised_orbitals(hamiltonian)
        if not (order := self._order(hamiltonian)):
            return None
        if self.mixes_spins:
            return turned_into_plane(hamiltonian, order.state)
        if order.state.numbers != hamiltonian.space.numbers:
            raise InputError(f"order = {self.order} tilts the spins. Leave mixes_spins out.")
        return order.state.orbitals

    def phase_name(self, hamiltonian: Any) -> str | None:
        if self.start == "polarised":
            return "all spins aligned"
        order = self._order(hamiltonian)
        return order.name if order else "the mean field of a small cell"

    @classmethod
    def entrants(cls, hamiltonian: Any) -> list[Entrant]:
        """A ferromagnet, and the lowest orders that the default does not hold already."""
        is_small, hamiltonian = is_quick(hamiltonian), hamiltonian.fermions_alone
        space, plain = hamiltonian.space, cls()
        if hamiltonian.is_free or space.conditions or not 0 < sum(space.numbers) < space.n_sites:
            return []
        plain = plain.with_backflow(hamiltonian)
        found = []
        if len(space.numbers) == 2 and all(space.numbers):
            aligned = orders.polarised_orbitals(hamiltonian)
            energy = hamiltonian.mean_field.energy(aligned @ aligned.conj().T)
            found.append(Entrant(dataclasses.replace(plain, start="polarised"), energy=energy))
        if is_small:
            return found
        states, highest = orders.ordered_states(hamiltonian)[:RACED_ORDERS], np.inf
        if default := cls.suggest(hamiltonian):
            highest = orbitals.usual_energy(
                hamiltonian, bool(default.family.keys.get("mixes_spins"))
            )
        highest -= orders.resolution(hamiltonian)
        count = sum(each.state.energy < highest for each in states)
        return found + [Entrant(dataclasses.replace(plain, order=k + 1)) for k in range(count)]

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if not sum(numbers := hamiltonian.space.numbers):
            return None
        orbitals.check_size(hamiltonian)
        if hamiltonian.is_free:
            return Suggestion(cls(), "the fermions are free, so one Slater determinant is exact")
        hamiltonian = hamiltonian.fermions_alone
        if len(numbers) < 2 or min(numbers) == 0 or max(numbers) == hamiltonian.n_sites:
            reason = "the fermions interact, so the model is a Slater determinant with backflow"
            return Suggestion(cls().with_backflow(hamiltonian), reason)
        if not orbitals.is_small(hamiltonian) and orbitals.is_magnetic_insulator(hamiltonian):
            reason = "Hartree–Fock finds a magnetic insulator, so the model is one with backflow"
            return Suggestion(cls(mixes_spins=True).with_backflow(hamiltonian), reason)
        return None


class BCSFamily(DeterminantFamily):
    """A product of pairs, each with one spin up and one down."""

    kind = "bcs"
    is_paired = True

    def phase_name(self, hamiltonian: Any) -> str:
        return f"{likely_pairing(hamiltonian.fermions_alone)[0]} pairing"

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if len(hamiltonian.space.numbers) < 2 or not all(hamiltonian.space.numbers):
            return None
        reason = "electrons of both spins interact, so the model is a BCS state with backflow"
        return Suggestion(cls().with_backflow(hamiltonian), reason)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OccupationFamily(Family):
    """A Jastrow factor of the occupations.

    terms: any of "gutzwiller", "density", "spin" and "doublon_holon". By default all that apply.
    cell: the weights repeat over this many cells along each axis.
    dtype: of the weights. By default they are real, unless the determinant is complex.
    """

    terms: Terms | None = None
    cell: Cell | None = None
    dtype: DType | None = None

    kind = "jastrow"
    spaces = "fermions", "mixtures"
    own_cost = JastrowFamily.own_cost

    def with_defaults(self, need: Need) -> Self:
        space, possible = need.hamiltonian.space, ["density"]
        if space.can_turn_spins:
            possible = list(TERMS) if space.double_occupancy else ["density", "spin"]
        chosen = {pick("terms: the term", name, possible) for name in self.terms or possible}
        terms = [name for name in possible if name in chosen]
        return dataclasses.replace(self, terms=terms).filling(dtype="float32")

    def network(self, hamiltonian: Any) -> OccupationJastrow:
        space, translations = hamiltonian.space, _site_translations(hamiltonian, self.cell)
        shape = hamiltonian.n_sites, 1 + space.has_electrons, tuple(self.terms or ())
        return OccupationJastrow(*shape, translations, self.dtype, bool(space.boson_stride))


def _needs_phases(hamiltonian: ParticleHamiltonian) -> bool:
    return hamiltonian.is_complex or antiperiodic_axes(hamiltonian.fermions_alone) is None


def _interaction_range(hamiltonian: ParticleHamiltonian) -> float:
    """The length of a nearest bond if particles on different sites interact, and otherwise 0."""
    assert hamiltonian.lattice
    for coupling, factors in hamiltonian.operator.terms:
        is_hop = len(factors) == 2 and all(gain_of(symbol) for symbol, _ in factors)
        if coupling and not is_hop and len({site for _, site in factors}) > 1:
            return hamiltonian.lattice.shell_distances[0]
    return 0.0
