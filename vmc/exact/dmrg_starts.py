"""Where DMRG starts: the lowest of several states, each after sweeps at a small bond.

A sweep changes two sites at a time. So it cannot move a domain wall in a stiff crystal, or change
a quantity that H conserves locally, such as the spin of a rung in a frustrated ladder.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ansatz.networks.matrix_product import MatrixProduct
from vmc.exact.dmrg import FIRST_BOND, MatrixProductState, overlap, swept
from vmc.exact.product_states import best_product_state
from vmc.operators.algebra import Operator
from vmc.operators.on_lattice import LatticeHamiltonian

# Imaginary times of the first sweeps, in units of one over the energy scale. Minimising at once
# would fix each conserved quantity before its neighbours have had time to correlate.
COOLING = (0.3, 1.0, 3.0)
# The ratio of the strongest bond to the weakest changes this much in a neighbouring Hamiltonian.
CONTRAST = 2.0
# Of the scale. Starts that end this close have found one minimum: a tenth of what the verdict sees.
SAME_MINIMUM = 1e-4
# So have those with this overlap, whatever the small bond costs each. A domain wall leaves none.
LEAST_OVERLAP = 0.1
MOST_STARTS = 8
# What larger bonds can still gain, in units of what the last doubling did.
GAIN_AHEAD = 2.0


class Start(NamedTuple):
    """A state after sweeps. is_confirmed: whether another start ended in the same minimum."""

    energy: float
    state: MatrixProductState
    is_confirmed: bool = False


def best_start(
    hamiltonian: LatticeHamiltonian,
    model: MatrixProduct,
    seed: int,
    lower: Sequence[MatrixProductState] = (),
    penalty: float = 0.0,
) -> Start:
    """The lowest minimum. Random starts go on until two have reached it, or there are too many."""
    small = model.clone(bond=min(model.bond, FIRST_BOND))

    def ended(start: MatrixProductState, bond: int, cooling: Sequence[float] = ()) -> Start:
        sized = model.clone(bond=bond)
        state, energies = swept(hamiltonian, sized, start, lower, penalty, cooling)
        return Start(energies[-1], state)

    randoms, cooling = _random_states(hamiltonian, small, seed), _cooling(hamiltonian)
    first = next(randoms)
    product = _product_start(hamiltonian, model, first)
    others = [product] if product else []
    for nearby in _neighbouring(hamiltonian):
        others.append(swept(nearby, small, product or next(randoms), cooling=_cooling(nearby))[0])
    ends = [ended(first, small.bond, cooling), *(ended(each, small.bond) for each in others)]
    same = SAME_MINIMUM * hamiltonian.scale_of(ends[0].energy - hamiltonian.constant)
    while not (minima := _minima(ends, same))[0].is_confirmed and len(ends) < MOST_STARTS:
        ends.append(ended(next(randoms), small.bond, cooling))

    # A small bond favours the state with less entanglement, so rivals meet again at larger ones.
    bond = small.bond
    while len(minima) > 1 and bond < model.bond:
        bond = min(2 * bond, model.bond)
        larger = [ended(x.state, bond)._replace(is_confirmed=x.is_confirmed) for x in minima]
        lowest = min(each.energy for each in larger)
        hopeful = [
            new
            for old, new in zip(minima, larger, strict=True)
            if new.energy - GAIN_AHEAD * max(old.energy - new.energy, 0) <= lowest + same
        ]
        minima = _minima(hopeful, same)
    return minima[0]


@functools.lru_cache(maxsize=1)
def ground_start(hamiltonian: LatticeHamiltonian, model: MatrixProduct, seed: int) -> Start:
    """`best_start` with no lower states. It is kept, as the verdict asks for it again."""
    return best_start(hamiltonian, model, seed)


def _minima(ends: list[Start], same: float) -> list[Start]:
    """One state for each minimum, the lowest first."""
    minima: list[Start] = []
    for end in sorted(ends, key=lambda each: each.energy):
        for k, known in enumerate(minima):
            if end.energy - known.energy <= same or overlap(end.state, known.state) > LEAST_OVERLAP:
                minima[k] = known._replace(is_confirmed=True)
                break
        else:
            minima.append(end)
    return minima


def _cooling(hamiltonian: LatticeHamiltonian) -> list[float]:
    return [time / hamiltonian.energy_scale for time in COOLING]


def _random_states(
    hamiltonian: LatticeHamiltonian, model: MatrixProduct, seed: int
) -> Iterator[MatrixProductState]:
    config, key = hamiltonian.space.first_config()[None], jax.random.key(seed)
    while True:
        yield MatrixProductState.of(model, model.init(key, config))
        key = jax.random.fold_in(key, 1)


def _neighbouring(hamiltonian: LatticeHamiltonian) -> list[LatticeHamiltonian]:
    """H with less contrast between its strong and weak bonds, and with more, if they differ.

    Near a transition of first order their ground states lie on either side of it.
    """
    strengths: dict[frozenset[int], float] = defaultdict(float)
    for product, norm in hamiltonian.term_norms.items():
        if len(product) > 1:
            strengths[frozenset(site for site, _ in product)] += norm
    values = np.round(np.array(list(strengths.values())) / hamiltonian.energy_scale, 9)
    kinds, ranks = np.unique(values, return_inverse=True)
    if len(kinds) < 2:
        return []
    exponents = dict(zip(strengths, ranks / (len(kinds) - 1) - 0.5, strict=True))

    def scaled(contrast: float) -> LatticeHamiltonian:
        terms = []
        for term in hamiltonian.operator.terms:
            exponent = exponents.get(frozenset(site for _, site in term.factors), 0)
            terms.append(term._replace(coupling=term.coupling * contrast**exponent))
        return hamiltonian.replaced(operator=Operator(terms))

    return [scaled(1 / CONTRAST), scaled(CONTRAST)]


def _product_start(
    hamiltonian: LatticeHamiltonian, model: MatrixProduct, like: MatrixProductState
) -> MatrixProductState | None:
    """The best product state, or at fixed Sᶻ its likeliest configuration, if that has this Sᶻ."""
    amplitudes = best_product_state(hamiltonian).amplitudes[list(model.order) or slice(None)]
    levels = abs(amplitudes).argmax(axis=1)
    amplitudes = amplitudes / amplitudes[np.arange(len(levels)), levels, None]
    if model.total_sz is not None:
        amplitudes = np.eye(like.quanta.shape[1])[levels]
    if not np.iscomplexobj(like.tensors[0]):
        amplitudes = amplitudes.real
    charges = np.cumsum([0, *like.quanta[np.arange(len(levels)), levels]])[:, None]
    if charges[-1] != like.charges[-1]:
        return None
    tensors = amplitudes.astype(like.tensors[0].dtype)[:, None, :, None]
    return MatrixProductState(list(tensors), list(charges), like.quanta)
