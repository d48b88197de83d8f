"""NetKet's operators as ours. NetKet itself is never imported here."""

import functools
import itertools
from typing import Any

import numpy as np
from scipy import sparse

from vmc.lattices.lattice import Lattice, edge_list, unit_cell
from vmc.models.netket_fermions import fermion_keys, fermion_terms
from vmc.operators.algebra import Operator, Term, local_matrix, total
from vmc.operators.expansion import ROUNDING, Expansion
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError

MOST_STATES_OF_A_TERM, HIGHEST_SPIN = 1024, 3


def from_netket(operator: Any, graph: Any = None) -> LatticeHamiltonian | Operator:
    """The Hamiltonian with the same sites, spins or particles, and spectrum as a NetKet operator.

    One that is not Hermitian gives an `Operator`. A qubit's 0 becomes spin up. Fermions get our
    order of modes, and so other signs in their amplitudes.

    graph: a NetKet graph, which gives the lattice; by default the operator's own, if it has one.
    """
    hilbert = getattr(operator, "hilbert", None)
    if not type(operator).__module__.startswith("netket") or hilbert is None:
        raise InputError(f"A {type(operator).__name__} is no NetKet operator. Pass one.")
    if type(hilbert).__name__ in ("SpinOrbitalFermions", "Fock"):
        return _of_particles(operator, graph)
    orders = _level_orders(hilbert)
    converted = _terms(operator, orders)
    spins = [(len(order) - 1) / 2 for order in orders]
    if Expansion(converted, SpinSpace(len(spins), tuple(spins), total_sz=None)).not_hermitian():
        return converted
    lattice = _lattice(operator, graph, len(spins))
    return Hamiltonian(converted, lattice, spins, _total_sz(hilbert))


def _of_particles(operator: Any, graph: Any) -> LatticeHamiltonian | Operator:
    hilbert = operator.hilbert
    if type(hilbert).__name__ == "Fock":
        sites, number = hilbert.size, hilbert.n_particles
        if hilbert.n_max > 2 * HIGHEST_SPIN or (hilbert.constrained and number is None):
            raise InputError(
                f"{hilbert} cannot be converted. Use n_max of at most {2 * HIGHEST_SPIN}, and no "
                "constraint but n_particles."
            )
        keys = {"particles": "any" if number is None else number, "max_occupation": hilbert.n_max}
        orders = [np.arange(hilbert.n_max + 1)] * sites
    else:
        sites, keys, orders = hilbert.n_orbitals, fermion_keys(hilbert), []
    converted = _terms(operator, orders)
    empty = ParticleHamiltonian(Operator(), _lattice(operator, graph, sites), **keys)
    if Expansion(converted, empty.space).not_hermitian():
        return converted
    return empty.replaced(operator=converted)


def _level_orders(hilbert: Any) -> list[np.ndarray]:
    """For each site, NetKet's index of each level in order of increasing m."""
    parts = getattr(hilbert, "subspaces", [hilbert])
    if strays := {type(part).__name__ for part in parts} - {"Spin", "Qubit"}:
        raise InputError(
            f"A space of kind {min(strays)} cannot be converted. Use Spin or Qubit, or else one "
            "Fock or SpinOrbitalFermions."
        )
    if len(parts) > 1 and any(part.constrained for part in parts):
        raise InputError("A part of the space has a constraint of its own. Use free spaces.")
    orders = []
    for part in parts:
        values = np.asarray(part.states_at_index(0))
        orders += [np.argsort(values if type(part).__name__ == "Spin" else -values)] * part.size
    if max(map(len, orders)) > 2 * HIGHEST_SPIN + 1:
        raise InputError(f"Spins above {HIGHEST_SPIN} are past the limit. Write the terms anew.")
    return orders


def _total_sz(hilbert: Any) -> Any:
    if not hilbert.constrained:
        return "any"
    if type(hilbert.constraint).__name__ != "SumConstraint":
        raise InputError(
            f"The constraint {hilbert.constraint!r} cannot be converted. Use a free space, and "
            "then add a vmc.Constraint."
        )
    return hilbert.constraint.sum_value / 2


