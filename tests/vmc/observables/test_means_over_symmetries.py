"""Means over the group of H, against a dense density matrix that is averaged by hand.

Each case lists generators of its group. A random state breaks all of them, so a symmetry that the
search misses, or one that it invents, changes the values.
"""

import functools
import itertools

import numpy as np
import pytest
from fock import fock_matrix
from oracles import basis, embed, further, kron_matrix, slow, thorough
from scipy.linalg import expm, logm

import vmc
from vmc import Sm, Sp, Sx, Sy, Symmetry, Sz, b, bdag, c, cdag, models, n
from vmc.lattices import chain, honeycomb, square, triangular
from vmc.observables.averaging import Averaged
from vmc.observables.drawing import summed_draw
from vmc.observables.energies import Energy
from vmc.observables.functions import OwnFunction
from vmc.observables.measuring import estimated, sums_of
from vmc.observables.probes import GROUPS, PARTICLE_GROUPS
from vmc.observables.spins import OwnOperator
from vmc.symmetry.group_search import GroupSearch
from vmc.symmetry.named_sector import NamedSector

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::vmc.ModelWarning", "ignore::UserWarning"),
]
SPINS = Sx, Sy, Sz
X, Y, Z = np.eye(3)
SIGMAS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


class Spins:
    """Dense operators on all configurations. A symmetry is a matrix, and whether it conjugates."""

    def __init__(self, hamiltonian):
        self.n, self.levels = hamiltonian.n_sites, np.array(hamiltonian.space.site_levels)
        self.configs = basis(self.n, self.levels)

    def matrix(self, operator):
        return kron_matrix(operator, self.n, self.levels)

    def __call__(self, sites=None, turn=0 * Z, conjugates=False):
        along = sum(
            x * embed(f"S{a}", i, self.n, self.levels)
            for x, a in zip(turn, "xyz", strict=True)
            for i in range(self.n)
        )
        moved = self.configs[:, slice(None) if sites is None else list(sites)]
        return (self.configs[:, None] == moved).all(axis=-1) @ expm(-1j * along), conjugates


class Particles:
    """The same at a fixed total number, from what a symmetry does to one particle."""

    def __init__(self, hamiltonian):
        key = "electrons" if "electrons" in hamiltonian.space_keys else "particles"
        self.space = hamiltonian.replaced(**{key: sum(hamiltonian.space.numbers)}).space
        self.n, self.configs = hamiltonian.n_sites, fock_matrix(n(0), self.space)[1]

    def matrix(self, operator):
        return fock_matrix(operator, self.space)[0]

    def __call__(self, sites=None, turn=0 * Z, conjugates=False, angles=0):
        one = np.eye(self.n)[:, slice(None) if sites is None else list(sites)]
        one, adds = one * np.exp(1j * np.array(angles)), cdag if self.space.is_fermionic else bdag
        modes = [adds(i) for i in range(self.n)]
        if self.space.modes_per_site == 2:
            one = np.kron(one, expm(-0.5j * np.tensordot(turn, SIGMAS, 1)))
            modes = [cdag(i, spin) for i in range(self.n) for spin in ("up", "down")]
        logs = logm(one * np.exp(0.1j))  # Away from the branch cut.
        pairs = itertools.product(enumerate(modes), repeat=2)
        generator = sum(complex(logs[i, j]) * x @ y.dagger() for (i, x), (j, y) in pairs)
        return expm(self.matrix(generator)), conjugates


def averaged(rho, symmetries):
    for _ in range(400):
        before = rho
        for matrix, conjugates in symmetries:
            rho = (rho + matrix @ (rho.conj() if conjugates else rho) @ matrix.conj().T) / 2
        if abs(rho - before).max() < 1e-14:
            return rho
    raise AssertionError("The mean has not converged.")


def ring(count, step=1):
    return np.roll(range(count), step)


def mirror(count):
    return -np.arange(count) % count


def on_ring(count, bond):
    return sum(bond(i, (i + 1) % count) for i in range(count))


def dihedral(g):
    return [g(ring(g.n)), g(mirror(g.n))]


def isotropic(g):
    return [g(turn=2 * Z), g(turn=2 * X), g(conjugates=True)]


def field(vector, count):
    return sum(x * s(i) for x, s in zip(vector, SPINS, strict=True) for i in range(count))


def any_sz(operator, count, **keys):
    return vmc.Hamiltonian(operator, chain(count), total_sz="any", **keys)


def heisenberg(count, **keys):
    return models.heisenberg(chain(count), **{"total_sz": count % 2 / 2} | keys)


def twisted(g, angle):
    """The translation and the conjugating mirror, of a ring whose last hop carries the angle."""
    laps = np.eye(g.n)
    return [g(ring(g.n, -1), angles=-angle * laps[-1]), g(range(g.n)[::-1], conjugates=True)]


