"""The Hamiltonian of fermions or bosons on a lattice."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, Literal, cast

import jax
import numpy as np
from pydantic import Field

from ansatz.core.particle_signs import ParticleImages
from samplers.mcmc.metropolis import Chains
from vmc.lattices.crystal import Crystal
from vmc.lattices.lattice import Lattice
from vmc.operators.algebra import Operator, Term, n, total
from vmc.operators.constraints import Constraint, Constraints, ConstraintSet, as_conditions
from vmc.operators.move_choice import next_odd
from vmc.operators.on_lattice import LatticeHamiltonian, site_count
from vmc.operators.particles.coherent_shifts import CoherentShifts
from vmc.operators.particles.hop_choice import hops_for
from vmc.operators.particles.mean_field import MeanField, lowest_orbitals
from vmc.operators.particles.quasiparticles import self_consistent_vacuum
from vmc.operators.particles.softened import softened
from vmc.operators.particles.species import separate_parts
from vmc.operators.particles.twists import Untwisted, check_phases, check_twist_is_felt
from vmc.operators.protocol import AnyHamiltonian, Charge, MarkovChain, MoveChoice
from vmc.spaces.mixtures import MixtureSpace, mixture
from vmc.spaces.particles import BosonSpace, FermionSpace, ParticleSpace, boson_space, fermions
from vmc.spaces.restricted import KEPT
from vmc.support.checks import NUMBER, Count, Index, checked, validate
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import Table, without_none

UpAndDown = Annotated[tuple[Index, Index], "the numbers with spin up and down, such as [4, 4]"]
Electrons = UpAndDown | Index | Literal["any"]
Particles = Index | Literal["any"]
Occupation = Annotated[int, Field(ge=1, le=20), NUMBER, "a whole number from 1 to 20"]
Occupations = (
    Occupation | Annotated[list[Occupation], Field(min_length=1), "a list, such as [2, 4]"]
)
Species = Annotated[list[Index], "the number of each species, such as [3, 2]"]
MOST_FREE_MODES = 2048
# Of the whole energy. Particles that cannot move would otherwise have no scale.
LEAST_KINETIC_SHARE = 1e-3


class ParticleHamiltonian(LatticeHamiltonian):
    """An operator of fermions or bosons, checked and bound to its sites and particle numbers.

    H stands for PHP, with P the projector on that space. `hamiltonian + operator` adds terms.

    electrons: fermions with spin. Give the numbers [up, down], their total, or "any". A number that
        is left open and that H conserves is that of the lowest state.
    particles: the number of spinless fermions or of bosons, or likewise "any".
    max_occupation: the most bosons on a site, up to 20. Giving it makes the particles bosons. A
        list repeats over the sites.
    double_occupancy: whether two electrons may share a site.
    bosons: puts bosons beside the fermions, one mode on each site. Give their number, or "any" as
        for phonons, and `max_occupation`.
    constraints: as in `constrained`.
    """

    space: ParticleSpace

    @checked
    def __init__(
        self,
        operator: Operator,
        lattice: Lattice | Count | None = None,
        *,
        electrons: Electrons | None = None,
        particles: Particles | None = None,
        max_occupation: Occupations | None = None,
        double_occupancy: bool = True,
        bosons: Particles | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        self.operator, self.lattice = operator, lattice if isinstance(lattice, Lattice) else None
        self.space_keys = without_none(
            {
                "electrons": list(electrons) if isinstance(electrons, tuple) else electrons,
                "particles": particles,
                "max_occupation": max_occupation,
                "double_occupancy": None if double_occupancy else False,
                "bosons": bosons,
            }
        )
        self.sector_key = "particles" if electrons is None else "electrons"
        self.constraints = constraints or []
        others = [each for constraint in self.constraints for each in constraint.operators]
        sites = site_count([operator, *others], lattice)
        highest = None if max_occupation is None else int(np.max(max_occupation))
        free = _space(sites, electrons, particles, highest, double_occupancy, bosons)
        if bosons is not None:
            _check_mixture(self.lattice, max_occupation, free)
        self._bounds = [*self.constraints, *_lower_caps(sites, max_occupation)]
        self.space = dataclasses.replace(free, conditions=as_conditions(self._bounds, free))
        self.constraint_set = ConstraintSet(self._bounds, self.space)
        if self.space.conditions and self.space.as_spins.is_empty:
            raise InputError(
                f"No configuration of {self.space} was found. Check that the constraints agree "
                f"with each other, and with {self.sector_key}."
            )
        self._tabulate()
        for weights in self.space.number_weights(len(self.space.numbers)):
            if term := self.expansion.breaks_conservation_of("Sz", weights):
                raise self._leaves_the_space(term)
        if isinstance(bosons, int) and (term := self._term_changing_bosons):
            raise InputError(
                f"bosons = {bosons} is fixed, but the term {term} changes their number. Remove the "
                'term, or set bosons = "any".'
            )
        check_phases(operator, self.lattice)

    @property
    def _term_changing_bosons(self) -> Term | None:
        (weights,) = cast(MixtureSpace, self.space).boson_weights
        return self.expansion.breaks_conservation_of("Sz", weights)

    def _leaves_the_space(self, term: Term) -> InputError:
        key = self.sector_key
        if self.conserved_numbers:
            change, free = "turns a spin over", str(sum(self.space.numbers))
        else:
            change, free = "changes the number of particles", '"any"'
        return InputError(
            f"{key} = {self.space_keys[key]} is fixed, but the term {term} {change}. Remove the "
            f"term, or set {key} = {free}."
        )

    def check_whole(self) -> None:
        check_twist_is_felt(self.operator, self.lattice)
        if self.space_keys.get("bosons") == "any" and not self._term_changing_bosons:
            raise InputError(
                'bosons = "any", and no term changes their number. Give that number instead.'
            )

    @property
    def names_sz(self) -> bool:
        return len(self.space.numbers) == 2

    @property
    def conserved(self) -> list[str]:
        return ["the number of particles"] * bool(self.conserved_numbers) + [
            "total Sz"
        ] * self.names_sz

    def replaced(self, **changes: Any) -> "ParticleHamiltonian":
        if changes.pop("moves", None):
            raise InputError("The moves of particles follow those of H. Remove moves.")
        arguments: Table = {"operator": self.operator, "lattice": self.lattice or self.n_sites}
        arguments["constraints"] = self.constraints
        return ParticleHamiltonian(**arguments | self.space_keys | changes)

    @property
    def constraints_single_out_z(self) -> bool:
        terms = (term for each in self.constraints for own in each.operators for term in own.terms)
        return any(symbol != "n" for term in terms for symbol, _ in term.factors)

    @functools.cached_property
    def fixed_sums(self) -> list[tuple[np.ndarray, float]]:
        """The sums of occupations that its constraints fix: each mode's weight, and the total."""
        return [own for each in self._bounds for own in each.fixed_sums(self.space) or []]

    @functools.cached_property
    def species(self) -> list[list[int]]:
        """The sites of each part that no term takes a particle into or out of."""
        return separate_parts(self.operator, self.space)

    @property
    def shares(self) -> list[int] | None:
        counted = self.space.number_weights(1)[0].reshape(self.n_sites, -1)
        fixed = {weights.tobytes(): total for weights, total in self.fixed_sums}
        parts = (np.isin(range(self.n_sites), part)[:, None] for part in self.species if fixed)
        found = [fixed.get((1.0 * part * counted).tobytes()) for part in parts]
        return [round(cast(float, x)) for x in found] if found[1:] and None not in found else None

    def with_species(self, numbers: list[int]) -> "ParticleHamiltonian":
        """With these numbers of particles in the parts that H keeps apart, such as its layers.

        numbers: one for each part, in the order of their first sites.
        """
        numbers = validate("species", numbers, Species)
        if len(numbers) != len(self.species):
            firsts = [part[0] for part in self.species]
            raise InputError(
                f"species has {len(numbers)} numbers, and H conserves the particles of "
                f"{len(firsts)} parts, which begin at the sites {firsts[:8]}. Give one for each."
            )
        sums = (total(map(n, part)) for part in self.species)
        fixed = (Constraint(own, equals=number) for own, number in zip(sums, numbers, strict=True))
        narrowed = self.constrained(*fixed)
        if self.recipe:
            keys = self.recipe["hamiltonian"] | {"species": numbers}
            narrowed.recipe = self.recipe | {"hamiltonian": keys}
        return narrowed

    def restricting(self, operator: Operator) -> "ParticleHamiltonian":
        site_count([operator], self.n_sites)
        restricted = self.replaced(operator=Operator())
        restricted.operator = operator
        restricted._tabulate()
        restricted._keep_moves_within(self.space)
        return restricted

    @property
    def n_sites(self) -> int:
        """Of the lattice. A configuration has `space.n_sites` entries, one for each mode."""
        return self.space.lattice_sites

    @property
    def site_crystal(self) -> Crystal | None:
        """The cells of its lattice, if that has any."""
        return super().crystal

    @functools.cached_property
    def crystal(self) -> Crystal | None:
        """The same, with a site for each mode."""
        if not (cells := self.site_crystal):
            return None
        basis = cells.basis.repeat(self.space.modes_per_site, axis=0)
        return Crystal(cells.vectors, basis, cells.periods, cells.periodic)

    @functools.cached_property
    def conserved_numbers(self) -> int:
        """0, 1 if H keeps the number of particles, or 2 if it keeps that of each spin."""
        for count in range(1, 2 + self.space.has_electrons):
            if self.expansion.breaks_conservation_of("Sz", self.space.number_weights(count)[0]):
                return count - 1
        return count

    @property
    def left_open(self) -> str | None:
        fixed = len(self.space.numbers)
        is_open = fixed <= self.space.has_electrons and fixed < self.conserved_numbers
        return str(self.space_keys[self.sector_key]) if is_open else None

    @property
    def sector(self) -> Charge | None:
        numbers = self.space.numbers
        return (numbers[0], numbers[1]) if len(numbers) == 2 else next(iter(numbers), None)

    def sectors(self) -> Iterator[Any]:
        """Those within its space: the least polarised first, and then the fewest particles."""
        return filter(self.has_states_in, self.sectors_of_the_sites())

    def has_states_in(self, sector: Any) -> bool:
        narrowed = self.space.with_numbers(tuple(np.atleast_1d(sector).tolist()))
        return not (narrowed.conditions and narrowed.as_spins.is_empty)

    def sectors_of_the_sites(self) -> Iterator[Any]:
        """The same, with any that the constraints leave empty."""
        space, sites = self.space, self.n_sites
        most = int(space.site_states.sum(axis=1).max()) * sites
        totals = [sum(space.numbers)] if space.numbers else range(most + 1)
        if self.conserved_numbers < 2:
            yield from totals
            return
        excesses = sorted(range(-sites, sites + 1), key=lambda excess: (abs(excess), -excess))
        for excess, number in itertools.product(excesses, totals):
            up, is_odd = divmod(number + excess, 2)
            if not is_odd and 0 <= up <= sites and 0 <= number - up <= sites:
                yield up, number - up

    def in_sector(self, sector: Any) -> "ParticleHamiltonian":
        narrowed = self.replaced(**{self.sector_key: sector})
        narrowed.recipe = self._recipe_with(np.array(sector).tolist())
        return narrowed

    @functools.cached_property
    def _untwisted(self) -> Untwisted | None:
        if not self.lattice or self.lattice.twist is None:
            return None
        return Untwisted(self.operator, self.space, self.lattice)

    @functools.cached_property
    def particle_images(self) -> ParticleImages | None:
        space, untwisted = self.space, self._untwisted
        if untwisted is None and not space.is_fermionic:
            return None
        return ParticleImages(
            space.is_fermionic,
            tuple(untwisted.gauge.tolist()) if untwisted else None,
            tuple(space.first_config().tolist()) if space.numbers else None,
            untwisted.modulus if untwisted else 0,
            space.levels - 1,
            space.boson_stride,
        )

    def changed_by(self, permutation: np.ndarray, flip: bool) -> str | None:
        if flip:
            return "the number of particles"
        if constraint := self.constraint_set.changed_by(permutation, flip=False):
            return f"the constraint {constraint}"
        if self._untwisted:
            return self._untwisted.changed_by(permutation)
        term = self.expansion.changed_by(permutation, flip=False)
        return f"the term {term}" if term else None

    @functools.cached_property
    def infinite_temperature_energy(self) -> float:
        """Tr H / dim at the fixed numbers, and without double occupancy if there is none."""
        space, basis, energy = self.space, self.expansion.basis, 0.0
        if space.conditions:
            return self._mean_diagonal(space.as_spins.examples())
        if space.boson_stride:  # With few bosons, as a generous cap must not change the scales.
            return self._mean_diagonal(np.asarray(space.random_configs(jax.random.key(0), KEPT)))
        states, diagonals = space.site_states, np.diagonal(basis.matrices, axis1=1, axis2=2)
        for product, coefficient in self.expansion.coefficients.items():
            if not any(basis.shifts[index] for _, index in product):
                factors: dict[int, np.ndarray] = defaultdict(lambda: np.ones(len(states)))
                for mode, index in product:
                    site, spin = divmod(mode, space.modes_per_site)
                    factors[site] = factors[site] * diagonals[index, states[:, spin]]
                values = sorted(tuple(each.tolist()) for each in factors.values())
                energy += coefficient.real * space.mean_of_product(tuple(values))
        return energy

    @functools.cached_property
    def _with_likely_occupations(self) -> "ParticleHamiltonian | None":
        """Bosons with a cap of one above their filling, if theirs is higher.

        The scales are those of that H, as a generous cap must not change them.
        """
        count = self.space_keys.get("bosons", self.space_keys.get("particles"))
        if "max_occupation" not in self.space_keys or not self.space.numbers:
            return None
        cap = (1 if count == "any" else math.ceil(cast(int, count) / self.n_sites)) + 1
        if cap >= self.space.levels - 1 or self.space.conditions:
            return None
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            return self.replaced(max_occupation=cap)

    @functools.cached_property
    def energy_scale(self) -> float:
        likely = self._with_likely_occupations
        return likely.energy_scale if likely else super().energy_scale

    def scale_of(self, energy_less_constant: float) -> float:
        energy = energy_less_constant + self.constant
        if likely := self._with_likely_occupations:
            return likely.scale_of(energy - likely.constant)
        return super().scale_of(energy - self.infinite_temperature_energy)

    def measured_scale(self, energy_less_constant: float, configs: Any, weights: Any) -> float:
        """The kinetic energy. In a Mott insulator E∞ lies far above every state that matters."""
        potential = weights @ self.traceless_elements.diagonal(configs).real
        kinetic, scale = abs(energy_less_constant - potential), self.scale_of(energy_less_constant)
        return float(np.clip(kinetic, LEAST_KINETIC_SHARE * scale, scale))

    @functools.cached_property
    def fermions_alone(self) -> "ParticleHamiltonian":
        """Beside bosons, the H of the fermions if those follow them at once. Otherwise itself."""
        if not self.space.boson_stride:
            return self
        operator = CoherentShifts(self.operator, self.n_sites).without_bosons()
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            return self.replaced(operator=operator, bosons=None, max_occupation=None)

    @functools.cached_property
    def mean_field(self) -> MeanField:
        """Of H, or under constraints of an H whose orbitals meet them on average."""
        space = cast(FermionSpace, self.space)
        if not self.fixed_sums:
            return MeanField(self.operator, space)
        return MeanField(softened(self.operator, space, self.fixed_sums, self.lattice), space)

    @property
    def is_free(self) -> bool:
        """Whether it is of fermions in fixed numbers that do not interact."""
        return bool(self.space.numbers) and self.is_quadratic

    @property
    def is_quadratic(self) -> bool:
        """Whether it is of fermions that do not interact."""
        space = self.space
        if space.kind != FermionSpace.kind or not space.double_occupancy or space.conditions:
            return False
        return space.n_sites <= MOST_FREE_MODES and self.mean_field.is_free

    @functools.cached_property
    def exact_energy(self) -> float | None:
        """For free fermions, that of the lowest levels, or of no quasiparticles."""
        if self.is_quadratic and not self.conserves_sz:
            return self.mean_field.energy(self_consistent_vacuum(self.mean_field, 1).contractions)
        if not self.is_free:
            return None
        orbitals = lowest_orbitals(self.mean_field.free_levels(), self.space.numbers)
        return self.mean_field.energy(orbitals @ orbitals.conj().T)

    def markov_chain(
        self, moves: MoveChoice, sweep_size: int | None, step_size: float | None
    ) -> MarkovChain:
        if moves != "auto" or step_size:
            raise InputError(
                "The moves of particles follow the bonds of H, and keep the fixed numbers. Leave "
                "moves and step_size out."
            )
        sweep_size = sweep_size or next_odd(self.n_sites * (2 if self.space.boson_stride else 1))
        are_all_sums = all(each.fixed_sums(self.space) for each in self._bounds)
        hops = hops_for(self.space, self.elements, [x for x, _ in self.fixed_sums], are_all_sums)
        return MarkovChain(Chains(hops, sweep_size), sweep_size)


