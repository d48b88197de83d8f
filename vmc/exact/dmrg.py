"""The density-matrix renormalisation group, which gives a matrix-product state its start.

It lowers the energy by two neighbouring tensors at a time, with no sampling. Tensors are dense,
with axes (left, level, right). Where Sᶻ is fixed, each state of a bond has a charge, and only
entries that conserve it are used.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from scipy.linalg import eigh

from ansatz.networks.matrix_product import UNUSED, MatrixProduct
from vmc.exact.operator_chain import operator_chain
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support import activity
from vmc.support.errors import InputError

FIRST_BOND = 16
# At each bond size, sweeps end once they gain this little of the energy, half of it each way.
SETTLED, MOST_SWEEPS, MOST_LAST_SWEEPS = 2e-6, 8, 3
KRYLOV_SIZE = 5
# Weights below this are rounding, once the tensors are stored in single precision.
LEAST_WEIGHT = 1e-15


class MatrixProductState(NamedTuple):
    """A matrix-product state with bonds of their own sizes. quanta: by site and level."""

    tensors: list[np.ndarray]
    charges: list[np.ndarray]
    quanta: np.ndarray

    @classmethod
    def of(cls, model: MatrixProduct, variables: PyTree) -> "MatrixProductState":
        tensors = np.asarray(model.local_updates(variables).tensors)
        tensors = tensors.astype(np.promote_types(tensors.dtype, float))
        charges = np.asarray(variables["bonds"]["charges"])
        used = charges != UNUSED
        return cls(
            [t[:, used[k]][..., used[k + 1]].swapaxes(0, 1) for k, t in enumerate(tensors)],
            [own[kept] for own, kept in zip(charges, used, strict=True)],
            model.level_charges(len(tensors)),
        )

    def as_variables(self, model: MatrixProduct) -> PyTree:
        sites, size = len(self.tensors), model.bond
        dtype = jax.dtypes.canonicalize_dtype(model.dtype)
        tensors = np.zeros((*self.quanta.shape, size, size), dtype)
        charges = np.full((sites + 1, size), UNUSED, np.int32)
        for k, tensor in enumerate(self.tensors):
            tensors[k, :, : len(tensor), : tensor.shape[2]] = tensor.swapaxes(0, 1)
        for k, own in enumerate(self.charges):
            charges[k, : len(own)] = own
        return {"params": {"tensors": tensors}, "bonds": {"charges": charges}}

    def reversed(self) -> "MatrixProductState":
        tensors = [tensor.transpose(2, 1, 0) for tensor in self.tensors[::-1]]
        return MatrixProductState(tensors, [-own for own in self.charges[::-1]], self.quanta[::-1])

    def pair(self, k: int) -> np.ndarray:
        """The tensors k and k + 1 as one matrix, from (left, level) to (level, right)."""
        first, second = self.tensors[k : k + 2]
        return first.reshape(-1, len(second)) @ second.reshape(len(second), -1)

    def pair_charges(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The charge on the bond within that pair, as each row and each column has it."""
        rows = self.charges[k][:, None] + self.quanta[k]
        columns = self.charges[k + 2] - self.quanta[k + 1, :, None]
        return rows.ravel(), columns.ravel()

    def split(self, k: int, pair: np.ndarray, bond: int) -> None:
        """Store a pair, normalised and cut to its heaviest states. The first is an isometry."""
        rows, columns = self.pair_charges(k)
        weights, vectors, charges = [], [], []
        for charge in np.intersect1d(rows, columns):
            block = pair[np.ix_(rows == charge, columns == charge)]
            own_weights, own_vectors = eigh(block @ block.conj().T)
            vectors.append(np.zeros((len(rows), len(block)), pair.dtype))
            vectors[-1][rows == charge] = own_vectors
            weights += own_weights.tolist()
            charges += [charge] * len(block)
        kept = np.argsort(weights, kind="stable")[::-1][:bond]
        kept = kept[np.array(weights)[kept] > LEAST_WEIGHT * max(weights)]
        first = np.concatenate(vectors, axis=1)[:, kept]
        second = first.conj().T @ pair
        levels = self.quanta.shape[1]
        self.tensors[k] = first.reshape(-1, levels, len(kept))
        self.tensors[k + 1] = second.reshape(len(kept), levels, -1) / np.linalg.norm(second)
        self.charges[k + 1] = np.array(charges)[kept]


