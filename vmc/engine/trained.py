"""A trained state that can be sampled, whether it comes from a result or from a folder."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ansatz.derivatives.batched import log_amplitudes
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.result import Result
from vmc.engine.step import State
from vmc.operators.on_lattice import LatticeHamiltonian, with_sites
from vmc.support.errors import InputError
from vmc.symmetry.groups import Sector
from vmc.symmetry.named_sector import NamedSector


@dataclasses.dataclass(frozen=True)
class Trained:
    """A state at the end of its training, or as far as that has come.

    result: None while the run is unfinished. notes: reasons to doubt that this is its end.
    is_excited: whether it was trained to stay above other states.
    named: the quantum numbers that the user asked for.
    seconds_per_energy: of one core for a local energy, if its family has a model of that cost.
    """

    stage: PreparedStage
    state: State
    sector: Sector
    result: Result | None = None
    name: str = "the result"
    notes: tuple[str, ...] = ()
    is_excited: bool = False
    folder: Path | None = None
    named: NamedSector = dataclasses.field(default_factory=NamedSector)
    seconds_per_energy: float | None = None

    @property
    def spin_hamiltonian(self) -> LatticeHamiltonian:
        return with_sites(self.stage.hamiltonian)

    def amplitudes(self, configs: np.ndarray) -> np.ndarray:
        """ψ at each configuration, scaled so that the largest has modulus 1."""
        configs = configs.astype(self.stage.hamiltonian.space.config_dtype)
        logs = np.asarray(log_amplitudes(jax.device_get(self.state.psi), configs), complex)
        logs = np.where(self.spin_hamiltonian.space.holds(configs), logs, -np.inf)
        return np.exp(logs - logs.real.max())

    @property
    def exact_energy(self) -> float | None:
        return self.result.exact_energy if self.result else None


def trained_state(result: Any) -> Trained:
    """The state behind what `ground_state` returned."""
    if not (isinstance(result, Result) and result._trained):
        raise InputError(
            f"A {type(result).__name__} is not a run. Pass what vmc.ground_state returned, or the "
            "path of a run's folder."
        )
    return dataclasses.replace(result._trained, result=result)


def same_sites(first: LatticeHamiltonian, second: LatticeHamiltonian) -> bool:
    ours, theirs = (
        (x.n_sites, x.space.n_sites, x.space.spin, x.space.kind) for x in (first, second)
    )
    if ours != theirs:
        return False
    if first.lattice is None or second.lattice is None:
        return True
    pairs = zip(first.lattice.pairs(), second.lattice.pairs(), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs)


def check_same_sites(first: Trained, second: Trained) -> None:
    ours, theirs = first.spin_hamiltonian, second.spin_hamiltonian
    if not same_sites(ours, theirs):
        raise InputError(
            f"{first.name} ({ours.space}) and {second.name} ({theirs.space}) are on different "
            "lattices. Use runs with the same lattice, boundaries and spin."
        )


def check_same_hamiltonian(hamiltonian: LatticeHamiltonian, other: Trained) -> None:
    theirs = other.spin_hamiltonian
    if not same_sites(hamiltonian, theirs):
        difference = "is on a different lattice"
    elif (
        theirs.space.has_particles
        and len({x.space.unconstrained().in_all_sectors() for x in (hamiltonian, theirs)}) > 1
    ):
        difference = "has other particles"
    elif len(theirs.space.charges) < len(hamiltonian.space.charges) and not hamiltonian.left_open:
        difference = "spans several sectors"
    elif hamiltonian.constraint_set.forms != theirs.constraint_set.forms:
        difference = (
            "has different constraints" + ", or other `species`" * theirs.space.has_particles
        )
    else:
        a, b = hamiltonian.expansion.coefficients, theirs.expansion.coefficients
        if a.keys() == b.keys() and np.allclose([*a.values()], [b[key] for key in a], 1e-9, 0):
            return
        difference = "has different couplings"
    raise InputError(f"{other.name} ({theirs.space}) {difference}. Use runs of one Hamiltonian.")