def of_fermions(hamiltonian: AnyHamiltonian) -> ParticleHamiltonian | None:
    """That of its fermions alone, or None if it has none."""
    is_fermionic = hamiltonian.space.is_fermionic
    return cast(ParticleHamiltonian, hamiltonian).fermions_alone if is_fermionic else None


def _check_mixture(lattice: Lattice | None, max_occupation: Any, space: ParticleSpace) -> None:
    if not space.numbers:
        raise InputError("Beside bosons, the fermions need a fixed number. Give it.")
    if isinstance(max_occupation, list):
        raise InputError("Beside fermions, max_occupation is one number for all sites. Give one.")
    if lattice and lattice.twist is not None:
        raise InputError(
            "A twist would act on the bosons too. Remove it, and give the hops across the boundary "
            "their phases."
        )


def _lower_caps(sites: int, max_occupation: int | list[int] | None) -> list[Constraint]:
    """For the sites that hold fewer bosons than others do."""
    if not isinstance(max_occupation, list):
        return []
    if sites % len(max_occupation):
        raise InputError(
            f"max_occupation has {len(max_occupation)} values, which do not repeat evenly over "
            f"{sites} sites. Give one for each site of the cell, or of the lattice."
        )
    caps = np.resize(max_occupation, sites)
    return [
        Constraint([n(site) for site in np.flatnonzero(caps == cap).tolist()], at_most=cap)
        for cap in sorted(set(max_occupation))[:-1]
    ]


def _space(
    sites: int,
    electrons: Any = None,
    particles: Any = None,
    max_occupation: int | None = None,
    double_occupancy: bool = True,
    bosons: Any = None,
) -> ParticleSpace:
    if bosons is not None:
        if max_occupation is None:
            raise InputError("bosons needs max_occupation, the most on a site. Give it.")
        own: Any = _space(sites, electrons, particles, None, double_occupancy)
        return mixture(own, cast(BosonSpace, _space(sites, None, bosons, max_occupation)))
    if (electrons is None) == (particles is None):
        raise InputError(
            "Give either electrons, for fermions with spin, or particles, for spinless fermions "
            "and for bosons."
        )
    given = particles if electrons is None else electrons
    numbers = () if given == "any" else tuple(np.atleast_1d(given).tolist())
    if electrons is None and not double_occupancy:
        raise InputError("double_occupancy is for electrons. For bosons, set max_occupation = 1.")
    if max_occupation is None:
        return fermions(sites, numbers, electrons is not None, double_occupancy)
    if electrons is not None:
        raise InputError(
            "max_occupation is for bosons. Remove it, or for bosons beside the electrons give "
            'bosons = "any" or their number.'
        )
    return boson_space(sites, numbers, max_occupation)
