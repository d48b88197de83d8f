"""What the engine needs of a Hamiltonian, and what follows from that alone."""

from typing import Annotated, Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact
from pydantic import Field

from ansatz.core.wavefunction import Wavefunction
from samplers.mcmc.metropolis import Kernel
from vmc.lattices.lattice import Lattice
from vmc.spaces.protocol import Space
from vmc.support.checks import Positive
from vmc.support.errors import InputError
from vmc.support.tables import Table

Mixture = Annotated[
    dict[str, Positive], Field(min_length=1), "shares, such as {exchange = 3, far_exchange = 1}"
]


MoveChoice = Literal["auto", "flip", "exchange", "far_exchange", "gaussian", "langevin"] | Mixture
# What names a sector: a total Sᶻ, a number of particles, or the numbers with spin up and down.
Charge = float | tuple[int, int]


class LocalEstimator(Protocol):
    """All that a step knows of an operator. It is a pytree, so that its couplings are traced.

    A class that inherits from this one need only define `__call__`, and is then not blurred.
    """

    def __call__(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> Inexact[Array, " samples"]:
        """(Hψ)(s) / ψ(s) for each configuration, or an unbiased estimate from its own key."""

    def differentiable(self, psi: Wavefunction, configs: Array) -> Inexact[Array, " samples"]:
        """The same, in a form that has a gradient in the parameters."""
        return self(psi, configs)

    def blurred(self, configs: Array, uniform: Array, probability: Array) -> Array:
        """The configurations, each moved as H would move it if its `uniform` is below that."""
        return configs

    def with_oversampling(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> tuple[Array, Float[Array, " samples"]]:
        """The local energies, and how many times more often than |ψ|² the blur draws each."""
        return self(psi, configs, keys), jnp.ones(len(configs), float)

    def kinetic_and_roughness(self, psi: Wavefunction, configs: Array) -> tuple[Array, ...]:
        """For real coordinates, the kinetic energy and the checks that ψ is smooth."""
        return ()


class MarkovChain(NamedTuple):
    """A sweep that reaches a Hamiltonian's whole space, and the settings that it came to.

    can_temper: whether it may sample lower powers of |ψ| without being asked, and have replicas.
    """

    kernel: Kernel
    sweep_size: int
    step_size: float | None = None
    can_temper: bool = True


class AnyHamiltonian:
    """A Hermitian operator on a space: enough to train a state, and to measure its energy.

    Sign rules, symmetries, diagonalisation and observables need a `LatticeHamiltonian`.

    lattice: where its sites lie, if that is known.
    recipe: the tables [lattice] and [hamiltonian] that build it, if it has a name or a config.
    given_potential, fingerprint: any code of the user's that it runs, and a digest of that, by
        which a resume notices an edit.
    """

    space: Space
    lattice: Lattice | None = None
    recipe: Table | None = None
    given_potential: Any = None
    fingerprint = ""

    @property
    def n_sites(self) -> int:
        return self.space.n_sites

    @property
    def constant(self) -> float:
        """The part of H that the estimator leaves out, where it would cost digits."""
        return 0.0

    @property
    def infinite_temperature_energy(self) -> float | None:
        """E∞ = Tr H / dim, or None if there is no such thing."""
        return None

    @property
    def energy_scale(self) -> float:
        """About the cost of disturbing one site. It sets the default learning rate."""
        raise NotImplementedError

    @property
    def exact_energy(self) -> float | None:
        """The ground state's, if a closed form gives it."""
        return None

    @property
    def left_open(self) -> str | None:
        """What the user gave for a number that H conserves, if that names no one sector."""
        return None

    @property
    def sector(self) -> Charge | None:
        """That of its space, or None if no number is fixed."""
        return None

    @property
    def shares(self) -> list[int] | None:
        """The number of particles of each species, if there are several and all are fixed."""
        return None

    @property
    def sector_keys(self) -> Table:
        """Its sector, as the key of a config. It is empty if no number is fixed."""
        return {}

    @property
    def names_sz(self) -> bool:
        """Whether the user has fixed the total Sᶻ."""
        return False

    def measured_scale(self, energy_less_constant: float, configs: Any, weights: Any) -> float:
        """`scale_of`, where samples of the state are at hand."""
        return self.scale_of(energy_less_constant)

    def scale_of(self, energy_less_constant: float) -> float:
        """The size of an energy, against which its excess over the ground state's is judged."""
        return abs(energy_less_constant)

    def estimator(self, terms: int | None = None) -> LocalEstimator:
        """The estimator of H less its constant: exact, or from this many random terms."""
        raise NotImplementedError

    def markov_chain(
        self, moves: MoveChoice, sweep_size: int | None, step_size: float | None
    ) -> MarkovChain:
        """The chain for these settings of `vmc.Metropolis`, where None asks for a default."""
        raise NotImplementedError

    def check_whole(self) -> None:
        """Refuse what a further term could have mended, now that none will come."""

    def check_wavefunction(self, psi: Wavefunction, config: Array, is_drawn: bool) -> None:
        """Raise an `InputError` if the estimator would miss part of this ψ's energy."""


def local_estimator(hamiltonian: AnyHamiltonian, terms: int | None = None) -> LocalEstimator:
    """An estimator with its own copy of the couplings, so that no float32 copy is ever shared."""
    estimator = hamiltonian.estimator(terms)
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, estimator)


def v_score(hamiltonian: AnyHamiltonian, energy: float, variance: float) -> float | None:
    """The V-score, N · Var(H) / (E − E∞)², or None where that is not defined."""
    if hamiltonian.infinite_temperature_energy is None:
        return None
    squared_depth = (energy - hamiltonian.infinite_temperature_energy) ** 2
    return hamiltonian.n_sites * variance / squared_depth if squared_depth else None


def depth(hamiltonian: AnyHamiltonian, energy: float) -> float:
    """|E − E∞|, or the size of the energy if the Hamiltonian has no E∞."""
    if hamiltonian.infinite_temperature_energy is None:
        return hamiltonian.scale_of(energy - hamiltonian.constant)
    return abs(energy - hamiltonian.infinite_temperature_energy)


def too_many_terms(terms: int, available: int) -> InputError:
    return InputError(
        f"terms = {terms} is more than the Hamiltonian's {available} off-diagonal terms. Use "
        "fewer, or leave it out to use them all."
    )
