"""Sign rules, read off the Hamiltonian's off-diagonal elements.

Rotating spin j by φⱼ about z multiplies ⟨s|H|s′⟩ by exp(i φ·(s′ − s)/2). Where that makes every
element negative, the ground state is the rotation times a positive function (Perron–Frobenius).
"""

import dataclasses
import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from ansatz.core.wrappers import own_rule
from samplers.mcmc.moves import Moves
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.checks import Real
from vmc.support.errors import InputError

SignRuleChoice = (
    Literal["auto", "none", "marshall", "120"] | Annotated[list[Real], "one angle for each site"]
)

PROBES = 96
# The lowest modes of the bonds, each of which gives a pattern of signs to try.
SOFT_MODES = 6


class Signs(NamedTuple):
    """A sign rule's angles, or None, and whether the ground state is positive under it."""

    angles: tuple[float, ...] | None
    positive: bool
    excited: bool = False  # Such a state changes sign whatever the rule.


class Probe:
    """The off-diagonal elements at fixed random configurations: axes (move, [site,] probe)."""

    def __init__(self, hamiltonian: LatticeHamiltonian) -> None:
        # Without any constraints, which few random configurations would meet.
        moves, self.n_sites = hamiltonian.elements.moves, hamiltonian.n_sites
        moves = Moves(moves.sites, moves.shifts, moves.levels, moves.antiparallel)
        levels = np.random.default_rng(0).choice(moves.levels, (PROBES, self.n_sites))
        configs = hamiltonian.space.values[np.arange(self.n_sites), levels]
        self.sites, self.shifts = np.asarray(moves.sites), np.asarray(moves.shifts)
        self.elements = dataclasses.replace(hamiltonian.elements, moves=moves).off_diagonal(configs)
        old = configs.T[self.sites]
        self.steps = (moves.shifted(old, self.shifts[..., None]) - old) // 2
        terms = abs(hamiltonian.elements.move_terms.coefficients)
        self.strengths = terms.sum(axis=1) / (terms.max(initial=0) or 1)

    def rotated(self, angles: np.ndarray) -> np.ndarray:
        return self.elements * np.exp(1j * (angles[self.sites][..., None] * self.steps).sum(axis=1))

    def frustration(self, angles: np.ndarray, among: np.ndarray | slice = slice(None)) -> float:
        """0 when every rotated element is negative, and 2 when every one is positive."""
        rotated = self.rotated(angles)[among]
        return float((abs(rotated) + rotated.real).sum() / (abs(rotated).sum() or 1))

    def strongest(self) -> np.ndarray:
        return self.strengths > self.strengths.max(initial=0) * (1 - 1e-6)


def choose_signs(any_hamiltonian: AnyHamiltonian, choice: SignRuleChoice) -> Signs:
    if not (hamiltonian := on_lattice(any_hamiltonian)):
        if choice not in ("auto", "none"):
            raise InputError(
                f"sign_rule = {choice!r} rotates spins, and there are none. Remove it."
            )
        return Signs(None, positive=True)
    if hamiltonian.space.is_fermionic:
        if choice not in ("auto", "none"):
            raise InputError(f"sign_rule = {choice!r} is not for fermions. Remove it.")
        return Signs(None, positive=False)
    probe = Probe(hamiltonian)
    if isinstance(choice, list):
        if len(choice) != probe.n_sites:
            raise InputError(
                f"sign_rule has {len(choice)} angles. Give one for each of {probe.n_sites} sites."
            )
        angles = np.array(choice)
    elif choice == "auto":
        rules = [_no_rotation(probe), _half_turns(probe), _third_turns(probe), _tree_turns(probe)]
        # Rounding lets the simpler rule win a tie.
        angles = min(rules, key=lambda rule: round(probe.frustration(rule), 10))
    else:
        angles = {"none": _no_rotation, "marshall": _half_turns, "120": _third_turns}[choice](probe)
        if choice == "marshall" and probe.frustration(angles, probe.strongest()) > 1e-10:
            raise _misfit(choice, "two")
        if choice == "120" and not angles.any():
            raise _misfit(choice, "three")
    return Signs(
        tuple(angles.tolist()) if angles.any() else None, probe.frustration(angles) < 1e-10
    )