def _terms(operator: Any, orders: list[np.ndarray]) -> Operator:
    kind, is_sum = type(operator.hilbert).__name__, hasattr(operator, "coefficients")
    if kind == "SpinOrbitalFermions" and not is_sum:
        return fermion_terms(operator)
    if hasattr(operator, "weights") and hasattr(operator, "operators"):  # Pauli strings.
        # NetKet's matrices act on its indices, so where index 0 is spin down, Y and Z turn over.
        signs = [1 if order[0] == 1 else -1 for order in orders]
        strings = []
        for word, weight in zip(map(str, operator.operators), operator.weights, strict=True):
            sign = np.prod([s for s, letter in zip(signs, word, strict=True) if letter in "YZ"])
            factors = tuple((letter, site) for site, letter in enumerate(word) if letter != "I")
            strings.append(Term(complex(weight * sign), factors))
        return Operator(strings)
    if is_sum and hasattr(operator, "operators"):  # A lazy sum.
        parts = zip(np.asarray(operator.coefficients).tolist(), operator.operators, strict=True)
        return total(c * _terms(part, orders) for c, part in parts)
    if hasattr(operator, "to_local_operator"):
        operator = operator.to_local_operator()
    if not hasattr(operator, "acting_on"):
        raise InputError(
            f"A {type(operator).__name__} does not list its terms. Write it as a LocalOperator."
        )
    pairs = zip(operator.operators, operator.acting_on, strict=True)
    terms = total(_of_matrix(matrix, sites, orders, kind == "Fock") for matrix, sites in pairs)
    return terms + complex(operator.constant)


@functools.cache
def _words(levels: int, are_bosons: bool) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Products that span a site's matrices, and the map from a flat matrix to their weights."""
    words: list[tuple[str, ...]] = [(), ("X",), ("Y",), ("Z",)]
    up, down, diagonal = ("bdag", "b", "n") if are_bosons else ("Sp", "Sm", "Sz")
    if levels > 2 or are_bosons:
        words = [
            (up if shift > 0 else down,) * abs(shift) + (diagonal,) * power
            for shift in range(1 - levels, levels)
            for power in range(levels - abs(shift))
        ]
    matrices = [
        functools.reduce(np.matmul, (local_matrix(s, levels) for s in word), np.eye(levels))
        for word in words
    ]
    return words, np.linalg.inv(np.reshape(matrices, (len(words), -1)))


def _of_matrix(matrix: Any, sites: Any, orders: list[np.ndarray], are_bosons: bool) -> Operator:
    """From a matrix over the Kronecker product of some sites."""
    sites = [int(site) for site in sites]
    if matrix.shape[0] > MOST_STATES_OF_A_TERM:
        raise InputError(
            f"The term on the sites {sites} has {matrix.shape[0]:,} states, past the limit of "
            f"{MOST_STATES_OF_A_TERM:,}. Write it as PauliStrings."
        )
    own = [orders[site] for site in sites]
    dense = matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)
    weights = dense.reshape(2 * [len(order) for order in own])[np.ix_(*own, *own)]
    for left in range(len(sites), 0, -1):  # A site's row and column become its word, at the end.
        size = len(weights)
        to_words = _words(size, are_bosons)[1].reshape(size, size, -1)
        weights = np.tensordot(weights, to_words, axes=((0, left), (0, 1)))
    floor = ROUNDING * abs(weights).max()
    real, imaginary = (np.where(abs(x) > floor, x, 0) for x in (weights.real, weights.imag))
    weights = real + 1j * imaginary
    words = itertools.product(*(_words(len(order), are_bosons)[0] for order in own))
    return Operator(
        Term(weight, tuple((s, site) for site, word in zip(sites, each, strict=True) for s in word))
        for weight, each in zip(weights.ravel().tolist(), words, strict=True)
        if weight
    )


def _lattice(operator: Any, graph: Any, n_sites: int) -> Lattice | int:
    graph = getattr(operator, "graph", None) if graph is None else graph
    if graph is not None and getattr(graph, "n_nodes", None) != n_sites:
        raise InputError(f"graph is no NetKet graph of {n_sites} sites. Pass the operator's own.")
    if hasattr(graph, "basis_vectors"):
        lattice = unit_cell(graph.basis_vectors, graph.extent, graph.site_offsets, graph.pbc, False)
        assert lattice.positions is not None
        if np.allclose(lattice.positions, graph.positions):
            return lattice
    edges = getattr(operator, "edges", []) if graph is None else graph.edges()
    edges = [edge for edge in np.asarray(edges).tolist() if edge[0] != edge[1]]
    return edge_list(edges, n_sites, double_bonds=False) if edges else n_sites
