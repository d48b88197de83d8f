"""The lowest energy sector by sector, against the matrix of the whole space."""

import math

import pytest
from oracles import further, slow

import vmc
from vmc.exact import by_symmetry, diagonalization
from vmc.lattices import chain, honeycomb, kagome, square, triangular
from vmc.models import heisenberg, ising, j1j2, kitaev

pytestmark = pytest.mark.usefixtures("x64")
MODELS = {
    "a ring whose lowest state has momentum π": lambda: heisenberg(chain(10)),
    "an odd ring, with complex characters": lambda: heisenberg(chain(9)),
    "no conserved Sz": lambda: kitaev(honeycomb([2, 2]), K=-1, gamma=0.3, field=[0.1] * 3),
    "a complex H": lambda: heisenberg(chain(8).twisted(0.7), total_sz=1),
    "a point group with doublets": lambda: heisenberg(triangular([3, 3])),
    "kagome": lambda: heisenberg(kagome([2, 2])),
    "more than 16 spins": lambda: j1j2(square([[3, 3], [-3, 3]]), J2=0.6, total_sz=5),
    "open": lambda: ising(chain(9, periodic=False), h=0.8),
}


@pytest.mark.parametrize("name", [*list(MODELS)[:4], *(further(x) for x in list(MODELS)[4:])])
def test_the_lowest_of_all_sectors_is_the_ground_state(name):
    hamiltonian = MODELS[name]()
    assert by_symmetry.is_in_reach(hamiltonian)
    found = by_symmetry.lowest_energy(hamiltonian, vmc.Symmetry(), math.inf)
    plain = diagonalization.lowest_level(hamiltonian, vmc.Symmetry()).energy
    assert found == pytest.approx(plain, abs=1e-9)


@pytest.mark.parametrize("named", [{"momentum": 3}, slow({"momentum": 0, "spin_inversion": -1})])
def test_a_named_sector_has_its_own_energy(named, monkeypatch):
    hamiltonian, symmetry = j1j2(chain(10), J2=0.3, total_sz=0), vmc.Symmetry(**named)
    plain = diagonalization.exact_energy(hamiltonian, symmetry)
    monkeypatch.setattr(diagonalization, "PLAIN_ENTRIES", 0)
    monkeypatch.setattr(diagonalization, "lowest_level", None)
    assert diagonalization.exact_energy(hamiltonian, symmetry) == pytest.approx(plain, abs=1e-9)
    assert plain > diagonalization.exact_energy(hamiltonian, vmc.Symmetry()) + 0.1
