"""The family of fermions whose number is not conserved, but only its parity."""

import dataclasses
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import PyTree

from ansatz.networks.pairs.states import MOST_SITES, BogoliubovState
from vmc.exact.diagonalization import is_quick
from vmc.families.costs import Cost, weight_of
from vmc.families.family import Beginning, Entrant, Need, Suggestion, dtype_with_signs
from vmc.families.fermions.family import WITHOUT_MOMENTUM, OccupationFamily
from vmc.families.fermions.mean_fields import STRENGTH
from vmc.families.pairs.family import PFAFFIAN
from vmc.families.schedule import PROJECTIONS, THERMALIZATION, ScheduledFamily
from vmc.operators.particles.quasiparticles import Vacuum, self_consistent_vacuum
from vmc.sampling.settings import Metropolis
from vmc.support.checks import DType
from vmc.support.errors import InputError

Parity = Literal["even", "odd"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BogoliubovFamily(ScheduledFamily):
    """The vacuum of Bogoliubov quasiparticles, as a Pfaffian. It needs no fixed number.

    parity: of the number of fermions. By default that of the mean field's ground state.
    dtype: of the parameters. By default they are complex only for a complex H.
    """

    parity: Parity | None = None
    dtype: DType | None = None

    kind = "bogoliubov"
    spaces = ("fermions",)
    holds_signs = has_threads = True

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        if hamiltonian.conserves_sz or hamiltonian.space.n_sites > MOST_SITES:
            return None
        if hamiltonian.is_quadratic:
            return Suggestion(cls(), "H is quadratic, so one Bogoliubov state is exact")
        reason = "H creates pairs, so the model is a Bogoliubov state"
        return None if is_quick(hamiltonian) else Suggestion(cls(), reason)

    @classmethod
    def entrants(cls, hamiltonian: Any) -> list[Entrant]:
        """An interaction can change which parity is the lower."""
        if not cls.suggest(hamiltonian) or hamiltonian.is_quadratic:
            return []
        return [Entrant(cls(parity=_parity(_vacuum(hamiltonian).of_other_parity())))]

    def phase_name(self, hamiltonian: Any) -> str:
        return f"an {self.parity} number of fermions"

    def with_defaults(self, need: Need) -> Self:
        hamiltonian = need.hamiltonian
        parity, dtype = self.parity or _parity(_vacuum(hamiltonian)), dtype_with_signs(hamiltonian)
        return self.filling(parity=parity, dtype=dtype, factors=(OccupationFamily(),))

    def network(self, hamiltonian: Any) -> BogoliubovState:
        if hamiltonian.space.numbers:
            raise InputError(
                "kind = 'bogoliubov' has no fixed number of fermions. Use kind = 'bcs' or 'slater'."
            )
        if hamiltonian.is_complex and not str(self.dtype).startswith("complex"):
            raise InputError(
                f"dtype = '{self.dtype}' cannot hold the phases of this H. Use 'complex64'."
            )
        return BogoliubovState(dtype=self.dtype)

    def first_parameters(self, beginning: Beginning) -> PyTree | None:
        if beginning.params is not None:
            return beginning.params
        vacuum, model = _vacuum(beginning.hamiltonian), beginning.network.networks[0].source
        vacuum = vacuum if _parity(vacuum) == self.parity else vacuum.of_other_parity()
        return beginning.holding(model, model.with_pairs(_pair_matrix(vacuum)))

    def starts_exact(self, hamiltonian: Any) -> bool:
        return hamiltonian.is_quadratic and self.parity == _parity(_vacuum(hamiltonian))

    def projections(self, hamiltonian: Any) -> list[list[str]]:
        return PROJECTIONS + WITHOUT_MOMENTUM

    def chains(self, hamiltonian: Any) -> Metropolis:
        return Metropolis(thermalization=THERMALIZATION)

    def own_cost(self, hamiltonian: Any) -> Cost:
        modes, weight = hamiltonian.space.n_sites, weight_of(self.dtype)
        solve = 1e-4 * modes**3 * weight * PFAFFIAN
        return Cost.of(sweep=15 + 3 * solve, image=8 + solve, parameters=2 * weight * modes**2)


def _vacuum(hamiltonian: Any) -> Vacuum:
    return self_consistent_vacuum(hamiltonian.mean_field, STRENGTH)


def _parity(vacuum: Vacuum) -> Parity:
    return "odd" if vacuum.is_odd else "even"


def _pair_matrix(vacuum: Vacuum) -> np.ndarray:
    """F of a `BogoliubovState`, whose spin up is an occupied mode.

    The modes that differ from a likely configuration pair by G. The others pair by a matrix whose
    Pfaffians are all 1, and the signs (−1)ⁱ undo the sorting of the modes into these two kinds.
    """
    occupied = vacuum.likely_occupations()
    modes = np.arange(len(occupied))
    # An odd count of modes gets a partner, which is always empty.
    is_empty = ~np.pad(occupied, (0, len(modes) % 2))
    same = 2 * np.arange(len(is_empty)) + is_empty
    amplitudes = vacuum.pair_amplitudes(occupied)
    matrix = np.zeros((2 * len(same),) * 2, amplitudes.dtype)
    matrix[np.ix_(same, same)] = np.sign(same - same[:, None])
    changed = same[modes] ^ 1
    matrix[np.ix_(changed, changed)] = -((-1) ** (modes + modes[:, None])) * amplitudes
    return matrix
