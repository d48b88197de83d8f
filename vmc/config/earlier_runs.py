"""What a run takes from the one that `start_from` names."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vmc.config.hamiltonian import build_hamiltonian
from vmc.families.catalogue import FAMILIES
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.storage.checkpoint import Checkpoint, latest
from vmc.storage.folder import RunFolder
from vmc.support.errors import InputError
from vmc.support.tables import Table, overridden
from vmc.symmetry.sector_survey import SectorSurvey

Search = Callable[[LatticeHamiltonian], SectorSurvey]


class EarlierState(NamedTuple):
    """The keys of its model, its parameters, and any warnings. It is empty if it cannot serve."""

    keys: Table
    checkpoint: Checkpoint | None
    warnings: list[str]


def earlier_state(
    path: Path, hamiltonian: AnyHamiltonian, config: Table, search: Search
) -> EarlierState:
    """search: finds the sector of the new run, if that is left open."""
    try:
        checkpoint, damage = latest(RunFolder(path))
        earlier = RunFolder(path).required().config()
    except InputError as error:
        raise InputError(f"start_from: {error}") from None
    keys = earlier["ansatz"]
    for stage in earlier.get("stages", [])[: checkpoint.stage + 1]:
        keys = overridden(keys, stage.get("ansatz", {}))
    holds_signs = any(each.holds_signs for each in FAMILIES if each.kind == keys["kind"])
    if holds_signs and (misfit := _misfit(earlier, keys, hamiltonian, config, search)):
        warning = f"The run starts afresh, as the state of {path} {misfit}."
        return EarlierState({}, None, [warning])
    return EarlierState(_inherited(keys, hamiltonian, config), checkpoint.as_start(), damage)


def _misfit(
    earlier: Table, keys: Table, any_hamiltonian: AnyHamiltonian, config: Table, search: Search
) -> str | None:
    """Why a state with signs of its own is no start for this run, if it is none."""
    if "excited" in config:
        return "would have to be turned into another level"
    if not (hamiltonian := on_lattice(any_hamiltonian)):
        return None
    if hamiltonian.left_open:
        hamiltonian = hamiltonian.in_sector(search(hamiltonian).lowest)
    key = hamiltonian.sector_key
    if earlier["hamiltonian"].get(key, "any") != hamiltonian.sector_keys.get(key, "any"):
        return f"is bound to its own {key if key == 'total_sz' else f'number of {key}'}"
    interacts = isinstance(hamiltonian, ParticleHamiltonian) and not hamiltonian.is_quadratic
    if interacts and _is_made_for_free_fermions(earlier, keys):
        return "is made for free fermions, and these interact"
    return None


def _is_made_for_free_fermions(earlier: Table, keys: Table) -> bool:
    """They get a bare mean-field state, which no training makes good for an interaction."""
    if keys["kind"] in ("slater", "bogoliubov") and not keys.get("backflow"):
        with contextlib.suppress(InputError):  # Its Hamiltonian need not be at hand any more.
            before = build_hamiltonian(earlier).hamiltonian
            return isinstance(before, ParticleHamiltonian) and before.is_quadratic
    return False


def _inherited(ansatz: Table, hamiltonian: AnyHamiltonian, config: Table) -> Table:
    """Another run's keys, but for the savings that its own Hamiltonian allowed."""
    dropped = ["start_from", "chunk_size"]
    if ":" not in ansatz["kind"]:  # A built-in network chooses these for the new Hamiltonian.
        on_sites = on_lattice(hamiltonian)
        if (on_sites and not on_sites.is_even) or "excited" in config:
            dropped.append("bias")
        if ansatz.get("dtype") == "float32":
            dropped.append("dtype")
    return {key: value for key, value in ansatz.items() if key not in dropped}
