"""Restricted Boltzmann machines: the model of last resort, and the one that shares its filters."""

import dataclasses
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ansatz.networks.rbm import RBM, SymmetricRBM
from vmc.engine.prepared_stage import parameter_key
from vmc.exact.diagonalization import is_quick
from vmc.exact.operator_chain import is_narrow
from vmc.exact.product_states import is_near_classical, starting_amplitudes
from vmc.families import cells, tiling
from vmc.families.budgets import Budget
from vmc.families.cells import Cell
from vmc.families.costs import Cost, feature_count, weight_of
from vmc.families.family import Beginning, Entrant, Family, Need, Suggestion, fitted_to
from vmc.families.networks import JastrowFamily
from vmc.families.regimes import is_for_a_local_network, why_an_rbm_is_enough
from vmc.families.schedule import PROJECTIONS, ScheduledFamily, jacobian_units
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.signs import Signs, best_fitting_rule, choose_signs
from vmc.optimizers.settings import SPRING
from vmc.support.checks import DType, Index, Positive, Real
from vmc.support.efforts import Effort, Level
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.orbits import can_tabulate
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

# Images × sites, past which a default run does not project.
MOST_IMAGE_SITES = 12_000
# The hidden units that a projected step should evaluate for its Jacobian.
UNITS_PER_STEP = 500_000
# The cost of an RBM of particles, or one with factors, whose sweep has no kernel, against one with.
WITHOUT_KERNELS = 5
# Past this, more hidden units gain next to nothing.
MOST_ALPHA = 64
# On more, the budget of normal effort cannot train twice the usual hidden units.
MOST_SITES_FOR_MORE_UNITS = 120
PER_PADDED_TAP = 5e-9
# Of the off-diagonal terms, just over what a sign rule fits if all lie in frustrated triangles.
SHARE_IN_A_TRIANGLE = 0.68


def rbm_because(reason: str) -> Suggestion:
    return Suggestion(RBMFamily(), f"{reason}, so the model is an RBM")


