"""The model that moves: the default's ladder of sizes, or a given one with phases."""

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
from vmc.support.checks import Count
from vmc.support.efforts import Effort
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.groups import Group, Sector
from vmc.symmetry.orbits import can_tabulate
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import FLIP, Symmetries, Symmetry

# The parameters of each size. An evolution takes the next when its residual asks for that.
BUDGETS: dict[Effort, list[int]] = {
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


class Ladder(NamedTuple):
    """Ever larger models with their first variables, if those are known, and their sector.

    layouts: of the default model's correlator states.
    """

    rungs: list[Bound]
    sector: Sector
    layouts: tuple[Layout, ...] = ()


def default_ladder(hamiltonian: LatticeHamiltonian, start: Start, budgets: list[int]) -> Ladder:
    """The start, held fixed, times a correlator state with the symmetries that both keep."""
    space, everything = hamiltonian.space, Symmetry.open_in(["momentum", "point_group", FLIP])
    whole = Symmetries(hamiltonian, [everything]).group
    asymmetry = start.asymmetry(whole, space)
    group = Group(space.n_sites, list(whole.elements[asymmetry < NEARLY_SYMMETRIC]))
    is_sharp = start.is_product and start.own_sz(space) is not None
    layouts = Clusters(hamiltonian, Images(group.permutations, group.flips)).ladder(
        budgets, is_sharp
    )

    sector, fixed = Sector.everything(whole), start.fixed_factor(space)
    if start.is_moving and fixed:
        moving = [_flat_correlator(layout) for layout in layouts]
        rungs = [
            Bound(Product(fixed.model, x.model), (fixed.variables, x.variables)) for x in moving
        ]
        return Ladder(rungs, sector, tuple(layouts))
    if can_tabulate(space):
        exact = np.flatnonzero(asymmetry < EXACTLY_SYMMETRIC)
        sector = _sector_of(start.state(space, soft=True), sector, exact, hamiltonian)
    return Ladder([_modulated(fixed, layout) for layout in layouts], sector, tuple(layouts))


def _flat_correlator(layout: Layout) -> Bound:
    pairs, tables = (
        np.zeros(layout.pair_count, complex),
        np.ones(len(layout.cluster_sizes), complex),
    )
    return Bound(Correlator(layout), {"params": {"pairs": pairs, "tables": tables}})


def _modulated(fixed: Bound | None, layout: Layout) -> Bound:
    moving = _flat_correlator(layout)
    if fixed is None:
        return moving
    return Bound(Modulated(fixed.model, moving.model), (fixed.variables, moving.variables))


def _sector_of(
    state: Bound, sector: Sector, kept: np.ndarray, hamiltonian: LatticeHamiltonian
) -> Sector:
    """The sector with the state's own eigenvalue under each of the `kept` elements."""
    group, configs = (
        sector.group,
        np.asarray(hamiltonian.space.random_configs(jax.random.key(0), 16)),
    )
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
    complex_twin = Bound(
        *widened(hamiltonian, *given, phases=True, biases=given.variables is not None)
    )
    if has_phases(hamiltonian, *complex_twin):
        return complex_twin
    images = Images.identity(hamiltonian.space.n_sites)
    phases = _flat_correlator(Clusters(hamiltonian, images).ladder(BUDGETS["quick"])[0])
    variables = given.variables
    if variables is None:
        variables = given.model.init(jax.random.key(0), hamiltonian.space.first_config()[None])
    return Bound(Product(given.model, phases.model), (variables, phases.variables))


def projected(hamiltonian: LatticeHamiltonian, given: Bound, symmetry: Symmetry | None) -> Ladder:
    """A ladder of this one model, in the sector that `symmetry` names."""
    symmetry = symmetry or Symmetry()
    if symmetry != symmetry.named:
        raise InputError(
            "An evolution stays in the sector of its start, so there is none to choose. Give the "
            "start's quantum numbers in place of 'auto'."
        )
    symmetries = Symmetries(hamiltonian, [symmetry])
    sector, projector = (
        symmetries.sector(symmetry),
        Projector(symmetries.group, hamiltonian.space, None),
    )
    if not symmetry.asked:
        return Ladder([given], sector)
    if unwrap(given.model).projection:
        raise InputError("The model is projected already. Leave out the symmetry.")
    if not projector.reaches(given.model, sector):
        raise symmetries.refusal(symmetry, "holds no part of this model")
    return Ladder([Bound(projector.project(given.model, sector), given.variables)], sector)
