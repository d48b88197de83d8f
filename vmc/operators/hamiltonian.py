"""The Hamiltonian of spins: a Hermitian operator on a definite space."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, cast

import numpy as np
from pydantic import Field

from vmc.lattices.lattice import Lattice
from vmc.operators.algebra import Operator
from vmc.operators.constraints import Constraint, Constraints, ConstraintSet, as_conditions
from vmc.operators.expansion import Expansion
from vmc.operators.matrix_elements import rows_by_move
from vmc.operators.move_choice import choose_chains, next_odd
from vmc.operators.on_lattice import LatticeHamiltonian, site_count
from vmc.operators.protocol import AnyHamiltonian, Charge, MarkovChain, MoveChoice
from vmc.operators.spin_twist import twisted
from vmc.operators.traced import TracedSum
from vmc.spaces.restricted import RestrictedSpace
from vmc.spaces.spins import SpinSpace
from vmc.support.checks import Count, Real, Spin, checked
from vmc.support.errors import InputError
from vmc.support.tables import Table, without_none

SiteSpins = Spin | Annotated[list[Spin], Field(min_length=1), "a list of them, such as [0.5, 1]"]
TotalSz = Real | Literal["any", "lowest"] | None


class Hamiltonian(LatticeHamiltonian):
    """An operator of spins, checked and bound to its sites and to a sector of Sᶻ.

    An operator that is not Hermitian, or that leaves the sector, is refused. `hamiltonian +
    operator` adds terms.

    lattice: a lattice or a number of sites. By default it reaches to the highest site that is
        named.
    spin: that of all sites. A list repeats over the sites, so [0.5, 1] makes a ferrimagnetic chain.
    total_sz: the sector, if H conserves Sᶻ. By default, or with "lowest", it is that of the lowest
        state. "any" lets a model of your own span all sectors.
    constraints, moves: as in `constrained`.
    is_twisted: whether the operator holds the phases of the lattice's twist already.
    """

    sector_key = "total_sz"

    @checked
    def __init__(
        self,
        operator: Operator,
        lattice: Lattice | Count | None = None,
        spin: SiteSpins = 0.5,
        total_sz: TotalSz = None,
        *,
        constraints: Constraints | None = None,
        moves: Operator | None = None,
        is_twisted: bool = False,
    ) -> None:
        self.operator, self.constraints, self.own_moves = operator, constraints or [], moves
        self.lattice = lattice if isinstance(lattice, Lattice) else None
        if moves and not constraints:
            raise InputError("moves are those of a constrained space. Add a constraint too.")
        others = [each for constraint in self.constraints for each in constraint.operators]
        n_sites = site_count([operator, moves or Operator(), *others], lattice)
        fixed_sz = None if isinstance(total_sz, str) else total_sz
        self.space = _space(n_sites, spin, fixed_sz, self.constraints)
        spins = np.array(self.space.spin).tolist()
        self.space_keys = without_none({"spin": spins, "total_sz": total_sz})
        self.constraint_set = ConstraintSet(self.constraints, self.space)
        rows = rows_by_move(Expansion(moves or Operator(), self.space))
        self._own_rows = [row for row in rows if row]
        if moves and not self._own_rows:
            raise InputError("What moves lists changes no spin. Use X, Sp or Sm, or remove it.")
        if not is_twisted:
            self.operator = self.with_twist(operator)
        self._tabulate()
        if fixed_sz is not None and not self.conserves_sz:
            offender = self.expansion.breaks_conservation_of("Sz")
            raise InputError(
                f"total_sz = {total_sz:g} fixes a sector, but the term {offender} leaves it. "
                "Remove total_sz, or the terms that change Sz."
            )
        if total_sz is None and self.has_sz_sectors:
            # It stands in for the lowest sector, which is looked for once a state is wanted.
            self.space = dataclasses.replace(self.space, total_sz=next(self.sectors(), None))
        self.space.first_config()  # Constraints that contradict each other fail here.

    def replaced(self, **changes: Any) -> "Hamiltonian":
        arguments: Table = {
            "operator": self.operator,
            "lattice": self.lattice or self.n_sites,
            "constraints": self.constraints,
            "moves": self.own_moves,
            "is_twisted": True,
        }
        return Hamiltonian(**arguments | self.space_keys | changes)

    def with_twist(self, operator: Operator) -> Operator:
        lattice = self.lattice
        return twisted(operator, lattice) if lattice and lattice.twist is not None else operator

    def check_whole(self) -> None:
        lattice = self.lattice
        if not lattice or lattice.twist is None:
            return
        if term := self.expansion.breaks_conservation_of("Sz"):
            raise InputError(
                f"A twist turns the spins about z, and the term {term} changes the total Sz. "
                "Remove one of the two."
            )
        if not len(self.elements.moves):
            raise InputError("No term exchanges spins, so none feels the twist. Remove it.")

    def restricting(self, operator: Operator) -> "Hamiltonian":
        restricted = self.replaced(operator=operator, total_sz="any", moves=None)
        restricted.space = space = self.space
        if space.total_sz is not None and not restricted.conserves_sz:
            fields = {x.name: getattr(space, x.name) for x in dataclasses.fields(space)}
            restricted._keep_moves_within(RestrictedSpace(**fields))
        return restricted

    def changed_by(self, permutation: np.ndarray, flip: bool) -> str | None:
        levels = np.array(self.space.site_levels)
        if (levels[permutation] != levels).any():
            return "the pattern of spins"
        if term := self.expansion.changed_by(permutation, flip):
            return f"the term {term}"
        constraint = self.constraint_set.changed_by(permutation, flip)
        return f"the constraint {constraint}" if constraint else None

    @property
    def has_sz_sectors(self) -> bool:
        """Whether H moves spins, and never from one total Sᶻ to another."""
        return self.conserves_sz and len(self.elements.moves) > 0

    @property
    def names_sz(self) -> bool:
        return not isinstance(self.requested_sz, str | None)

    @property
    def conserved(self) -> list[str]:
        if not self.conserves_sz:
            return []
        is_axial = self.space.is_constrained or self.expansion.breaks_conservation_of("Sx")
        return ["total Sz" if is_axial else "all rotations of the spins"]

    @property
    def left_open(self) -> str | None:
        if not self.has_sz_sectors or self.names_sz:
            return None
        return str(self.requested_sz or "default")

    @property
    def sector(self) -> Charge | None:
        return self.space.total_sz

    def sectors(self) -> Iterator[Any]:
        """Those that hold a state, the least polarised first, and up before down."""
        every = np.arange(-self.space.highest_sz, self.space.highest_sz + 0.5).tolist()
        for total_sz in sorted(every, key=lambda total_sz: (abs(total_sz), -total_sz)):
            space = dataclasses.replace(self.space, total_sz=total_sz)
            if not space.is_constrained or space.dimension:
                yield total_sz

    def in_sector(self, sector: Any) -> "Hamiltonian":
        narrowed = copy.copy(self)
        narrowed.space = dataclasses.replace(self.space, total_sz=sector)
        narrowed.space_keys = without_none(self.space_keys | {"total_sz": sector})
        narrowed.recipe = self._recipe_with(sector)
        return narrowed

    @functools.cached_property
    def infinite_temperature_energy(self) -> float:
        """The same within any constraints, where past a few thousand states it is an estimate."""
        if not self.space.is_constrained:
            return self.constant
        return self._mean_diagonal(cast(RestrictedSpace, self.space).in_all_sectors().examples())

    def markov_chain(
        self, moves: MoveChoice, sweep_size: int | None, step_size: float | None
    ) -> MarkovChain:
        if step_size:
            raise InputError("step_size is for real coordinates, not for spins. Remove it.")
        sweep_size = sweep_size or next_odd(self.n_sites)
        is_even = not self.constraint_set.changed_by(np.arange(self.n_sites), flip=True)
        chains = choose_chains(
            self.space, self.elements, moves, sweep_size, self._own_rows, is_even
        )
        return MarkovChain(chains, sweep_size)


def as_hamiltonian(hamiltonian: Any) -> AnyHamiltonian:
    if isinstance(hamiltonian, Operator):
        return Hamiltonian(hamiltonian)
    if isinstance(hamiltonian, TracedSum):
        raise InputError("Only vmc.energy takes couplings that JAX traces. Use plain numbers here.")
    if not isinstance(hamiltonian, AnyHamiltonian):
        raise InputError(
            f"hamiltonian is a {type(hamiltonian).__name__}, not a Hamiltonian or an operator. "
            "Build one with vmc.models or from vmc.X, vmc.Z and the like."
        )
    hamiltonian.check_whole()
    return hamiltonian


def _space(
    n_sites: int, spin: float | list[float], total_sz: float | None, constraints: list[Constraint]
) -> SpinSpace:
    if n_sites % np.size(spin):
        raise InputError(
            f"spin has {np.size(spin)} values, which do not repeat evenly over {n_sites} sites. "
            "Give one for each site of the cell, or of the lattice."
        )
    each = np.resize(spin, n_sites).tolist()
    if len(set(each)) == 1 and not constraints:
        return SpinSpace(n_sites, each[0], total_sz)
    free = RestrictedSpace(n_sites, tuple(each) if len(set(each)) > 1 else each[0], total_sz)
    return dataclasses.replace(free, conditions=as_conditions(constraints, free))
