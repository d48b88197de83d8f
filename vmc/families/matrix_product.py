"""Matrix-product states, which DMRG finds and training only polishes."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import jax
from jaxtyping import PyTree
from pydantic import Field

from ansatz.core.wrappers import unwrap
from ansatz.networks.matrix_product import MatrixProduct
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained
from vmc.exact.dmrg import MatrixProductState, overlap, swept
from vmc.exact.dmrg_starts import LEAST_OVERLAP, best_start, ground_start
from vmc.exact.operator_chain import is_narrow, narrowest_line
from vmc.exact.seams import with_seam_joined
from vmc.families.budgets import BUDGETS
from vmc.families.costs import Cost, weight_of
from vmc.families.family import Beginning, Family, Need, Suggestion, dtype_with_signs
from vmc.families.regimes import why_an_rbm_is_enough
from vmc.families.schedule import final_samples
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.optimizers.settings import SR
from vmc.sampling.settings import SampleCounts
from vmc.support.checks import NUMBER, DType, Index
from vmc.support.efforts import Effort, Level, level, multiple
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.quantum_numbers import Symmetry

Bond = Annotated[int, Field(ge=1, le=1024), NUMBER, "a whole number from 1 to 1024"]

# A gigabyte of float64.
MOST_MATRIX_ENTRIES = 2**27
BONDS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
LARGEST_BONDS: dict[Level, int] = {"quick": 48, "normal": 128, "high": 256}
# DMRG has converged, so a few small steps are enough to show that nothing is left to gain.
POLISHING_STEPS, POLISHING_SAMPLES, POLISHING_SHIFT = 20, 256, 0.1
# In units of one over the energy scale.
POLISHING_RATE = 0.03


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatrixProductFamily(Family):
    """A matrix-product state.

    bond: the size of the matrices. By default it is the largest that fits the effort, or 32
        if there are stages.
    order: the sites as the product visits them. By default it is the narrowest order found, so a
        ring of up to 256 sites is folded.
    dtype: of the parameters. By default they are complex only for a complex H.
    start: "dmrg" for the density-matrix renormalisation group, or "random".
    """

    bond: Bond | None = None
    order: list[Index] | None = None
    dtype: DType | None = None
    start: Literal["dmrg", "random"] = "dmrg"

    kind = "mps"
    size_key = "bond"
    holds_signs = True

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if why_an_rbm_is_enough(hamiltonian, or_classical=False) or not is_narrow(hamiltonian):
            return None
        return Suggestion(cls(), "few terms cross any cut, so the model is a matrix product")

    def above(self, lower: Sequence[Trained]) -> Self | None:
        """DMRG can stay above matrix products that all have one order of the sites."""
        first, *others = {model and model.order for model in map(_bare_model, lower)}
        return None if others or first is None else dataclasses.replace(self, order=list(first))

    def variants(self, hamiltonian: Any) -> list[Self]:
        return [dataclasses.replace(self, bond=bond) for bond in BONDS]

    def sized_for(self, hamiltonian: Any, effort: Effort) -> Self:
        return self if self.bond else self.filling(bond=bond_for(hamiltonian, effort))

    def with_defaults(self, need: Need) -> Self:
        if need.hamiltonian.space.n_sites < 2:
            raise InputError("kind = 'mps' needs at least two sites. Use kind = 'rbm'.")
        order = self.order or list(narrowest_line(need.hamiltonian).order)
        dtype = dtype_with_signs(need.hamiltonian)
        return self.filling(bond=MatrixProduct.bond, order=order, dtype=dtype)

    def network(self, hamiltonian: Any) -> MatrixProduct:
        space, order, bond = hamiltonian.space, self.order or [], self.bond or 0
        if sorted(order) != list(range(space.n_sites)):
            raise InputError(f"order must hold each site from 0 to {space.n_sites - 1} once.")
        if space.n_sites * space.levels * bond**2 > MOST_MATRIX_ENTRIES:
            raise InputError(
                f"bond = {bond} is past the limit of {MOST_MATRIX_ENTRIES:,} entries in all "
                "matrices. Use a smaller one."
            )
        if hamiltonian.is_complex and self.solver and not str(self.dtype).startswith("complex"):
            raise InputError(
                f"dtype = '{self.dtype}' cannot hold the phases of this H. Use 'complex64'."
            )
        return MatrixProduct(bond, tuple(order), self.dtype, space.spin, space.total_sz)

    @property
    def solver(self) -> str | None:
        return f"DMRG at a bond of {self.bond}" if self.start == "dmrg" else None

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        """Given ones are swept too, unless they have factors or are only to be measured."""
        model, params = beginning.network.networks[0].source, beginning.params
        is_kept = params is not None and (self.factors or not beginning.has_steps)
        if is_kept or not self.solver:
            return params
        return beginning.holding(model, _swept(beginning, model))

    def after_growth(self, beginning: Beginning) -> PyTree | None:
        if self.factors or beginning.is_projected or not self.solver:
            return None
        return _swept(beginning, beginning.network.source, may_restart=False)

    def lowest_start(self, hamiltonian: Any, seed: int) -> tuple[float, bool]:
        start = ground_start(hamiltonian, self.network(hamiltonian), seed)
        return start.energy, start.is_confirmed

    @property
    def is_scheduled(self) -> bool:
        return self.start == "dmrg"  # A random start leaves nothing to polish.

    def stage_for(self, hamiltonian: Any, effort: Level) -> Stage:
        final = final_samples(BUDGETS[effort], self.own_cost(hamiltonian).per_sample(1))
        rate = POLISHING_RATE / hamiltonian.energy_scale
        return Stage(
            steps=POLISHING_STEPS,
            sampler=SampleCounts(samples=POLISHING_SAMPLES, final_samples=final),
            optimizer=SR(diag_shift=POLISHING_SHIFT, learning_rate=rate),
            symmetry=Symmetry(),
        )

    def further_stages(self, hamiltonian: Any, done: Effort, wanted: Effort, asked: Table) -> Any:
        """DMRG goes to the last bond at once."""
        bond = asked.get("bond") or max(bond_for(hamiltonian, wanted), self.bond or 0)
        stage = dataclasses.replace(self, bond=bond).stage_for(hamiltonian, level(wanted))
        return [dataclasses.replace(stage, model={"bond": bond})]

    def own_cost(self, hamiltonian: Any) -> Cost:
        """Its Gram matrix needs no Jacobian, so its parameters do not count."""
        space, moves = hamiltonian.space, len(hamiltonian.elements.moves)
        passes = space.n_sites * space.levels * (self.bond or 0) ** 2 * weight_of(self.dtype)
        cost = Cost.of(sweep=100 + 6e-4 * passes, image=2e-6 * passes * moves, parameters=0)
        seconds = dmrg_seconds(hamiltonian, self.bond or 0) if self.solver else 0.0
        return cost._replace(solver=seconds)


def dmrg_seconds(hamiltonian: LatticeHamiltonian, bond: int) -> float:
    """Of all sweeps up to this bond."""
    (_, width, tail_width), levels = narrowest_line(hamiltonian), hamiltonian.space.levels
    channels, weight = 2 + 3 * width + tail_width, weight_of(dtype_with_signs(hamiltonian))
    products = levels**2 * bond**2 * (channels * bond + levels * tail_width**2)
    return hamiltonian.space.n_sites * (0.05 + 3e-9 * weight * products)


def bond_for(hamiltonian: LatticeHamiltonian, effort: Effort) -> int:
    """The largest whose sweeps fit the budget."""
    named, space = level(effort), hamiltonian.space
    more = multiple(effort) / multiple(named)
    seconds, largest = more * BUDGETS[named].training, LARGEST_BONDS[named] * more ** (1 / 3)
    largest = min(largest, (MOST_MATRIX_ENTRIES / space.n_sites / space.levels) ** 0.5)
    fitting = [x for x in BONDS if x <= largest and dmrg_seconds(hamiltonian, x) <= seconds]
    return max(fitting, default=BONDS[0])


def _swept(beginning: Beginning, model: MatrixProduct, may_restart: bool = True) -> PyTree:
    """may_restart: whether given parameters must hold their own against a fresh start."""
    if beginning.has_sign_rule:
        raise InputError(
            'DMRG finds the signs itself. Leave sign_rule out, or set start = "random".'
        )
    hamiltonian, seed, penalty = beginning.hamiltonian, beginning.seed, beginning.penalty
    lower, ends = [_as_lower(state, model) for state in beginning.lower or ()], []
    if beginning.params is not None:
        given = MatrixProductState.of(model, beginning.params)
        ends.append(swept(hamiltonian, model, given, lower, penalty))
    if may_restart:
        if lower:
            fresh = best_start(hamiltonian, model, seed, lower, penalty)
        else:
            fresh = ground_start(hamiltonian, model, seed)
        if not ends or overlap(ends[0][0], fresh.state) < LEAST_OVERLAP:
            joined = with_seam_joined(hamiltonian, model, fresh.state)
            ends.append(swept(hamiltonian, model, joined, lower, penalty))
    state, _ = min(ends, key=lambda end: end[1][-1])
    return state.as_variables(model)


def _bare_model(trained: Trained) -> MatrixProduct | None:
    """Its model, if that is a matrix product with nothing around it."""
    network, *wrappers = unwrap(trained.stage.model)
    is_bare = isinstance(network.source, MatrixProduct) and not any(wrappers)
    return network.source if is_bare else None


def _as_lower(trained: Trained, model: MatrixProduct) -> MatrixProductState:
    theirs = _bare_model(trained)
    if theirs is None or theirs.order != model.order:
        raise InputError(
            f"DMRG can stay above only matrix-product states with the same order of sites, and "
            f'{trained.name} is none. Use kind = "rbm", or start = "random".'
        )
    return MatrixProductState.of(theirs, jax.device_get(trained.state.psi.variables))
