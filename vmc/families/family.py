"""What a family of wavefunctions answers for. Only `network` has no default."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.adapters import as_model
from ansatz.core.model import Model
from ansatz.core.product import Product
from ansatz.networks.growth import grown
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained
from vmc.families import cells
from vmc.families.budgets import BUDGETS, Budget
from vmc.families.costs import Cost
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import SignRuleChoice, Signs
from vmc.optimizers.settings import SPRING
from vmc.support.checks import DType, Settings
from vmc.support.efforts import Effort, Level, levels_between
from vmc.support.errors import InputError
from vmc.support.tables import Table, without_none
from vmc.symmetry.quantum_numbers import Symmetry

# Enough to tell whether a new factor is flat.
SAMPLES_FOR_GROWTH = 256


class Need(NamedTuple):
    """What a model is wanted for. images: of the projection that it will get."""

    hamiltonian: Any
    signs: Signs = Signs(None, positive=False)
    images: int = 1


class Suggestion(NamedTuple):
    """A model that the run has chosen, and the reason that it prints."""

    family: "Family"
    reason: str


class Entrant(NamedTuple):
    """A rival of the default model.

    energy: of a start on which training gains next to nothing. It races only where that is low.
    """

    family: "Family"
    sign_rule: SignRuleChoice = "auto"
    energy: float = -np.inf


class Beginning(NamedTuple):
    """What a family may go by in choosing first parameters.

    network: its model, with any factors. params: those that the user or an earlier run gave.
    lower, penalty: for an excited state, the states that it could overlap, and their penalty.
    """

    hamiltonian: Any
    network: Model
    seed: int
    params: PyTree | None
    lower: Sequence[Trained] | None
    penalty: float
    is_projected: bool
    has_sign_rule: bool
    has_steps: bool

    def fresh(self, key: Array) -> PyTree:
        """Random variables of the network."""
        configs = self.hamiltonian.space.random_configs(key, 1)
        return jax.device_get(jax.jit(self.network.init)(key, configs))

    def holding(self, model: Any, variables: PyTree) -> PyTree:
        """The network's variables for the state of its first factors. The others start flat."""
        key = jax.random.key(self.seed)
        configs = self.hamiltonian.space.random_configs(key, SAMPLES_FOR_GROWTH)
        try:
            return grown(as_model(model), variables, self.network, self.fresh(key), configs)
        except ValueError as error:
            raise InputError(f'{error} Set start = "random".') from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family(Settings):
    """A wavefunction as [ansatz] describes it. A subclass's fields are its keys there.

    A key that is None is left to `with_defaults`. A plan holds it with its keys filled in.

    factors: further families, whose models multiply its own.
    """

    factors: Any = None

    kind: ClassVar[str]
    # The kinds of `Space` that it can be built for.
    spaces: ClassVar[tuple[str, ...]] = ("spins", "bosons")
    # Whether the network has the signs of the state, which a sign rule would undo.
    holds_signs: ClassVar[bool] = False
    # The key that makes it larger, for the verdict's advice.
    size_key: ClassVar[str | None] = None
    # Whether its kernels share a step among the cores of a CPU.
    has_threads: ClassVar[bool] = False
    # Whether its last stage at high effort makes short calls, so that each core is best a device.
    wants_devices: ClassVar[bool] = False
    # Whether its schedule holds also where the user has named its kind.
    is_scheduled_when_named: ClassVar[bool] = True
    # Whether it takes its `default_symmetry` also in the user's stages, and with given parameters.
    needs_projection: ClassVar[bool] = False
    # These are keys of some families, and factors take them over.
    cell, dtype = cast(Any, None), cast(Any, None)
    # So is this. Three of its values mean something to the run: "search", "product" and "random".
    start = cast(Any, None)

    # Which Hamiltonians it suits.

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        """Itself with any keys, if it is the default for this H. The first in `FAMILIES` wins."""
        return None

    @classmethod
    def entrants(cls, hamiltonian: Any) -> list[Entrant]:
        """Those of its kind that may end lower than the default for this H, and so race it."""
        return []

    def phase_name(self, hamiltonian: Any) -> str | None:
        """What its start has, such as an order, if it is likely to stay in that phase."""
        return None

    def above(self, lower: Sequence[Trained]) -> Self | None:
        """The suggested keys for a level above these states, if it suits one."""
        return None

    def searched(self, asked: Self | None, hamiltonian: Any, seed: int) -> Suggestion | None:
        """Better keys, if trials find any. asked: those of the user, who may have given none."""
        return None

    def variants(self, hamiltonian: Any) -> Sequence["Family"]:
        """All that the suggested keys can come to, at any effort and after any search."""
        return [self]

    # How it is built.

    def with_defaults(self, need: Need) -> Self:
        return self

    def default_symmetry(self, need: Need) -> Symmetry:
        """What it is projected on if it has no schedule, and the user names nothing."""
        return Symmetry()

    def network(self, hamiltonian: Any) -> Any:
        """The model of these keys, without its factors. It decides nothing."""
        raise NotImplementedError

    @property
    def own_model(self) -> Any:
        """The model, if the user has made it."""
        return None

    # How it starts.

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        """None asks for random ones."""
        return beginning.params

    def after_growth(self, beginning: Beginning) -> PyTree | None:
        """Better parameters for a network that a stage has just enlarged, if it has any."""
        return None

    def starts_exact(self, hamiltonian: Any) -> bool:
        """Whether its first state is the ground state already."""
        return False

    @property
    def solver(self) -> str | None:
        """The method that finds the level before any step, if one does. Training only polishes."""
        return None

    def lowest_start(self, hamiltonian: Any, seed: int) -> tuple[float, bool]:
        """The lowest energy of that method's own starts, and whether two of them reached it."""
        raise NotImplementedError

    # How it is trained and grows, and what that costs.

    def sized_for(self, hamiltonian: Any, effort: Effort) -> Self:
        """The same, at the size with which a run of this effort begins."""
        return self

    @property
    def is_scheduled(self) -> bool:
        """Whether it has a `stage_for` each effort. Any other model gets `plain_stage`."""
        return False

    def budget(self, hamiltonian: Any, effort: Level) -> Budget:
        return BUDGETS[effort]

    def stage_for(self, hamiltonian: Any, effort: Level) -> Stage:
        """The stage that brings it to an effort, from the one below."""
        raise NotImplementedError

    def optimizer_for(self, hamiltonian: Any, effort: Level) -> SPRING:
        return SPRING()

    def stages_for(self, hamiltonian: Any, efforts: Sequence[Level]) -> list[Stage]:
        """One after another, each for the model as the last has left it."""
        family, stages = self, list[Stage]()
        for effort in efforts:
            stages.append(family.stage_for(hamiltonian, effort))
            family = dataclasses.replace(family, **stages[-1].model or {})
        return stages

    def further_stages(self, hamiltonian: Any, done: Effort, wanted: Effort, asked: Table) -> Any:
        """Those that a finished run takes for more effort. asked: the user's keys."""
        return self.stages_for(hamiltonian, levels_between(done, wanted))

    def enlarged(self, hamiltonian: Any, budget: Budget) -> Table:
        """The keys that change for a stage with this budget."""
        return {}

    def own_cost(self, hamiltonian: Any) -> Cost | None:
        """Without its factors, or None if it has not been timed."""
        return None

    def copy_count(self, hamiltonian: Any) -> int:
        """How many places share each of its parameters."""
        return cells.copies_of(hamiltonian.crystal, self.cell)

    # What follows from the above.

    @property
    def is_searched(self) -> bool:
        """Whether trials choose its start."""
        return self.start == "search"

    @property
    def starts_classical(self) -> bool:
        """Whether it starts from the best product state."""
        return self.start == "product"

    @property
    def may_restart(self) -> bool:
        """Whether other random parameters may lead out of a trap."""
        return self.start == "random" and not self.holds_signs

    @property
    def keys(self) -> Table:
        """Those that have a value, with any factors as they are."""
        return {"kind": self.kind, **without_none(vars(self))}

    @property
    def table(self) -> Table:
        """As a config has it."""
        keys = {key: value for key, value in self.keys.items() if key != "factors"}
        factors = self.factors and [factor.table for factor in self.factors]
        return keys if factors is None else keys | {"factors": list(factors)}

    def filled(self, need: Need) -> Self:
        """With every default. Factors leave the signs to the first, and take its cell."""
        first = self.with_defaults(need)
        if first.factors is None:
            return first
        factors, positive = [], Need(need.hamiltonian, Signs(None, positive=True))
        for number, factor in enumerate(first.factors, 1):
            with errors_in_factor(number):
                factors.append(factor.as_factor_of(first).with_defaults(positive))
        return dataclasses.replace(first, factors=tuple(factors))

    def as_factor_of(self, first: "Family") -> Self:
        if self.holds_signs:
            raise InputError(
                f"{self.kind!r} holds the signs, so it comes first. Set kind = {self.kind!r}, and "
                "list the other models as its factors."
            )
        # A product that is complex throughout is holomorphic, which makes its solve cheaper.
        is_complex = str(first.dtype).startswith("complex") and "phase" not in vars(self)
        taken = {"cell": first.cell, "dtype": first.dtype if is_complex else None}
        return self.filling(**{key: value for key, value in taken.items() if key in vars(self)})

    def picked(self, *keys: str) -> Table:
        return {key: vars(self)[key] for key in keys}

    def filling(self, **defaults: Any) -> Self:
        """The same, with these values for the keys that are None."""
        left_open = {key: value for key, value in defaults.items() if vars(self)[key] is None}
        return dataclasses.replace(self, **left_open)

    def model(self, hamiltonian: AnyHamiltonian) -> Any:
        """The network times its factors."""
        try:
            networks = [self.network(hamiltonian)]
            for number, factor in enumerate(self.factors or (), 1):
                with errors_in_factor(number):
                    networks.append(factor.network(hamiltonian))
        except ValueError as error:  # A network's own refusal of its fields.
            raise InputError(str(error)) from None
        return Product(*networks) if self.factors else networks[0]

    def cost(self, hamiltonian: AnyHamiltonian) -> Cost | None:
        each = [factor.own_cost(hamiltonian) for factor in (self, *(self.factors or ()))]
        return None if None in each else Cost(*np.sum(each, axis=0).tolist())  # type: ignore[arg-type]


@contextlib.contextmanager
def errors_in_factor(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"factors, entry {number}: {error}") from None


def fitted_to(need: Need) -> Table:
    """A positive ground state needs no phases, and is even if H is, so then it needs no biases."""
    space, positive = need.hamiltonian.space, need.signs.positive
    is_even = positive and need.hamiltonian.is_even and not space.total_sz and space.spin == 0.5
    return {"dtype": "float32" if positive else "complex64", "bias": not is_even}


def dtype_with_signs(hamiltonian: LatticeHamiltonian) -> DType:
    """For a state whose real parameters give it signs."""
    return "complex64" if hamiltonian.is_complex else "float32"