def spin_orbit():
    """A step along the ring is a symmetry only with a third of a turn about (1, 1, 1)."""
    spins = list(itertools.product(enumerate(("up", "down")), repeat=2))
    hops = sum(
        (0.7j * SIGMAS[i] - np.eye(2))[p, q] * cdag(i, s) @ c((i + 1) % 3, t)
        for i in range(3)
        for (p, s), (q, t) in spins
    )
    return vmc.ParticleHamiltonian(hops + hops.dagger(), chain(3), electrons=2)


TILTED = np.array([0.6, 0.3, 0.2])
THIRD = 2 * np.pi / 3 * np.ones(3) / 3**0.5
# Each has a Hamiltonian, the generators of its group, and what was named.
CASES = {
    "singlet or multiplet": (lambda: heisenberg(4), lambda g: dihedral(g) + isotropic(g)),
    "spin 1": (lambda: heisenberg(3, spin=1, total_sz=1), lambda g: dihedral(g) + isotropic(g)),
    "mixed spins": (
        lambda: heisenberg(4, spin=[0.5, 1], total_sz=1),
        lambda g: [g(ring(4, 2)), g(mirror(4)), *isotropic(g)],
    ),
    "named Sz": (
        lambda: heisenberg(6, total_sz=1),
        lambda g: [*dihedral(g), g(turn=2 * Z), g(conjugates=True)],
        NamedSector(has_sz=True),
    ),
    "named momentum": (
        lambda: heisenberg(6),
        lambda g: [g(ring(6)), g(mirror(6), conjugates=True), *isotropic(g)[:2]],
        NamedSector(Symmetry(momentum=1)),
    ),
    "Ising": (
        lambda: models.ising(chain(4), h=1),
        lambda g: [*dihedral(g), g(turn=np.pi * X), g(conjugates=True)],
    ),
    "field along y": (
        lambda: any_sz(heisenberg(4).operator + field(Y, 4), 4),
        lambda g: [*dihedral(g), g(turn=2.5 * Y), g(turn=np.pi * X, conjugates=True)],
    ),
    "tilted field": (
        lambda: any_sz(heisenberg(4).operator + field(TILTED, 4), 4),
        # The second is time reversal, and a half turn about an axis across the field.
        lambda g: [
            *dihedral(g),
            g(turn=3.6 * TILTED),
            (g(turn=np.pi * np.array([1, -2, 0]) / 5**0.5)[0] @ g(turn=np.pi * Y)[0], True),
        ],
    ),
    "staggered field": (
        lambda: heisenberg(4) + sum((-1) ** i * Sz(i) for i in range(4)),
        lambda g: [g(ring(4), np.pi * X), g(mirror(4)), g(turn=2 * Z), g(conjugates=True)],
    ),
    "compass": (
        lambda: any_sz(Sx(0) @ Sx(1) + Sz(1) @ Sz(2) + Sx(2) @ Sx(3) + Sz(3) @ Sz(0), 4),
        lambda g: [
            g(ring(4), np.pi / 2 * Y),
            g([1, 0, 3, 2]),
            *(g(turn=np.pi * axis) for axis in (X, Z)),
            g(conjugates=True),
        ],
    ),
    "blockade": (
        lambda: any_sz(field(X, 5), 5).constrained(
            vmc.Constraint([n(i) @ n((i + 1) % 5) for i in range(5)], equals=0)
        ),
        lambda g: [*dihedral(g), g(conjugates=True)],
    ),
    "Hubbard": (
        lambda: models.hubbard(chain(4), U=2, electrons=[2, 1]),
        lambda g: dihedral(g) + isotropic(g),
    ),
    "twisted Hubbard": (
        lambda: models.hubbard(chain(3).twisted(0.7), U=-3, electrons=[2, 1]),
        lambda g: twisted(g, 0.7) + isotropic(g)[:2],
    ),
    "antiperiodic fermions": (
        lambda: models.t_v(chain(5).twisted("pi"), V=1, particles=2),
        lambda g: [*twisted(g, np.pi), g(conjugates=True)],
    ),
    "twisted bosons": (
        lambda: models.bose_hubbard(chain(4).twisted(1.0), U=2, particles=2, max_occupation=2),
        lambda g: twisted(g, 1.0),
    ),
    "spin-orbit": (
        spin_orbit,
        lambda g: [
            g(ring(3, -1), THIRD),
            g([1, 0, 2], np.pi * (Y - Z) / 2**0.5),
            g(turn=np.pi * Y, conjugates=True),
        ],
    ),
}


