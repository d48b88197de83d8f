"""The models on which the verdict is calibrated. Those of the fitted half fixed its rule.

VarBench's energies (Wu et al., Science 386, 296, 2024) are divided by 4, for spin matrices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from known_energies import dmrg, ising_ring, open_xy_chain

import vmc
from vmc import Hamiltonian, Sx, Sy, Sz, X, Y, Z
from vmc.lattices import chain, honeycomb, kagome, pyrochlore, shuriken, square, triangular
from vmc.models import (
    haldane_shastry,
    heisenberg,
    ising,
    j1j2,
    long_range_heisenberg,
    long_range_ising,
    oscillators,
    rotors,
    sutherland,
    xxz,
)
from vmc.operators.on_lattice import LatticeHamiltonian


class Case(NamedTuple):
    """known: the lowest energy, if no quick diagonalisation or closed form gives it.

    options: of `vmc.ground_state`. excited: whether the first excited state is wanted.
    half: "fitted" or "held out". By default the cases alternate between the two.
    """

    name: str
    hamiltonian: Any
    known: Callable[[Any], float] | float | None = None
    options: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    excited: bool = False
    half: str | None = None


def line(sites: int) -> Any:
    return chain(sites, periodic=False)


def uniform(seed: int, low: float, high: float, count: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(low, high, count)


def tilted(lattice: Any, h: float, along_z: float, J: float = 1.0) -> LatticeHamiltonian:
    return ising(lattice, h=h, J=J) - along_z * sum(map(Z, range(lattice.n_sites)))


def rydberg(lattice: Any, delta: float, radius: float, reach: float = 4) -> LatticeHamiltonian:
    def n(site: int) -> vmc.Operator:
        return (1 + Z(site)) / 2

    pairs = zip(*lattice.pairs(), strict=True)
    repulsion = sum((radius / r) ** 6 * n(i) @ n(j) for (i, j), r in pairs if r <= reach)
    drive = sum(X(site) / 2 - delta * n(site) for site in range(lattice.n_sites))
    return Hamiltonian(drive + repulsion, lattice)  # type: ignore[arg-type]


def glass(lattice: Any, h: float, seed: int) -> LatticeHamiltonian:
    couplings = zip(uniform(seed, -1, 1, len(lattice.bonds())), lattice.bonds(), strict=True)
    return ising(lattice, h=h, J=0) + sum(J * Z(i) @ Z(j) for J, (i, j) in couplings)


def random_exchange(sites: int, seed: int) -> LatticeHamiltonian:
    couplings = enumerate(uniform(seed, 0.2, 1, sites - 1))
    bonds = (J * s(i) @ s(i + 1) for i, J in couplings for s in (Sx, Sy, Sz))
    return Hamiltonian(sum(bonds, vmc.Operator()), line(sites))


def xy_case(name: str, fields: np.ndarray, along: np.ndarray, across: float, axes: Any) -> Case:
    first, second, third = axes
    operator = sum((-h * third(i) for i, h in enumerate(fields)), vmc.Operator())
    for i, J in enumerate(along):
        operator -= J * first(i) @ first(i + 1) + across * second(i) @ second(i + 1)
    known = open_xy_chain(fields, along, np.full(len(along), across))
    return Case(name, Hamiltonian(operator, line(len(fields))), known)


def kitaev_chain(sites: int) -> LatticeHamiltonian:
    bonds = ((Sx, Sy)[i % 2](i) @ (Sx, Sy)[i % 2]((i + 1) % sites) for i in range(sites))
    fields = (0.1 * (Sx(i) + Sy(i) + Sz(i)) for i in range(sites))
    return Hamiltonian(-sum(bonds, vmc.Operator()) - sum(fields), chain(sites))


def twisted(sites: int, D: float) -> LatticeHamiltonian:
    moriya = sum(Sx(i) @ Sy(j) - Sy(i) @ Sx(j) for i, j in chain(sites).bonds())
    return heisenberg(chain(sites), total_sz=0) + D * moriya


def cluster(sites: int, h: float) -> LatticeHamiltonian:
    terms = (Z(i) @ X((i + 1) % sites) @ Z((i + 2) % sites) + h * X(i) for i in range(sites))
    return Hamiltonian(-sum(terms, vmc.Operator()), chain(sites))


def anisotropic(sites: int, D: float) -> LatticeHamiltonian:
    return heisenberg(chain(sites), spin=1, total_sz=0) + D * sum(
        Sz(i) @ Sz(i) for i in range(sites)
    )


def wells(depth: float, tilt: float) -> vmc.ContinuousHamiltonian:
    return vmc.ContinuousHamiltonian(lambda x: ((x**2 - depth) ** 2 + tilt * x).sum(), 1)


def by_dmrg(*start: str) -> Callable[[Any], float]:
    return lambda hamiltonian: dmrg(hamiltonian, list(start))


NEEL = by_dmrg("up", "down")
UNPROJECTED = {"symmetry": vmc.Symmetry()}
ONE_FLOW = {"model": {"kind": "coupling_flow"}}

CASES = [
    Case("Ising ring 12, h 0.3", ising(chain(12), h=0.3)),
    Case("Ising ring 12, h 1", ising(chain(12), h=1)),
    Case("Ising ring 12, h 3", ising(chain(12), h=3)),
    Case("Ising 4x4, h 1.5", ising(square(4), h=1.5)),
    Case("Ising 4x4, h 3.044", ising(square(4), h=3.044)),
    Case("Ising triangular 3x4, J -1, h 1", ising(triangular([3, 4]), J=-1, h=1)),
    Case("Ising triangular 3x4, J -1, h 0.3", ising(triangular([3, 4]), J=-1, h=0.3)),
    Case("long-range Ising 12", long_range_ising(chain(12), h=2, alpha=1.5)),
    Case("long-range Ising 11, J -1", long_range_ising(line(11), h=0.5, alpha=1, J=-1)),
    Case("tilted Ising ring 12", tilted(chain(12), 0.7, 0.02)),
    Case("tilted Ising ring 12, J -1", tilted(chain(12), 0.5, 1.8, J=-1)),
    Case("spin glass 4x4, h 0.3", glass(square(4), 0.3, 1)),
    Case("spin glass 4x4, h 1", glass(square(4), 1, 2)),
    Case("Rydberg Z2, 11", rydberg(line(11), 2, 1.4)),
    Case("Rydberg Z3, 13", rydberg(line(13), 3, 2.3)),
    Case("Rydberg 3x4", rydberg(square([3, 4], False), 1.5, 1.2)),
    Case("Heisenberg ring 16", heisenberg(chain(16))),
    Case("Heisenberg chain 15", heisenberg(line(15))),
    Case("Heisenberg 4x4", heisenberg(square(4))),
    Case("Heisenberg honeycomb 3x3", heisenberg(honeycomb(3))),
    Case("spin-1 ring 8", heisenberg(chain(8), spin=1)),
    Case("spin-3/2 ring 6", heisenberg(chain(6), spin=1.5)),
    Case("spin-1 ring 8, D 1", anisotropic(8, 1)),
    Case("spin-1 ring 8, D -0.5", anisotropic(8, -0.5)),
    Case("XXZ ring 14, 3", xxz(chain(14), delta=3)),
    Case("XXZ ring 14, -0.7", xxz(chain(14), delta=-0.7)),
    Case("random exchange 14", random_exchange(14, 0)),
    Case("Heisenberg ring 14, Sz 3", heisenberg(chain(14), total_sz=3)),
    Case("J1-J2 ring 12, 0.3", j1j2(chain(12), J2=0.3), options=UNPROJECTED),
    Case("J1-J2 ring 12, 0.8", j1j2(chain(12), J2=0.8), options=UNPROJECTED),
    Case("J1-J2 4x4, 0.5", j1j2(square(4), J2=0.5), options=UNPROJECTED),
    Case("J1-J2 4x4, 0.6", j1j2(square(4), J2=0.6)),
    Case("triangular 3x4", heisenberg(triangular([3, 4]))),
    Case(
        "kagome 12", heisenberg(kagome(2, double_bonds=False)), options=UNPROJECTED, half="fitted"
    ),
    Case("long-range Heisenberg 12", long_range_heisenberg(chain(12), alpha=1.5)),
    Case("Dzyaloshinskii-Moriya ring 10", twisted(10, 0.6)),
    Case("Kitaev ring 10 in a field", kitaev_chain(10), options=UNPROJECTED),
    Case("cluster ring 10", cluster(10, 0.5), options=UNPROJECTED),
    Case("excited Ising ring 10", ising(chain(10), h=1.5), excited=True),
    Case("excited Heisenberg chain 9", heisenberg(line(9)), excited=True),
    Case("harmonic chain 4", oscillators(line(4)), options={"model": {"kind": "gaussian"}}),
    Case(
        "harmonic ring 6", oscillators(chain(6), omega=0.3), options={"model": {"kind": "gaussian"}}
    ),
    Case("quartic oscillator", oscillators(line(1), g=1), 0.80377065123),
    Case("two rotors", rotors(line(2))),
    Case("tilted double well", wells(4, 0.1), options=ONE_FLOW | {"seed": 1}),
    Case("even double well", wells(2.25, 0), options=ONE_FLOW),
    Case("shallow double well", wells(1.5, 0), options=ONE_FLOW),
    Case("Sutherland 3", sutherland(chain(3))),
    Case("Ising ring 32, h 0.5", ising(chain(32), h=0.5), ising_ring(32, 0.5)),
    Case("Ising ring 32, h 1", ising(chain(32), h=1), ising_ring(32, 1)),
    Case("Ising ring 48, h 1", ising(chain(48), h=1), ising_ring(48, 1)),
    Case("Ising ring 48, h 2", ising(chain(48), h=2), ising_ring(48, 2)),
    xy_case(
        "random Ising chain 32", uniform(0, 0.2, 1.5, 32), uniform(1, 0.2, 1.5, 31), 0, (Z, Y, X)
    ),
    xy_case("Ising chain 36, h 0.8", np.full(36, 0.8), np.ones(35), 0, (Z, Y, X)),
    xy_case("XY chain 32 in a field", np.full(32, 1.2), np.ones(31), 0.4, (X, Y, Z)),
    Case("XX chain 32", xxz(line(32), delta=0), np.cos(np.pi * np.arange(17, 33) / 33).sum()),
    Case("Heisenberg chain 40", heisenberg(line(40)), NEEL),
    Case("XXZ chain 32, 2", xxz(line(32), delta=2), NEEL),
    Case("Heisenberg 6x6, open", heisenberg(square(6, False)), -86.9071441699763 / 4),
    Case("Heisenberg 6x6", heisenberg(square(6)), -97.7575895972357 / 4),
    Case("Ising 6x6, h 3", ising(square(6), h=3), -115.23270730371848),
    Case("Heisenberg ladder 16x2", heisenberg(square([16, 2], False)), NEEL),
    Case("tilted Ising chain 40", tilted(line(40), 0.6, 0.01), by_dmrg("up")),
    Case("Rydberg Z3, 31", rydberg(line(31), 3, 2.3), by_dmrg("up", "down", "down")),
    Case("Rydberg Z2, 33", rydberg(line(33), 2, 1.4), NEEL),
    Case("spin-1 chain 32", heisenberg(line(32), spin=1), NEEL),
    Case(
        "Haldane-Shastry 32",
        haldane_shastry(chain(32)),
        -(np.pi**2) / 24 * (32 + 5 / 32),
        UNPROJECTED,
    ),
    Case("Majumdar-Ghosh 32", j1j2(chain(32), J2=0.5), -12.0, UNPROJECTED),
    Case("J1-J2 6x6, 0.5", j1j2(square(6), J2=0.5), -72.548590160286 / 4, UNPROJECTED),
    Case("triangular 6x6", heisenberg(triangular(6)), -80.6937689612426 / 4, UNPROJECTED),
    Case(
        "J1-J2 6x6, 0.3",
        j1j2(square(6), J2=0.3),
        -80.994163118435 / 4,
        {"model": {"kind": "symmetric_rbm"}},
    ),
    Case(
        "Heisenberg 6x8",
        heisenberg(square([6, 8])),
        -129.7894394912 / 4,
        {"model": {"kind": "symmetric_rbm"}},
    ),
]

# Clusters with many low levels, among which a state that learns its signs can settle on any.
FRUSTRATED = {
    "ring 11": heisenberg(chain(11)),
    "J1-J2 ring 10, 1.0": j1j2(chain(10), J2=1.0),
    "J1-J2 ring 14, 0.6": j1j2(chain(14), J2=0.6),
    "J1-J2 4x4, 0.7": j1j2(square(4), J2=0.7),
    "triangular 4x4": heisenberg(triangular(4)),
    "triangular 3x4, XXZ 2": xxz(triangular([3, 4]), delta=2),
    "spin-1 triangular 3x3, open": heisenberg(triangular(3, False), spin=1),
    "kagome 12, open": heisenberg(kagome(2, False)),
    "kagome 12, XXZ 0.3": xxz(kagome(2, double_bonds=False), delta=0.3),
    "shuriken 12, open": heisenberg(shuriken([2, 1], False)),
    "pyrochlore 16, open": heisenberg(pyrochlore([2, 2, 1], False)),
    "long-range Heisenberg 12, 0.5": long_range_heisenberg(chain(12), alpha=0.5),
}
CASES += [
    Case(name, hamiltonian, options=UNPROJECTED, half="held out")
    for name, hamiltonian in FRUSTRATED.items()
]