def _through(block: np.ndarray, operator: np.ndarray, ket: np.ndarray) -> np.ndarray:
    """A block (bra, channel, ket) times a site's operator and a ket (left, level, rest).

    The result has axes (bra, level, channel, rest).
    """
    bras, channels, _ = block.shape
    met = block.reshape(bras * channels, -1) @ ket.reshape(len(ket), -1)
    return _mixed(operator, met.reshape(bras, channels * ket.shape[1], -1))


def _mixed(operator: np.ndarray, array: np.ndarray) -> np.ndarray:
    """From axes (before, channel × level, rest) to (before, level, channel, rest)."""
    _, channels, levels, _ = operator.shape
    mixed = operator.transpose(2, 1, 0, 3).reshape(levels * channels, -1) @ array
    return mixed.reshape(len(array), levels, channels, -1)


def _extended(block: np.ndarray, operator: np.ndarray, bra: np.ndarray, ket: np.ndarray) -> Any:
    """A block with one more site in it."""
    return np.tensordot(bra.conj(), _through(block, operator, ket), ((0, 1), (0, 1)))


class _Environment:
    """⟨ψ|O|φ⟩ from the blocks on both sides of a pair, where φ is ψ unless it is given."""

    def __init__(self, operators: list[np.ndarray], ket: MatrixProductState | None = None) -> None:
        self.operators, self.ket = operators, ket
        self.behind, self.ahead = [np.ones((1, 1, 1))], list[np.ndarray]()

    def extend(self, state: MatrixProductState, k: int) -> None:
        tensors = state.tensors[k], (self.ket or state).tensors[k]
        self.behind.append(_extended(self.behind[-1], self.operators[k], *tensors))

    def turn(self) -> None:
        self.operators = [operator.swapaxes(0, 1) for operator in self.operators[::-1]]
        self.ket = self.ket and self.ket.reversed()
        self.behind, self.ahead = self.behind[:1], self.behind[-2::-1]

    def applied(self, k: int, pair: np.ndarray) -> np.ndarray:
        """O times a pair of the ket, in the space of the state's own pair."""
        left, right, levels = self.behind[k], self.ahead[k], self.operators[k].shape[-1]
        once = _through(left, self.operators[k], pair.reshape(left.shape[2], levels, -1))
        twice = _mixed(self.operators[k + 1], once.reshape(len(left) * levels, -1, right.shape[2]))
        closed = twice.reshape(-1, right[0].size) @ right.reshape(len(right), -1).T
        return closed.reshape(len(left) * levels, -1)


def _lowered(
    apply: Callable[[np.ndarray], np.ndarray], start: np.ndarray, time: float
) -> tuple[float, Any]:
    """The lowest energy within a few Krylov vectors, and exp(−time · H) · start, up to a factor."""
    basis, images = [start / np.linalg.norm(start)], list[np.ndarray]()
    while True:
        images.append(apply(basis[-1]))
        vectors = np.array(basis)
        rest = images[-1]
        for _ in range(2):
            rest = rest - (vectors.conj() @ rest) @ vectors
        if len(basis) == KRYLOV_SIZE or np.linalg.norm(rest) <= 1e-9 * np.linalg.norm(images[-1]):
            energies, states = eigh(vectors.conj() @ np.array(images).T)
            if time == math.inf:
                return float(energies[0]), states[:, 0] @ vectors
            weights = np.exp(-time * (energies - energies[0])) * states[0].conj()
            return float(energies[0]), states @ weights @ vectors
        basis.append(rest / np.linalg.norm(rest))