class Case:
    """A random state, its probes, and the dense mean of its density matrix."""

    def __init__(self, name):
        build, generators, *named = CASES[name]
        self.hamiltonian = hamiltonian = build()
        self.space = space = hamiltonian.space
        self.is_of_particles = isinstance(hamiltonian, vmc.ParticleHamiltonian)
        self.dense = dense = (Particles if self.is_of_particles else Spins)(hamiltonian)
        inside, rng = space.holds(dense.configs), np.random.default_rng(1)
        # With a node, as states of a symmetry sector have.
        vector = (rng.normal(size=(len(inside), 2)) @ [1, 1j]) * inside
        vector[np.flatnonzero(inside)[1]] = 0
        vector /= np.linalg.norm(vector)
        symmetries, matrix = generators(dense), dense.matrix(hamiltonian.operator)
        np.testing.assert_allclose(averaged(matrix, symmetries), matrix, atol=1e-10)
        self.rho = averaged(np.outer(vector, vector.conj()), symmetries)
        self.draw = summed_draw(space, dense.configs[inside], vector[inside], 0 * vector[inside])
        self.group = group = GroupSearch(hamiltonian, *named or [NamedSector()]).group()

        self.has_spin = not self.is_of_particles or space.modes_per_site == 2
        kinds = (GROUPS if self.has_spin else {}) | (
            PARTICLE_GROUPS if self.is_of_particles else {}
        )
        if not self.is_of_particles:
            self.own = Sp(0) @ Sm(2) @ Sz(1) + 0.3j * n(1) @ Sx(2) + Sy(0) @ Sy(0) + n(0) @ n(2)
        elif self.has_spin:
            self.own = cdag(0, "up") @ c(2, "up") @ n(1, "down") + cdag(1) @ c(0) @ Sz(2)
        else:
            self.own = (cdag(0) @ c(2) if space.is_fermionic else bdag(0) @ b(2)) @ n(1)
        probes = [kind(hamiltonian, group) for kind in kinds.values()]
        probes.append(OwnOperator("own", self.own, space, group))
        probes.append(OwnFunction("function", lambda x: x[0] + x[1] * x[2], space, group))
        self.about = {key: x for probe in probes for key, x in probe.about.items()}
        self.probes = [Energy(), *(Averaged(probe, group) for probe in probes)]

    def mean(self, matrix):
        return np.einsum("ij,...ji->...", self.rho, matrix)

    @functools.cached_property
    def expected(self):
        matrix, sites = self.dense.matrix, range(self.dense.n)
        want = {"own": self.mean(matrix(self.own))}
        if self.group.keeps_z:
            x = self.dense.configs.T
            want["function"] = self.mean(np.diag(x[0] + x[1] * x[2]))
        if self.has_spin:
            want |= self.of_spins(np.array([[matrix(s(i)) for i in sites] for s in SPINS]))
        return want | (self.of_particles(matrix, sites) if self.is_of_particles else {})

    def of_spins(self, spins):
        want, count = {}, self.dense.n
        for axis, own in zip("xyz", spins, strict=True):
            want[f"s{axis}"], want[f"s{axis}s{axis}"] = (
                self.mean(own),
                self.mean(own[:, None] @ own),
            )
        patterns = {"": np.ones(count), "staggered_": (-1) ** np.arange(count)}
        for prefix, signs in list(patterns.items())[: 2 - count % 2]:
            square = np.linalg.matrix_power(np.tensordot(signs, spins[2], 1) / count, 2)
            want[prefix + "mz2"] = second = self.mean(square)
            if abs(second) > 1e-12:
                want[prefix + "binder"] = 1 - self.mean(square @ square) / (3 * second**2)
        bonds = [
            (spins[:, i] @ spins[:, j]).sum(axis=0) for i, j in self.hamiltonian.lattice.bonds()
        ]
        triples = [
            sum(
                spins[a, i]
                @ (spins[a - 2, j] @ spins[a - 1, k] - spins[a - 1, j] @ spins[a - 2, k])
                for a in range(3)
            )
            for i, j, k in self.about["triangles"]
        ]
        names = ("bond_ss", "dimer"), ("chirality", "chirality_correlation")
        for (single, pair), each in zip(names, map(np.array, (bonds, triples)), strict=True):
            want[single] = self.mean(each)
            want[pair] = self.mean(each[0] @ each).real - want[single][0] * want[single]
        return want

    def of_particles(self, matrix, sites):
        numbers, lattice = np.array([matrix(n(i)) for i in sites]), self.hamiltonian.lattice
        want = {"density": self.mean(numbers), "nn": self.mean(numbers[:, None] @ numbers)}
        kinds = {"": c if self.space.is_fermionic else b}
        if self.has_spin:
            kinds = {f"_{spin}": functools.partial(c, spin=spin) for spin in ("up", "down")}
        for end, removes in kinds.items():
            hops = [[matrix(removes(i).dagger() @ removes(j)) for j in sites] for i in sites]
            want[f"one_body{end}"] = self.mean(np.array(hops))

        def pair(i, j):
            across = np.exp(1j * lattice.twist[0]) if j < i and lattice.twist is not None else 1
            if self.has_spin:
                return across * (c(j, "down") @ c(i, "up") - c(j, "up") @ c(i, "down")) / 2**0.5
            return across * kinds[""](j) @ kinds[""](i)

        pairs = [pair(i, j) for i, j in lattice.bonds().tolist()]
        return want | {
            "pair_bond": self.mean(np.array([matrix(x.dagger() @ pairs[0]) for x in pairs]))
        }


