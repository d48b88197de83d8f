"""The model that moves: the default in ever larger sizes, or a given one with phases."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from pydantic import Field

from ansatz.core.product import Modulated, Product
from ansatz.core.wrappers import unwrap
from ansatz.networks.correlators.layout import Images, Layout
from ansatz.networks.correlators.state import Correlator
from vmc.engine.model_checks import traced_psi
from vmc.evolution.states.clusters import Clusters
from vmc.evolution.states.starts import EXACTLY_SYMMETRIC, NEARLY_SYMMETRIC, Bound, Start
from vmc.families.catalogue import built
from vmc.families.widening import widened
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.spaces.spins import SpinSpace
from vmc.support.checks import Count
from vmc.support.efforts import Level
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.groups import Group, Sector
from vmc.symmetry.orbits import can_tabulate
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import FLIP, Symmetries, Symmetry

# The parameters of each size. An evolution takes the next when its residual asks for that.
BUDGETS: dict[Level, list[int]] = {
    "quick": [180],
    "normal": [180, 720, 1600],
    "high": [180, 720, 1600, 5000],
}
Sizes = Annotated[list[Count], Field(min_length=1), "a list of them, such as [200, 800]"]
COMPLEX = {"float32": "complex64", "float64": "complex128"}
NO_PHASES = (
    "{} has no phases that its parameters can change, so it cannot move in real time. Let it "
    "return a complex log ψ, as from complex weights or a second output times 1j. {}"
)


class ModelSchedule(NamedTuple):
    """Ever larger models with their first variables, if those are known, and their sector.

    table: their keys, as [ansatz] holds them.
    layouts: of the default model's correlator states.
    needs_fit: whether the first model has yet to be fitted to the start.
    """

    stages: list[Bound]
    sector: Sector
    table: Table
    layouts: tuple[Layout, ...] = ()
    needs_fit: bool = False


def default_schedule(
    hamiltonian: LatticeHamiltonian, start: Start, budgets: list[int], table: Table
) -> ModelSchedule:
    """The start, held fixed, times a correlator state with the symmetries that both keep."""
    space, everything = hamiltonian.space, Symmetry.open_in(["momentum", "point_group", FLIP])
    whole = Symmetries(hamiltonian, [everything]).group
    asymmetry = start.asymmetry(whole, space)
    group = Group(space.n_sites, list(whole.elements[asymmetry < NEARLY_SYMMETRIC]))
    is_sharp = start.is_product and start.own_sz(space) is not None
    clusters = Clusters(hamiltonian, Images(group.permutations, group.flips))
    layouts = clusters.layouts(budgets, is_sharp)

    sector, stages = Sector.everything(whole), list(map(_flat_correlator, layouts))
    if fixed := start.fixed_factor(space):
        stages = [_times(fixed, x, Product if start.is_moving else Modulated) for x in stages]
    if can_tabulate(space) and not start.is_moving:
        exact = np.flatnonzero(asymmetry < EXACTLY_SYMMETRIC)
        sector = _sector_of(start.state(space, soft=True), sector, exact, space)
    return ModelSchedule(stages, sector, table, tuple(layouts))


def _flat_correlator(layout: Layout) -> Bound:
    pairs = np.zeros(layout.pair_count, complex)
    tables = np.ones(len(layout.cluster_sizes), complex)
    return Bound(Correlator(layout), {"params": {"pairs": pairs, "tables": tables}})


def _times(first: Bound, second: Bound, kind: type[Product]) -> Bound:
    return Bound(kind(first.model, second.model), (first.variables, second.variables))


def _sector_of(state: Bound, sector: Sector, kept: np.ndarray, space: SpinSpace) -> Sector:
    """The sector with the state's own eigenvalue under each of the `kept` elements."""
    group, configs = sector.group, np.asarray(space.random_configs(jax.random.key(0), 16))
    images = [group.images(element, configs) for element in kept]
    logs = state.logs(np.concatenate(images)).reshape(len(kept), -1)
    logs = logs + 1j * np.array([group.angles(*each) for each in zip(kept, images, strict=True)])
    logs = logs[:, logs[0].real.argmax()]
    for element, log_ratio in zip(kept, logs - logs[0], strict=True):
        if np.isnan(sector.turns[element]):
            order = group.order(element)
            turn = round(-log_ratio.imag / (2 * np.pi) * order) / order
            sector = sector.extended(element, turn % 1) or sector
    return sector


def built_with_phases(
    hamiltonian: LatticeHamiltonian, keys: Mapping[str, Any]
) -> tuple[Any, Table]:
    """The built-in model of these keys, which is complex whatever they say."""

    def with_phases(table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        changes: dict[str, Any] = (
            {"phase": True} if "phase" in table else {"dtype": COMPLEX.get(table["dtype"])}
        )
        changes |= {"factors": list(map(with_phases, table.get("factors", [])))}
        return table | {key: value for key, value in changes.items() if value}

    model, table = built(hamiltonian, keys)
    has_own_factors = not unwrap(model).network.is_built_in
    return (model, table) if has_own_factors else built(hamiltonian, with_phases(table))


def has_phases(hamiltonian: LatticeHamiltonian, model: Any, params: PyTree | None) -> bool:
    configs = jax.ShapeDtypeStruct((1, hamiltonian.space.n_sites), hamiltonian.space.config_dtype)
    psi = traced_psi(hamiltonian, model, params, None).without_projection()
    factors = [factor.without_projection() for factor in psi.factors or [psi]]
    return not all(factor.has_real_amplitudes(configs) for factor in factors)


def with_phases(hamiltonian: LatticeHamiltonian, given: Bound) -> Bound:
    """The same state, able to change its phases. A model of the user's must be so already."""
    if has_phases(hamiltonian, *given):
        return given
    if not unwrap(given.model).network.is_built_in:
        cure = "Or leave the model out, for the default."
        raise InputError(NO_PHASES.format(unwrap(given.model).network.name, cure))
    # A ground state that is even under s → −s has done without biases.
    is_trained = given.variables is not None
    complex_twin = Bound(*widened(hamiltonian, *given, phases=True, biases=is_trained))
    if has_phases(hamiltonian, *complex_twin):
        return complex_twin
    images = Images.identity(hamiltonian.space.n_sites)
    phases = _flat_correlator(Clusters(hamiltonian, images).layouts(BUDGETS["quick"])[0])
    variables = given.variables
    if variables is None:
        variables = given.model.init(jax.random.key(0), hamiltonian.space.first_config()[None])
    return _times(Bound(given.model, variables), phases, Product)


def projected(
    hamiltonian: LatticeHamiltonian, given: Bound, symmetry: Symmetry | None
) -> tuple[Bound, Sector]:
    """The model in the sector that `symmetry` names, and that sector."""
    symmetry = symmetry or Symmetry()
    if symmetry != symmetry.named:
        raise InputError(
            "An evolution stays in the sector of its start, so there is none to choose. Give the "
            "start's quantum numbers in place of 'auto'."
        )
    symmetries = Symmetries(hamiltonian, [symmetry])
    sector = symmetries.sector(symmetry)
    if not symmetry.asked:
        return given, sector
    if unwrap(given.model).projection:
        raise InputError("The model is projected already. Leave out the symmetry.")
    projector = Projector(symmetries, None)
    if not projector.reaches(given.model, sector):
        raise symmetries.refusal(symmetry, "holds no part of this model")
    return Bound(projector.project(given.model, sector), given.variables), sector
