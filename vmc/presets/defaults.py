"""The size, the symmetry and the length of a default RBM run."""

from typing import Any

import numpy as np

from ansatz.core.wrappers import unwrap
from vmc.exact.diagonalization import is_quick
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import Signs
from vmc.sampling.settings import SampleCounts
from vmc.symmetry.orbits import can_tabulate
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

MOST_STEPS, FEWEST_STEPS = 1000, 300
# A polarised or an empty state leaves nothing to learn. These only fill the log.
STEPS_FOR_ONE_STATE = 10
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
    crystal, sites = hamiltonian.crystal, hamiltonian.space.n_sites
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
    return int(configs) * hamiltonian.space.n_sites


def steps(hamiltonian: AnyHamiltonian, images: int) -> int:
    if hamiltonian.space.dimension == 1:
        return STEPS_FOR_ONE_STATE
    if images == 1:
        return MOST_STEPS
    affordable = round(UNITS_PER_RUN // _units(hamiltonian, images), -2)
    return min(max(affordable, FEWEST_STEPS), MOST_STEPS)


def hidden_units_per_site(hamiltonian: Hamiltonian, images: int) -> float:
    """More where they cost little: 2 to 8 for each feature of a site, or fewer if projected."""
    per_feature = min(max(160 // hamiltonian.space.n_sites, 2), 8)
    if images > 1:
        affordable = max(UNITS_PER_STEP // _units(hamiltonian, images), 1)
        per_feature = min(per_feature, affordable)
    return float(per_feature * (hamiltonian.space.levels - 1))


def fixes_momentum(hamiltonian: Hamiltonian, model: Any) -> bool:
    """Whether a built-in network is invariant under some translation."""
    network, _, projection = unwrap(model)
    if projection or not (crystal := hamiltonian.crystal):
        return False
    shifts = np.unique(crystal.cells * crystal.periodic, axis=0)
    return any(network.eigenvalue(crystal.translation(s), False) for s in shifts if s.any())