class _Sweeper:
    """Each pass goes from the first site to the last, and then turns the chain round."""

    def __init__(
        self, state: MatrixProductState, environments: list[_Environment], penalty: float
    ) -> None:
        self.state, self._environments, self._penalty = state, environments, penalty

    def one_pass(self, bond: int, time: float = math.inf) -> float:
        """time: the imaginary time for which each pair evolves. By default it is minimised."""
        state, energy = self.state, np.nan
        for k in range(len(state.tensors) - 1):
            energy, pair = self._best_pair(k, time) if time else (energy, state.pair(k))
            state.split(k, pair, bond)
            for environment in self._environments:
                environment.extend(state, k)
        self.state = state.reversed()
        for environment in self._environments:
            environment.turn()
        return energy

    def _best_pair(self, k: int, time: float) -> tuple[float, np.ndarray]:
        (energy, *overlaps), pair = self._environments, self.state.pair(k)
        allowed = np.equal.outer(*self.state.pair_charges(k))
        lower = [each.applied(k, each.ket.pair(k))[allowed] for each in overlaps if each.ket]

        def whole(entries: np.ndarray) -> np.ndarray:
            matrix = np.zeros(pair.shape, entries.dtype)
            matrix[allowed] = entries
            return matrix

        def apply(entries: np.ndarray) -> np.ndarray:
            projected = sum(state * np.vdot(state, entries) for state in lower)
            return energy.applied(k, whole(entries))[allowed] + self._penalty * projected

        lowest, entries = _lowered(apply, pair[allowed], time)
        return lowest, whole(entries)


def overlap(first: MatrixProductState, second: MatrixProductState) -> float:
    """|⟨φ|ψ⟩|² of two normalised states."""
    block = np.ones((1, 1))
    for bra, ket in zip(first.tensors, second.tensors, strict=True):
        block = np.tensordot(bra.conj(), np.tensordot(block, ket, 1), ((0, 1), (0, 1)))
    return float(abs(block.item()) ** 2)


def normalised(state: MatrixProductState) -> MatrixProductState:
    state = state._replace(tensors=list(state.tensors), charges=list(state.charges))
    for k in range(len(state.tensors) - 1):
        state.split(k, state.pair(k), len(state.charges[k + 1]))
    return state


def swept(
    hamiltonian: LatticeHamiltonian,
    model: MatrixProduct,
    start: MatrixProductState,
    lower: Sequence[MatrixProductState] = (),
    penalty: float = 0.0,
    cooling: Sequence[float] = (),
) -> tuple[MatrixProductState, list[float]]:
    """The state after sweeps at bonds that double up to the model's, and the energy at each bond.

    It minimises E + penalty · Σ |⟨φ|ψ⟩|² over the `lower` states φ, which have the same order.

    cooling: the imaginary time of each of some gentler sweeps that come first.
    """
    if hamiltonian.space.is_constrained:
        raise InputError(
            'DMRG does not keep to constraints. Use kind = "rbm", or start = "random".'
        )
    operators = operator_chain(hamiltonian, model.order or tuple(range(hamiltonian.n_sites)))
    identities = [np.eye(hamiltonian.space.levels)[None, None]] * len(operators)
    environments = [
        _Environment(operators),
        *(_Environment(identities, normalised(x)) for x in lower),
    ]
    sweeper = _Sweeper(normalised(start), environments, penalty)
    bonds = [model.bond]
    while bonds[0] // 2 > max(map(len, sweeper.state.charges)):
        bonds.insert(0, bonds[0] // 2)
    for time in np.repeat([0.0, *cooling], 2):  # To the right, and back.
        sweeper.one_pass(model.bond, time)

    energies = []
    for bond in bonds:
        activity.doing(f"sweeping with DMRG at a bond of {bond}")
        for _ in range(MOST_LAST_SWEEPS if bond > 2 * FIRST_BOND else MOST_SWEEPS):
            to_the_right = sweeper.one_pass(bond)
            energy = sweeper.one_pass(bond)
            if to_the_right - energy <= SETTLED / 2 * hamiltonian.scale_of(energy):
                break
        energies.append(energy + hamiltonian.constant)
    return sweeper.state, energies