def best_fitting_rule(hamiltonian: LatticeHamiltonian) -> tuple[np.ndarray, float]:
    """Half turns that make the largest share of the off-diagonal elements negative, and that share.

    Unlike "auto", this may give up the strongest bonds for many weaker ones, as stripes do.
    """
    probe = Probe(hamiltonian)
    is_odd = probe.shifts % 2 == 1
    is_bond = is_odd.sum(axis=1) == 2
    couplings = np.zeros((probe.n_sites,) * 2)
    first, second = probe.sites[is_bond][is_odd[is_bond]].reshape(-1, 2).T
    signed = probe.strengths * np.sign(probe.elements.real.sum(axis=1))
    np.add.at(couplings, (first, second), signed[is_bond])
    couplings += couplings.T
    rules = [_half_turns(probe)]
    for mode in np.linalg.eigh(couplings)[1].T[:SOFT_MODES]:
        signs = np.where(mode > 0, 1, -1)
        while (costs := signs * (couplings @ signs)).max() > 1e-9 * abs(couplings).max():
            signs[costs.argmax()] *= -1
        rules.append(math.pi * (signs != signs[0]))

    def share(angles: np.ndarray) -> float:
        fits = probe.rotated(angles).real.sum(axis=1) < 0
        return round(float(probe.strengths @ fits / probe.strengths.sum()), 10)

    return (angles := max(rules, key=share)), share(angles)


def holds_rule(hamiltonian: AnyHamiltonian, model: Any, choice: SignRuleChoice) -> bool:
    """Whether a model's wrappers hold the rule that is asked for. Any rule does for "auto"."""
    if (own := own_rule(model)) is None:
        return False
    return choice == "auto" or choose_signs(hamiltonian, choice).angles == own


def _misfit(choice: str, count: str) -> InputError:
    return InputError(
        f"sign_rule = {choice!r} needs the strongest exchange bonds to join {count} sublattices, "
        "and here they do not. Change the extent, or use 'auto', 'none' or a list of angles."
    )


def _no_rotation(probe: Probe) -> np.ndarray:
    return np.zeros(probe.n_sites)


def _half_turns(probe: Probe) -> np.ndarray:
    """Marshall's rule in general: φ ∈ {0, π}, by elimination modulo 2, strongest moves first."""
    wrong_sign = probe.elements.real.sum(axis=1) > 0
    pivots: dict[int, tuple[int, bool]] = {}
    for move in np.argsort(-probe.strengths.round(9), kind="stable"):
        mask = sum(1 << site for site in probe.sites[move, probe.shifts[move] % 2 == 1].tolist())
        parity = bool(wrong_sign[move])
        while mask and (top := mask.bit_length()) in pivots:
            mask, parity = mask ^ pivots[top][0], parity ^ pivots[top][1]
        if mask:
            pivots[top] = mask, parity
    turned = 0
    for top, (mask, parity) in sorted(pivots.items()):
        turned |= (parity ^ (mask & turned).bit_count() % 2) << (top - 1)
    return math.pi * np.array([turned >> site & 1 for site in range(probe.n_sites)])


def _third_turns(probe: Probe) -> np.ndarray:
    """The 120° rule, from a three-colouring of the strongest bonds; zeros if none is found."""
    bonds = probe.sites[probe.strongest() & ((probe.shifts != 0).sum(axis=1) == 2), :2]
    joined = np.zeros((probe.n_sites, probe.n_sites), bool)
    joined[bonds[:, 0], bonds[:, -1]] = joined[bonds[:, -1], bonds[:, 0]] = True
    colours, ruled_out = np.full(probe.n_sites, -1), np.zeros((probe.n_sites, 3), bool)
    for _ in range(probe.n_sites):
        site = np.where(colours < 0, ruled_out.sum(axis=1), -1).argmax()
        if ruled_out[site].all():
            return _no_rotation(probe)
        colours[site] = ruled_out[site].argmin()
        ruled_out[joined[site], colours[site]] = True
    return 2 * math.pi / 3 * colours if colours.max() == 2 else _no_rotation(probe)


def _tree_turns(probe: Probe) -> np.ndarray:
    """Angles that undo the phases of complex fields and exchanges along a spanning tree."""
    if not np.iscomplexobj(probe.elements):
        return _no_rotation(probe)
    ground = probe.n_sites  # A field is an exchange with this extra site, whose angle is zero.
    raised, lowered = probe.steps == 1, probe.steps == -1
    simple = (abs(probe.steps).sum(axis=1) <= 2) & (raised.sum(axis=1) == 1)
    move, draw = np.nonzero(simple & (probe.elements != 0))
    up = probe.sites[move, raised.argmax(axis=1)[move, draw]]
    down = probe.sites[move, lowered.argmax(axis=1)[move, draw]]
    down = np.where(lowered.any(axis=1)[move, draw], down, ground)
    hops = coo_array((probe.elements[move, draw], (up, down)), (ground + 1,) * 2).tocsr()
    hops = hops + hops.conj().T
    tree = csgraph.minimum_spanning_tree(-abs(hops))
    angles, done = np.zeros(ground + 1), np.zeros(ground + 1, bool)
    for root in reversed(range(ground + 1)):
        if done[root]:
            continue
        order, parents = csgraph.breadth_first_order(tree, root, directed=False)
        done[order] = True
        for site in order[1:]:
            angles[site] = angles[parents[site]] + np.angle(-hops[parents[site], site])
    return angles[:ground]
