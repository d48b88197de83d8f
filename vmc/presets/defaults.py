"""The network, the symmetry and the length of a run, from the structure of its Hamiltonian."""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from ansatz.core.wrappers import unwrap
from vmc.exact.diagonalization import is_quick
from vmc.exact.product_states import is_near_classical
from vmc.exact.wells import has_several_wells
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import Signs
from vmc.presets import tiling
from vmc.presets.networks import ANSATZE, FOR_COORDINATES, FOR_SPINS, Start
from vmc.sampling.settings import SampleCounts
from vmc.support.checks import pick, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for, section, take
from vmc.symmetry.orbits import can_tabulate
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

MOST_STEPS, FEWEST_STEPS = 1000, 300
# Images × sites, past which a default run does not project.
MOST_IMAGE_SITES = 12_000
# The hidden units that a projected step should evaluate for its Jacobian, and all steps together.
UNITS_PER_STEP = 500_000
UNITS_PER_RUN = 10**8


def symmetry(hamiltonian: AnyHamiltonian, signs: Signs) -> Symmetry:
    """For an RBM that must learn signs: the most symmetries that are affordable."""
    if signs.positive or not isinstance(hamiltonian, Hamiltonian):
        return Symmetry()
    if signs.excited and not is_quick(hamiltonian):  # Each sector then takes a trial.
        return Symmetry.open_in(["spin_inversion"])
    crystal, sites = hamiltonian.crystal, hamiltonian.n_sites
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


def _units(hamiltonian: AnyHamiltonian, images: int) -> int:
    """The hidden units behind a projected step's Jacobian, at one for each site."""
    configs = min(SampleCounts.samples * images, hamiltonian.space.dimension)
    return int(configs) * hamiltonian.n_sites


def steps(hamiltonian: AnyHamiltonian, images: int) -> int:
    if images == 1:
        return MOST_STEPS
    affordable = round(UNITS_PER_RUN // _units(hamiltonian, images), -2)
    return min(max(affordable, FEWEST_STEPS), MOST_STEPS)


def _flow_for(hamiltonian: ContinuousHamiltonian) -> str:
    if hamiltonian.space.period:
        return "ring_flow" if hamiltonian.contact_exponent else "circle_flow"
    return "wells_flow" if has_several_wells(hamiltonian) else "coupling_flow"


def _kind(hamiltonian: AnyHamiltonian, table: Table) -> str:
    """Take the name of a built-in network from a table."""
    if isinstance(hamiltonian, Hamiltonian):
        kind, factories = take(table, "kind", "rbm"), FOR_SPINS
    elif isinstance(hamiltonian, ContinuousHamiltonian):
        kind, factories = take(table, "kind") or _flow_for(hamiltonian), FOR_COORDINATES
    else:
        raise InputError(f"No built-in network fits {hamiltonian.space}. Pass a model of your own.")
    names = [factory.__name__ for factory in factories]
    return pick("kind =", kind, [*names, "your_module:YourClass"])


def is_rbm(hamiltonian: AnyHamiltonian, table: Mapping[str, Any]) -> bool:
    with section({"ansatz": dict(table)}, "ansatz") as copy:
        return _kind(hamiltonian, copy) == "rbm"


def build(
    hamiltonian: AnyHamiltonian, signs: Signs, images: int, table: Table
) -> tuple[Any, Table]:
    """The model that a table describes, and the table in full. `images`: of its projection."""
    kind = _kind(hamiltonian, table)
    others = ["kind", "sign_rule", "chunk_size", "start_from"]
    arguments = arguments_for(ANSATZE[kind], table, ["hamiltonian", "signs"], others)
    spins = cast(Hamiltonian, hamiltonian)  # For these two kinds, `_kind` has seen to that.
    if kind == "rbm":
        arguments.setdefault("alpha", _hidden_units_per_site(spins, images))
        arguments["start"] = validate("start", arguments["start"], Start)
        if arguments["start"] == "auto":
            near_classical = not signs.excited and is_near_classical(spins)
            arguments["start"] = "product" if near_classical else "random"
    if kind == "transformer":
        arguments.setdefault("patch", tiling.default_patch(spins))
    model = ANSATZE[kind](hamiltonian, signs, **arguments)
    keys = list(inspect.signature(ANSATZE[kind]).parameters)[2:]
    return model, {"kind": kind, **{key: getattr(model, key, arguments.get(key)) for key in keys}}


def _hidden_units_per_site(hamiltonian: Hamiltonian, images: int) -> float:
    """More where they cost little: 2 to 8 for each feature of a site, or fewer if projected."""
    per_feature = min(max(160 // hamiltonian.n_sites, 2), 8)
    if images > 1:
        affordable = max(UNITS_PER_STEP // _units(hamiltonian, images), 1)
        per_feature = min(per_feature, affordable)
    return float(per_feature * (hamiltonian.space.levels - 1))


def fixes_momentum(hamiltonian: Hamiltonian, model: Any) -> bool:
    """Whether a built-in network is invariant under some translation."""
    network, _, projection = unwrap(model)
    keeps, crystal = network.capability("is_invariant"), hamiltonian.crystal
    if projection or not (keeps and crystal):
        return False
    shifts = np.unique(crystal.cells * crystal.periodic, axis=0)
    return any(keeps(crystal.translation(shift), False) for shift in shifts if shift.any())