case_of = functools.cache(Case)
QUICK = ["singlet or multiplet"]
THOROUGH = ["twisted Hubbard", "compass"]


def marked(name):
    return name if name in QUICK else further(name) if name in THOROUGH else slow(name)


@pytest.mark.parametrize("name", [*map(marked, CASES)])
def test_each_observable_is_that_of_the_averaged_density_matrix(name):
    case = case_of(name)
    found = estimated(case.probes, sums_of(case.probes, case.draw))
    for key, value in case.expected.items():
        np.testing.assert_allclose(found[key][0], value, atol=1e-9, err_msg=key)
    assert abs(found["own"][0] - found["own:own"][0]) > 1e-3
    assert ("own:function" in found) == case.group.keeps_z


@thorough
@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in CASES])
def test_sampled_means_match_within_their_errors(name):
    case, rng, sums = case_of(name), np.random.default_rng(0), []
    for number in range(8):
        configs = case.draw.configs[rng.choice(len(case.draw.weights), 2048, p=case.draw.weights)]
        ones = np.ones(len(configs))
        draw = case.draw._replace(configs=configs, weights=ones, energies=ones, is_sum=False)
        sums.append(sums_of(case.probes, draw._replace(number=number)))
    found = estimated(case.probes, {key: sum(x[key] for x in sums) for key in sums[0]})
    for key, value in case.expected.items():
        mean, error = found[key]
        assert (abs(mean - value) <= 4.5 * error + 1e-9).all(), key  # Of some 100 numbers.
        # A Binder ratio is large where the order that it divides by all but vanishes.
        is_large = key.endswith("binder") and abs(value) > 1
        assert error.max() < (0.2 * abs(value) if is_large else 0.04), key


def flux(lattice, per_plaquette):
    """Hops in the Landau gauge, which translations keep only with phases."""
    x, y = lattice.positions.T
    hops = sum(
        np.exp(1j * per_plaquette * x[i] * (y[i] != y[j])) * cdag(i) @ c(j)
        for i, j in lattice.bonds().tolist()
    )
    return vmc.ParticleHamiltonian(hops + hops.dagger(), lattice, particles=2)


def pairing():
    hops = on_ring(6, lambda i, j: cdag(i) @ c(j) + 0.5 * cdag(i) @ cdag(j))
    return vmc.ParticleHamiltonian(hops + hops.dagger(), chain(6), particles="any")


@pytest.mark.parametrize(
    ("build", "named", "axes", "size"),
    [
        (lambda: models.heisenberg(square(4)), None, 3, 16 * 8 * 2),
        (lambda: models.heisenberg(square([3, 4], False)), None, 3, 4 * 2),
        (lambda: models.heisenberg(triangular(3), total_sz=0.5), Symmetry(), 1, 9 * 12 * 2),
        (lambda: heisenberg(8), Symmetry(momentum=4, spin_inversion=1), 1, 8 * 2 * 4),
        (lambda: heisenberg(8), Symmetry(point_group={"reflection": -1}), 1, 2 * 2 * 4),
        (lambda: heisenberg(8) + 1e-6 * Sz(0), None, 1, 2 * 2),
        # Half turns about x, y and z and time reversal, and each point operation with its turn.
        (lambda: models.kitaev(honeycomb(3), K=1), None, 0, 8 * 9 * 12),
        # A mirror, or a quarter turn of a mirror's axis, reverses the flux unless it conjugates.
        (lambda: flux(square(3), 2 * np.pi / 3), None, 0, 9 * 8),
        (pairing, None, 0, 6 * 2 * 2),
        # The mirror sends the total momentum 2π(n + 1)/6 to minus itself, as conjugation does.
        (lambda: models.t_v(chain(6).twisted("pi"), V=1, particles=2), Symmetry(momentum=0), 0, 12),
        (lambda: models.t_v(chain(6).twisted("pi"), V=1, particles=2), Symmetry(momentum=5), 0, 24),
    ],
)
def test_the_group_has_the_size_that_is_known(build, named, axes, size):
    group = GroupSearch(build(), NamedSector(named, True) if named else NamedSector()).group()
    assert len(group.axes) == axes
    assert len(group) == size