def _cost(family: Any, hamiltonian: LatticeHamiltonian) -> Cost:
    sites, moves = hamiltonian.space.n_sites, len(hamiltonian.elements.moves)
    units, weight = family.alpha * sites, weight_of(family.dtype)
    slowdown = WITHOUT_KERNELS if hamiltonian.space.has_particles or family.factors else 1
    # A projected machine sweeps all of its images.
    return Cost.of(
        sweep=0.15 * slowdown * sites,
        image=5 + weight * units * (4e-4 * slowdown * sites + 1.7e-4 * moves + 0.015),
        parameters=weight * units * feature_count(hamiltonian) / family.copy_count(hamiltonian),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RBMFamily(Family):
    """A restricted Boltzmann machine (RBM). Its ψ is a product of hyperbolic cosines.

    alpha: hidden units for each site. It is chosen from the size of the lattice.
    dtype: of the parameters. By default they are real if the sign rule fits every term, and
        otherwise complex.
    bias: whether there are biases. By default there are none for a spin-½ ground state that is even
        under s → −s.
    init_scale: the size of the first random weights.
    anchor: for spin ½, each hidden unit starts with this weight on one site. That seeds local
        filters.
    nodes: hidden units of a complex RBM that start as sinh(w·s), which changes sign. By default an
        excited state gets one.
    start: "random", or the best "product" state. "auto" takes that if it has no close rival, Sᶻ is
        not conserved, and the off-diagonal terms are under half of the energy that it gains.
    """

    alpha: Positive | None = None
    dtype: DType | None = None
    bias: bool | None = None
    init_scale: Positive = RBM.init_scale
    anchor: Real = RBM.anchor
    nodes: Index | None = None
    start: Literal["auto", "random", "product"] = "auto"

    kind = "rbm"
    spaces = "spins", "bosons", "fermions", "mixtures"
    size_key = "alpha"

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion:
        if hamiltonian.space.is_fermionic:
            return rbm_because("no determinant has this number of fermions")
        if hamiltonian.space.has_particles:
            otherwise = "the bosons are frustrated, or H is not uniform"
        else:
            otherwise = "H is no exchange of spins ½"
        return rbm_because(why_an_rbm_is_enough(hamiltonian) or otherwise)

    def with_defaults(self, need: Need) -> Self:
        hamiltonian, excited = need.hamiltonian, need.signs.excited
        own = self.filling(alpha=_hidden_units_per_site(need), **fitted_to(need))
        can_change_sign = own.bias and str(own.dtype).startswith("complex")
        own = own.filling(nodes=int(excited and bool(can_change_sign)))
        if own.start != "auto":
            return own
        may_be = not (excited or hamiltonian.space.is_fermionic)
        is_classical = may_be and is_near_classical(hamiltonian)
        return dataclasses.replace(own, start="product" if is_classical else "random")

    def default_symmetry(self, need: Need) -> Symmetry:
        """If it must learn signs: the most symmetries that are affordable."""
        hamiltonian = need.hamiltonian
        if need.signs.positive:
            return Symmetry()
        if need.signs.excited and not is_quick(hamiltonian):  # Each sector then takes a trial.
            return Symmetry.open_in(["spin_inversion"])
        crystal, sites = hamiltonian.crystal, hamiltonian.space.n_sites
        if crystal and sites * len(crystal.cells) > MOST_IMAGE_SITES:
            return Symmetry()
        keys = ["momentum", "point_group", "spin_inversion"]
        if not can_tabulate(hamiltonian.space):
            keys.pop()  # It doubles the cost, unless amplitudes come from a table.
        while keys:
            asked = Symmetry.open_in(keys)
            if 1 < len(Symmetries(hamiltonian, [asked]).group) <= MOST_IMAGE_SITES / sites:
                return asked
            keys.pop()
        return Symmetry()

    def network(self, hamiltonian: Any) -> RBM:
        names = "alpha", "dtype", "bias", "init_scale", "anchor", "nodes"
        return RBM(spin=hamiltonian.space.spin, **self.picked(*names))

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        if beginning.params is not None or not self.starts_classical:
            return beginning.params
        rbm = beginning.network.networks[0].source
        fresh = beginning.fresh(parameter_key(beginning.seed))
        own = jax.tree.map(jnp.asarray, fresh[0] if self.factors else fresh)
        own = rbm.near_product_state(own, starting_amplitudes(beginning.hamiltonian))
        return beginning.holding(rbm, own) if self.factors else own

    def optimizer_for(self, hamiltonian: Any, effort: Level) -> SPRING:
        """From a random start, faster steps lose the configurations whose signs are still wrong."""
        return SPRING(adapts=["learning_rate", "diag_shift"] if self.starts_classical else None)

    def enlarged(self, hamiltonian: Any, budget: Budget) -> Table:
        can_grow = self.alpha and self.alpha < MOST_ALPHA and budget.growth == "any"
        return {"alpha": 2 * (self.alpha or 0)} if can_grow else {}

    def own_cost(self, hamiltonian: Any) -> Cost:
        return _cost(self, hamiltonian)

    def cost(self, hamiltonian: Any) -> Cost | None:
        """Alone, its Gram matrix needs no Jacobian, and costs what one row of weights would."""
        whole = super().cost(hamiltonian)
        if not whole or self.factors or not choose_signs(hamiltonian, "auto").positive:
            return whole
        return whole._replace(parameters=2 * whole.parameters // feature_count(hamiltonian))


def _first_alpha(hamiltonian: LatticeHamiltonian) -> float:
    """Of a default with shared weights. Spins ½ that exchange need more than a field's flips do."""
    is_exchange = hamiltonian.conserves_sz and hamiltonian.space.levels == 2
    is_doubled = is_exchange and hamiltonian.n_sites <= MOST_SITES_FOR_MORE_UNITS
    return SymmetricRBMFamily.alpha * (1 + is_doubled)


def _hidden_units_per_site(need: Need) -> float:
    """More where they cost little: 2 to 8 for each feature of a site, or fewer if projected."""
    space = need.hamiltonian.space
    per_feature = min(max(160 // space.n_sites, 2), 8)
    if need.images > 1:
        affordable = max(UNITS_PER_STEP // jacobian_units(need.hamiltonian, need.images), 1)
        per_feature = min(per_feature, affordable)
    return float(per_feature * (space.levels - 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SymmetricRBMFamily(ScheduledFamily):
    """An RBM whose hidden units are translated copies of a few filters.

    alpha: hidden units for each site.
    cell: the cells along each axis from one copy to the next; by default 1.
    padded: whether there are copies along open axes too, which see nothing past the edge. By
        default there are if no axis is periodic.
    """

    alpha: Positive = 4.0
    dtype: DType | None = None
    bias: bool | None = None
    init_scale: Positive = RBM.init_scale
    anchor: Real = RBM.anchor
    cell: Cell | None = None
    padded: bool | None = None

    kind = "symmetric_rbm"
    spaces = "spins", "bosons", "fermions", "mixtures"
    size_key = "alpha"
    is_scheduled_when_named = False  # The schedule would project it, and change its cell.

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if hamiltonian.space.is_fermionic or why_an_rbm_is_enough(hamiltonian):
            return None
        if not choose_signs(hamiltonian, "auto").positive:
            return None
        if (cell := cells.own_cell(hamiltonian)) and hamiltonian.crystal.periodic.all():
            # A Jastrow factor binds a full site to an empty one, which an RBM learns slowly.
            factors = (JastrowFamily(cell=cell),) if hamiltonian.space.has_particles else None
            return Suggestion(
                cls(cell=cell, factors=factors, alpha=_first_alpha(hamiltonian)),
                "the signs are known and H repeats, so the model is an RBM with its translations",
            )
        if hamiltonian.conserves_sz and cells.is_uniform(hamiltonian):
            return Suggestion(
                cls(padded=True, alpha=_first_alpha(hamiltonian)),
                "the signs are known and all cells are alike, so the model is a convolutional RBM",
            )
        return None

    @classmethod
    def entrants(cls, hamiltonian: Any) -> list[Entrant]:
        """Shared filters train far sooner than free weights, also where H only nearly repeats."""
        space, lattice = hamiltonian.space, hamiltonian.lattice
        if space.has_particles or why_an_rbm_is_enough(hamiltonian, or_classical=False):
            return []
        if not (lattice and lattice.whole) or is_narrow(hamiltonian) or cls.suggest(hamiltonian):
            return []
        cell = cells.own_cell(hamiltonian)
        if cell and hamiltonian.crystal.periodic.all():
            family = cls(cell=cell)
        elif hamiltonian.crystal and not hamiltonian.crystal.periodic.all():
            family = cls(padded=True)
        else:  # Disorder or vacancies, which a weight for each pair of sites takes up.
            family = cls(padded=True, factors=(JastrowFamily(),))
        if choose_signs(hamiltonian, "auto").positive:
            return [] if is_for_a_local_network(hamiltonian) else [Entrant(family)]
        angles, share = best_fitting_rule(hamiltonian)
        if share > SHARE_IN_A_TRIANGLE:  # A magnet that orders has few further signs to learn.
            bias = fitted_to(Need(hamiltonian, Signs(None, positive=True)))["bias"]
            return [
                Entrant(
                    dataclasses.replace(family, bias=bias, alpha=_first_alpha(hamiltonian)),
                    angles.tolist(),
                )
            ]
        return [] if space.spin == 0.5 else [Entrant(family)]

    def variants(self, hamiltonian: Any) -> list[Self]:
        alphas = dict.fromkeys([self.alpha, SymmetricRBMFamily.alpha])
        return [dataclasses.replace(self, alpha=alpha) for alpha in alphas]

    def sized_for(self, hamiltonian: Any, effort: Effort) -> Self:
        """Its factors take its cell, and so repeat as it does."""
        repeats = hamiltonian.crystal and hamiltonian.crystal.periodic.any() and not self.padded
        return self.filling(cell=1) if self.factors and repeats else self

    def with_defaults(self, need: Need) -> Self:
        crystal = need.hamiltonian.crystal
        is_open = not (crystal and crystal.periodic.any())
        return self.filling(padded=is_open and self.cell is None, **fitted_to(need))

    def network(self, hamiltonian: Any) -> SymmetricRBM:
        translations = np.arange(hamiltonian.space.n_sites)[None]
        if hamiltonian.crystal or not self.padded:
            translations = cells.translations(tiling.crystal_of(hamiltonian), self.cell or 1)
        if self.padded and self.cell is not None:
            raise InputError("A padded RBM has a copy of its filters for every cell. Remove cell.")
        return SymmetricRBM(
            spin=hamiltonian.space.spin,
            translations=cells.as_table(translations),
            taps=tiling.taps(hamiltonian) if self.padded else (),
            **self.picked("alpha", "dtype", "bias", "init_scale", "anchor"),
        )

    def projection_budget(self, hamiltonian: Any, effort: Level) -> Budget | None:
        """Where the signs are known, so is the sector before any training."""
        if choose_signs(hamiltonian, "auto").positive:
            return self.budget(hamiltonian, effort)
        return super().projection_budget(hamiltonian, effort)

    def projections(self, hamiltonian: Any) -> list[list[str]]:
        """Without biases it is even under spin inversion already."""
        return [keys for keys in PROJECTIONS if self.bias or "spin_inversion" not in keys]

    def enlarged(self, hamiltonian: Any, budget: Budget) -> Table:
        """Its cell is doubled, or if it is padded it gains a Jastrow factor. Later so is alpha."""
        if budget.growth != "any":
            return {}
        if self.padded and not self.factors:
            return {"factors": (JastrowFamily(),)}
        is_smallest = not self.padded and self.cell == cells.own_cell(hamiltonian)
        cell = cells.doubled_cell(hamiltonian) if is_smallest else None
        if cell not in (None, self.cell):
            return {"cell": cell}
        return {"alpha": 2 * self.alpha} if self.alpha < MOST_ALPHA else {}

    def own_cost(self, hamiltonian: Any) -> Cost:
        """Padded filters are up to twice as long along each axis, which slows their gradient."""
        cost = _cost(self, hamiltonian)
        padding = PER_PADDED_TAP * hamiltonian.space.n_sites**2 * bool(self.padded)
        return cost._replace(image=cost.image + padding)

    def translation_count(self, hamiltonian: Any) -> int:
        return cells.copies_of(hamiltonian.crystal, self.cell or 1)

    def copy_count(self, hamiltonian: Any) -> int:
        if self.padded:
            return len(hamiltonian.lattice.whole.crystal.cells)
        return self.translation_count(hamiltonian)
