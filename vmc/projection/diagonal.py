"""The observables that are functions of a configuration, under the names that `vmc.measure` has."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from vmc.observables.functions import OwnFunction
from vmc.observables.jackknife import Arrays
from vmc.observables.measuring import geometry
from vmc.observables.particles import ChargeCorrelations, Densities, fourier
from vmc.observables.probes import check_name_is_free
from vmc.observables.spins import (
    MOST_CORRELATED_SITES,
    check_sites,
    of_moments,
    order_patterns,
    plane_waves,
    spins_along_z,
)
from vmc.operators.algebra import Operator
from vmc.operators.expansion import Expansion
from vmc.operators.matrix_elements import tabulate
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.projection.sum_rule import couplings_along_z
from vmc.projection.symmetries import Symmetries, classes, pair_classes
from vmc.support.errors import InputError

POWERS = np.array([1, 2, 4])


class Alike:
    """Entries of an array that a symmetry makes equal. Only one sum is kept for each class."""

    def __init__(self, labels: np.ndarray) -> None:
        self._labels, self._counts = labels, np.bincount(labels.ravel())

    def packed(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._labels.ravel(), values.ravel()) / self._counts

    def unpacked(self, means: np.ndarray) -> np.ndarray:
        return means[..., self._labels]


class DiagonalObservables:
    """own: the user's operators and functions, by name.

    is_singlet: whether the state has no spin, so that ⟨Sᵢ·Sⱼ⟩ = 3⟨SᶻᵢSᶻⱼ⟩.
    """

    def __init__(
        self,
        hamiltonian: LatticeHamiltonian,
        symmetries: Symmetries,
        own: Mapping[str, Any],
        is_singlet: bool,
    ) -> None:
        self._hamiltonian, self._symmetries, self._is_singlet = hamiltonian, symmetries, is_singlet
        self._space = space = hamiltonian.space
        self._own = {name: self._function(name, each) for name, each in own.items()}
        self._patterns = order_patterns(hamiltonian) if space.can_turn_spins else {}
        self._waves, waves = plane_waves(hamiltonian.lattice)
        self._couplings = couplings_along_z(hamiltonian) if is_singlet else None
        self.has_sum_rule = self._couplings is not None
        self.about = geometry(hamiltonian) | waves

        # The entries s and then −s, so that a symmetry which reverses them only permutes those.
        modes, images = space.n_sites, symmetries.images
        both = [np.r_[sites, sites + modes] for sites, _ in images]
        both = [
            x if sign > 0 else np.roll(x, modes) for x, (_, sign) in zip(both, images, strict=True)
        ]
        self.singles, self.pairs = Alike(classes(both, 2 * modes)), None
        if hamiltonian.n_sites <= MOST_CORRELATED_SITES:
            self.pairs = Alike(pair_classes([sites for sites, _ in images], modes))

    def _function(self, name: str, given: Any) -> Callable[[np.ndarray], np.ndarray]:
        check_name_is_free(name, self._space)
        if not isinstance(given, Operator):
            return OwnFunction(name, given, self._space).at
        check_sites(name, given, self._space)
        expansion = Expansion(given, self._space)
        table = tabulate(expansion, self._space, conserves_sz=False)
        if len(table.moves) or expansion.not_hermitian():
            raise InputError(
                f"{name} is not a real function of the configuration, so forward walking cannot "
                "measure it. Use Z, Sz and n alone, or measure it in the trained state."
            )
        return lambda configs: table.diagonal(configs).real

    def orders(self, configs: np.ndarray) -> np.ndarray:
        """The uniform and any staggered magnetisation, with axes (configuration, pattern)."""
        patterns = np.reshape([*self._patterns.values()], (-1, self._hamiltonian.n_sites))
        return spins_along_z(self._space, configs) @ patterns.T / self._hamiltonian.n_sites

    def potential(self, configs: np.ndarray) -> np.ndarray:
        """The V of the sum rule, or zeros if there is none."""
        if self._couplings is None:
            return np.zeros(len(configs))
        return ((self._couplings @ configs.T) * configs.T).sum(axis=0)

    @np.errstate(invalid="ignore")  # A function of the user's may not be finite.
    def sums(self, configs: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Arrays:
        """Σ weight × value over the configurations."""
        own = self.own_values(self._symmetries.at_random(configs, rng)) if self._own else {}
        sums = {f"own {name}": np.tensordot(weights, x, 1) for name, x in own.items()}
        x, weights = configs[weights > 0].astype(float), weights[weights > 0]
        sums |= {
            "weight": weights.sum(),
            "potential": weights @ self.potential(x),
            "singles": self.singles.packed(np.r_[weights @ x, -weights @ x]),
            "moments": np.tensordot(weights, abs(self.orders(x))[..., None] ** POWERS, 1),
        }
        if self.pairs:
            sums["pairs"] = self.pairs.packed((weights * x.T) @ x)
        if self._space.has_particles and self._space.site_states.shape == (4, 2):  # type: ignore[attr-defined]
            sums["double_occupancy"] = weights @ ((x[:, ::2] > 0) & (x[:, 1::2] > 0)).mean(axis=1)
        return sums

    def own_values(self, configs: np.ndarray) -> Arrays:
        return {name: function(configs.astype(np.int32)) for name, function in self._own.items()}

    @property
    def names(self) -> list[str]:
        sums = self.sums(self._space.first_config()[None], np.ones(1), np.random.default_rng(0))
        means = {name: np.array([x]) for name, x in sums.items()}
        return [*self.values(means | {"moments": means["moments"] + 1})]

    def values(self, means: Arrays) -> Arrays:
        """From those sums over the weight, for each replica along the first axis."""
        singles = self.singles.unpacked(means["singles"])[:, : self._space.n_sites]
        pairs = self.pairs.unpacked(means["pairs"]) if self.pairs else None
        values = self._of_particles(means, singles, pairs) if self._space.has_particles else {}
        if self._space.can_turn_spins:
            values |= self._of_spins(means, singles, pairs)
        return values | {name: means[f"own {name}"] for name in self._own}

    def _of_spins(self, means: Arrays, singles: np.ndarray, pairs: np.ndarray | None) -> Arrays:
        along_z = spins_along_z(self._space, np.eye(self._space.n_sites))
        values = {"sz": (singles @ along_z).round(13) + 0.0}
        values["mz"] = values["sz"].mean(axis=1).round(13) + 0.0
        for prefix, moments in zip(
            self._patterns, means["moments"].transpose(1, 2, 0), strict=True
        ):
            values |= {prefix + "mz_abs": moments[0]} | of_moments(prefix, *moments[1:])
        if pairs is not None:
            values["szsz"] = along_z.T @ pairs @ along_z
            if self._waves is not None:
                values["structure_factor_z"] = fourier(self._waves, values["szsz"]).round(12) + 0.0
        for whole, along in [("ss", "szsz"), ("structure_factor", "structure_factor_z")]:
            if self._is_singlet and along in values:
                values[whole] = 3 * values[along]
        return values

    def _of_particles(self, means: Arrays, singles: np.ndarray, pairs: np.ndarray | None) -> Arrays:
        """The number on a site is its entries' half sum, plus an offset."""
        space, hamiltonian = self._space, cast(ParticleHamiltonian, self._hamiltonian)
        halves = np.repeat(np.eye(hamiltonian.n_sites), space.modes_per_site, axis=0) / 2
        offset = space.modes_per_site * (space.levels - 1) / 2
        density = singles @ halves + offset
        values = Densities(hamiltonian).values(means | {"density": density})
        if pairs is not None:
            nn = halves.T @ pairs @ halves + offset * (
                density[:, None] + density[..., None] - offset
            )
            values |= ChargeCorrelations(hamiltonian).values({"nn": nn, "density": density})
        return values
