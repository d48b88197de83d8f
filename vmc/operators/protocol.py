"""What the engine needs of a Hamiltonian, and what follows from that alone."""

from typing import Annotated, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact
from pydantic import Field

from ansatz.core.wavefunction import Wavefunction
from samplers.mcmc.metropolis import Kernel
from vmc.spaces.protocol import Space
from vmc.support.checks import Positive
from vmc.support.errors import InputError

Mixture = Annotated[
    dict[str, Positive], Field(min_length=1), "shares, such as {exchange = 3, far_exchange = 1}"
]


MoveChoice = Literal["auto", "flip", "exchange", "far_exchange", "gaussian", "langevin"] | Mixture


class LocalEstimator(Protocol):
    """All that a step knows of an operator. It is a pytree, so that its couplings are traced.

    A class that inherits from this one need only define `__call__`, and is then not blurred.
    """

    def __call__(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> Inexact[Array, " samples"]:
        """(Hψ)(s) / ψ(s) for each configuration, or an unbiased estimate from its own key."""

    def blurred(self, configs: Array, uniform: Array, probability: Array) -> Array:
        """The configurations, each moved as H would move it if its `uniform` is below that."""
        return configs

    def with_crowding(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> tuple[Array, Float[Array, " samples"]]:
        """The local energies, and how many times more often than |ψ|² the blur draws each."""
        return self(psi, configs, keys), jnp.ones(len(configs), float)


class MarkovChain(NamedTuple):
    """A sweep that reaches a Hamiltonian's whole space, and the settings that it came to.

    can_temper: whether it may sample lower powers of |ψ| without being asked, and have replicas.
    """

    kernel: Kernel
    sweep_size: int
    step_size: float | None = None
    can_temper: bool = True


@runtime_checkable
class AnyHamiltonian(Protocol):
    """A Hermitian operator on a space: enough to train a state, and to measure its energy.

    Sign rules, symmetries, diagonalisation and observables need the spins of `vmc.Hamiltonian`.
    """

    @property
    def space(self) -> Space: ...

    @property
    def n_sites(self) -> int: ...

    @property
    def constant(self) -> float:
        """The part of H that the estimator leaves out, where it would cost digits."""

    @property
    def infinite_temperature_energy(self) -> float | None:
        """E∞ = Tr H / dim, or None if there is no such thing."""

    @property
    def energy_scale(self) -> float:
        """About the cost of disturbing one site. It sets the default learning rate."""

    @property
    def exact_energy(self) -> float | None:
        """The ground state's, if a closed form gives it."""

    @property
    def fingerprint(self) -> str:
        """A digest of any code of the user's that it runs, by which a resume notices an edit."""

    def scale_of(self, energy_less_constant: float) -> float:
        """The size of an energy, against which its excess over the ground state's is judged."""

    def estimator(self, terms: int | None = None) -> LocalEstimator:
        """The estimator of H less its constant: exact, or from this many random terms."""

    def markov_chain(
        self, moves: MoveChoice, sweep_size: int | None, step_size: float | None
    ) -> MarkovChain:
        """The chain for these settings of `vmc.Metropolis`, where None asks for a default."""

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
