"""Small random Hamiltonians as config tables, with energies that use no code of the engine."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph

TRIANGULAR = np.array([[1, 0], [0.5, 3**0.5 / 2]])
# The cell's edges, and its sites in units of those.
CELLS = {
    "chain": (np.eye(1), [[0]]),
    "square": (np.eye(2), [[0, 0]]),
    "triangular": (TRIANGULAR, [[0, 0]]),
    "honeycomb": (TRIANGULAR, [[0, 0], [1 / 3, 1 / 3]]),
}
MOST_STATES = 4096
# With no conserved number, the whole matrix is diagonalised at once.
MOST_MIXED_STATES = 1024


class RandomModel(NamedTuple):
    """config: the tables `lattice` and `hamiltonian`.

    energy: the lowest over all that they leave free. It is None if H depends on `double_bonds`,
        and they lack that key.
    """

    config: dict
    energy: float | None


class Bond(NamedTuple):
    """From site i to an image of site j, at which ψ has this phase."""

    i: int
    j: int
    length: float
    phase: complex


def site_count(lattice):
    return int(np.prod(lattice["extent"])) * len(CELLS[lattice["kind"]][1])


def joinings(lattice):
    """Those of the endless lattice that point forward, up to three periods away."""
    edges, basis = CELLS[lattice["kind"]]
    extent, axes = np.array(lattice["extent"]), len(edges)
    sites = [np.add(cell, x) for cell in itertools.product(*map(range, extent)) for x in basis]
    twist = [np.pi if x == "pi" else x for x in lattice.get("twist", [0] * axes)]
    periodic = lattice.get("periodic", [True] * axes)
    for laps in itertools.product(*(range(-3, 4) if wraps else [0] for wraps in periodic)):
        phase = np.exp(1j * np.dot(laps, twist))
        for (i, start), (j, end) in itertools.product(enumerate(sites), repeat=2):
            step = (end + laps * extent - start) @ edges
            if tuple(step.round(9)) > (0,) * axes:
                yield Bond(i, j, round(float(np.linalg.norm(step)), 6), phase)


def shells(lattice, double_bonds):
    """The bonds of each shell: all joinings, or a shortest one for each pair of distinct sites."""
    bonds = sorted(joinings(lattice), key=lambda bond: bond.length)
    if not double_bonds:
        once = {frozenset(bond[:2]): bond for bond in bonds[::-1] if bond.i != bond.j}
        bonds = sorted(once.values(), key=lambda bond: bond.length)
    return [list(shell) for _, shell in itertools.groupby(bonds, lambda bond: bond.length)]


def embedded(matrices):
    return functools.reduce(lambda a, b: sparse.kron(a, b, "csr"), map(sparse.csr_array, matrices))


def spin_operators(spins):
    """Sˣ, Sʸ and Sᶻ of each site."""
    identities, found = [np.eye(round(2 * s + 1)) for s in spins], []
    for site, s in enumerate(spins):
        m = np.arange(s, -s - 1, -1)
        up = np.diag(np.sqrt(s * (s + 1) - m[1:] * (m[1:] + 1)), 1)
        own = (up + up.T) / 2, (up - up.T) / 2j, np.diag(m)
        found.append([embedded([*identities[:site], x, *identities[site + 1 :]]) for x in own])
    return found


def annihilators(modes, levels, are_fermions):
    """By Jordan and Wigner."""
    lower, same = np.diag(np.sqrt(np.arange(1, levels)), 1), np.eye(levels)
    string = np.diag([1, -1]) if are_fermions else same
    return [embedded([string] * m + [lower] + [same] * (modes - m - 1)) for m in range(modes)]


def lowest(matrix, kept=slice(None)):
    """Of the block on these states. Parts of it that no element joins are taken one by one."""
    assert abs(matrix - matrix.conj().T).max() < 1e-12
    matrix = sparse.csr_array(matrix)[kept][:, kept]
    count, part = csgraph.connected_components(abs(matrix) > 1e-14, directed=False)
    blocks = (np.real_if_close(matrix[part == k][:, part == k].toarray()) for k in range(count))
    return float(min(linalg.eigvalsh(block, subset_by_index=[0, 0])[0] for block in blocks))


def _number(rng, low, high):
    return round(float(rng.uniform(low, high)), 2) or 0.01


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _lattice(rng, most_sites, may_twist):
    """With at least two shells of bonds."""
    while True:
        kind = _pick(rng, "chain", "chain", "square", "square", "triangular", "honeycomb")
        axes = len(CELLS[kind][0])
        extent = rng.integers(1, most_sites + 1 if axes == 1 else 7, axes).tolist()
        lattice = {"kind": kind, "extent": extent, "periodic": (rng.random(axes) < 0.7).tolist()}
        if 4 <= site_count(lattice) <= most_sites and len(shells(lattice, False)) > 1:
            break
    if may_twist and any(lattice["periodic"]) and rng.random() < 0.6:
        angles = [_pick(rng, "pi", _number(rng, -3, 3)) for _ in range(axes)]
        lattice["twist"] = [x if p else 0 for x, p in zip(angles, lattice["periodic"], strict=True)]
    return lattice


def _bonds(rng, lattice, count, has_directions):
    """Set `double_bonds`, and give the first shells, or None where the lattice leaves them open.

    has_directions: whether it matters which of two joinings is kept. Then neither is left out.
    """
    every, once = (shells(lattice, each)[:count] for each in (True, False))
    is_short = list(map(sorted_ends, every)) != list(map(sorted_ends, once))
    choice = _pick(rng, None, True, True, True, False, False)
    if choice is not None:
        lattice["double_bonds"] = choice or (is_short and has_directions)
    if choice is None and is_short:
        return None
    return every if lattice.get("double_bonds") else once


def sorted_ends(bonds):
    return sorted(bond[:3] for bond in bonds)


def _spins(rng):
    sizes = _pick(rng, [0.5], [0.5], [0.5], [1], [1.5], [0.5, 1], [0.5, 1.5], [1, 0.5, 0.5])
    keeps_sz = rng.random() < 0.7
    most_states = MOST_STATES if keeps_sz else MOST_MIXED_STATES
    most_sites = int(np.log(most_states) / np.log(2 * np.array(sizes) + 1).mean() + 1e-9)
    while site_count(lattice := _lattice(rng, most_sites, False)) % len(sizes):
        pass
    j, delta = _pick(rng, 1.0, 1.0, -1.0), _pick(rng, 1.0, _number(rng, -2, 2))
    j2, dm, easy, along_z = (_pick(rng, 0, _number(rng, -x, x)) for x in (1, 0.5, 0.8, 2))
    along_x = 0 if keeps_sz else _number(rng, 0.2, 1)
    keys = {"model": "xxz", "J": j, "delta": delta, "spin": sizes}
    keys |= {"field": [along_x, 0, along_z], "anisotropy": easy, "dm": dm}
    if j2:
        keys["terms"] = [{"operators": "S.S", "shell": 2, "coupling": j2}]
    config = {"lattice": lattice, "hamiltonian": keys}
    if not (bonds := _bonds(rng, lattice, 2 if j2 else 1, bool(dm))):
        return RandomModel(config, None)
    spins = spin_operators(sizes * (site_count(lattice) // len(sizes)))
    matrix = sum(easy * z @ z - along_x * x - along_z * z for x, _, z in spins)
    for a, b, *_ in bonds[0]:
        (xa, ya, za), (xb, yb, zb) = spins[a], spins[b]
        matrix += j * (xa @ xb + ya @ yb + delta * za @ zb)
        if a != b:  # A spin is parallel to its own image, so their cross product is zero.
            matrix += dm * (xa @ yb - ya @ xb)
    for a, b, *_ in bonds[1] if j2 else []:
        matrix += j2 * sum(first @ second for first, second in zip(spins[a], spins[b], strict=True))
    return RandomModel(config, lowest(matrix))


def _particles(rng, kind):
    """Hops over one or two shells, an interaction, a chemical potential, and perhaps pairing."""
    width, levels = 1 + (kind == "electrons"), _pick(rng, 2, 3, 4) if kind == "bosons" else 2
    is_free = rng.random() < 0.5
    pairing = _number(rng, 0.2, 1) if is_free and kind != "bosons" and rng.random() < 0.5 else 0
    most_states = MOST_MIXED_STATES if pairing else MOST_STATES
    lattice = _lattice(rng, int(np.log(most_states) / np.log(levels**width) + 1e-9), True)
    sites, t2 = site_count(lattice), _pick(rng, 0, _number(rng, -0.8, 0.8))
    strength, potential = _number(rng, -2, 6), _number(rng, -3, 1)
    numbers = [] if is_free else rng.integers(1, sites, _pick(rng, 1, width, width)).tolist()
    given = numbers if len(numbers) == 2 else numbers[0] if numbers else "any"
    keys = {
        "fermions": {"model": "t_v", "V": strength, "particles": given},
        "electrons": {"model": "hubbard", "U": strength, "electrons": given},
        "bosons": {"model": "bose_hubbard", "U": strength, "particles": given},
    }[kind] | ({"max_occupation": levels - 1} if kind == "bosons" else {})
    keys["terms"] = [{"operators": "n", "sites": "all", "coupling": potential}]
    if t2:
        hop = "bdag b" if kind == "bosons" else "cdag c"
        keys["terms"].append({"operators": hop, "shell": 2, "coupling": -t2, "add_conjugate": True})
    if pairing:
        pair = "c c" if width == 1 else "c_up c_down - c_down c_up"
        keys["terms"].append(
            {"operators": pair, "shell": 1, "coupling": pairing, "add_conjugate": True}
        )
    config = {"lattice": lattice, "hamiltonian": keys}
    if not (bonds := _bonds(rng, lattice, 2 if t2 else 1, bool(pairing) or "twist" in lattice)):
        return RandomModel(config, None)

    c = annihilators(width * sites, levels, kind != "bosons")
    n = [each.T @ each for each in c]
    half = 0j * n[0]
    for t, shell in zip((1, t2), bonds, strict=False):
        for (i, j, _, phase), spin in itertools.product(shell, range(width)):
            half -= t * phase * c[width * i + spin].T @ c[width * j + spin]
    for i, j, _, phase in bonds[0] if pairing else []:
        pair = c[i] @ c[j] if width == 1 else c[2 * i] @ c[2 * j + 1] - c[2 * i + 1] @ c[2 * j]
        half += pairing * phase * pair
    if kind == "fermions":
        interaction = sum(n[bond.i] @ n[bond.j] for bond in bonds[0])
    elif kind == "electrons":
        interaction = sum(up @ down for up, down in zip(n[::2], n[1::2], strict=True))
    else:
        interaction = sum(each @ each - each for each in n) / 2
    kept = np.ones(half.shape[0], bool)
    for first, number in enumerate(numbers):
        kept &= sum(n[first :: len(numbers)]).diagonal().round() == number
    matrix = half + half.conj().T + strength * interaction + potential * sum(n)
    return RandomModel(config, lowest(matrix, kept))


def random_model(seed):
    """Of spins, spinless fermions, electrons or bosons, with up to 4,096 states."""
    rng = np.random.default_rng(seed)
    kind = ("spins", "fermions", "spins", "electrons", "bosons")[seed % 5]
    return _spins(rng) if kind == "spins" else _particles(rng, kind)
