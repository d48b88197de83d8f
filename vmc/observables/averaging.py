"""The group that a state's observables are averaged over, and what is said about it.

A level of H has all of its symmetries, though a state in it, or near it, need not. The mean of ⟨O⟩
over the group is the same in every state of a level that the symmetries alone make degenerate.
"""

import functools
import re
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from vmc.engine.trained import Trained
from vmc.observables.drawing import Draws, exact_draw
from vmc.observables.estimates import Estimate
from vmc.observables.jackknife import Arrays, Draw, Probe
from vmc.observables.moments import MOST_MODES, total_spin_squared
from vmc.support import activity
from vmc.symmetry.full_group import FullGroup
from vmc.symmetry.group_search import GroupSearch

# Before the name of the state's own value, where the name alone has the mean.
OWN = "own:"
# Their entries are of order one. The others either follow from them or are the user's.
LOCAL = re.compile(r"s[xyz]|sxsx|sysy|szsz|bond_ss|chirality|density|nn|one_body(_up|_down)?")
# Every trained state is a little off. Among 10⁴ entries, one is by 6 errors in 10³ measurements.
SMALLEST_BREAKING, ERRORS_OF_BREAKING = 0.01, 6
# Over the mean of S². It is 0 in a multiplet, and from 1 to √2 where a singlet has ordered.
SPREAD_OF_ORDER = 2 / 3
DOUBLET, TRIPLET = 0.75, 2  # Their S².
# Of S². Other spins then have amplitudes of 1% at most.
PURE_SINGLET = 5e-4


@runtime_checkable
class HasMeans(Protocol):
    """A probe that was made with the group."""

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        """Those of its values that have a mean over the group, as that mean."""


class Averaged:
    """A probe's means under their names, and the state's own values under `OWN` and those."""

    def __init__(self, probe: Probe, group: FullGroup) -> None:
        self._probe, self._group = probe, group
        self.has_exact, self.about = probe.has_exact, probe.about

    def sums(self, draw: Draw) -> Arrays:
        return self._probe.sums(draw)

    def values(self, means: Arrays) -> Arrays:
        own = self._probe.values(means)
        if not isinstance(self._probe, HasMeans):
            return own
        averaged = self._probe.mean_values(means, self._group)
        # A ratio of moments may be 0/0 in the state, and not in the mean.
        missing = np.full(len(means["weight"]), np.nan)
        return own | averaged | {OWN + name: own.get(name, missing) for name in averaged}


class Averaging:
    """The symmetries of a state's Hamiltonian that keep the quantum numbers which were named."""

    def __init__(self, trained: Trained, seed: int) -> None:
        self._trained, self._seed = trained, seed
        self._space = trained.spin_hamiltonian.space
        activity.doing("finding the symmetries of H")
        self._search = GroupSearch(trained.spin_hamiltonian, trained.named)
        self._is_isotropic = len(self._search.axes) == 3
        self.group = self._search.group(self._is_isotropic and self._is_singlet())

    @functools.cached_property
    def exact_draw(self) -> Draw | None:
        return exact_draw(self._trained)

    @functools.cached_property
    def _spin_squared(self) -> tuple[float, float] | None:
        """The mean and the spread of S²: in the exact state, or else in the trained one."""
        if self._space.n_sites > MOST_MODES:
            return None
        draw = self.exact_draw
        return total_spin_squared(self._space, draw) if draw else self._trained_spin_squared()

    def _trained_spin_squared(self) -> tuple[float, float] | None:
        return total_spin_squared(self._space, next(Draws(self._trained, self._seed, role=2)))

    @property
    def keeps_rotations(self) -> bool:
        """Whether the trained state itself is a singlet, and not just its level."""
        if not self.group.is_singlet:
            return False
        own = self._trained_spin_squared() if self.exact_draw else self._spin_squared
        return own is not None and abs(own[0]) < PURE_SINGLET

    def _is_singlet(self) -> bool:
        """A multiplet has a sharp S² that is not zero. Order mixes a singlet with many spins."""
        if self._space.fixed_sz or not self._spin_squared:
            return False
        mean, spread = self._spin_squared
        if self.exact_draw or not self._space.has_whole_spin:
            return mean < (1e-6 if self.exact_draw else DOUBLET / 2)
        # Above the ground state, the lowest of those spins need not be zero.
        is_lowest = not (self._trained.is_excited or self._trained.named.symmetry.asked)
        return mean < TRIPLET / 2 or (is_lowest and spread > SPREAD_OF_ORDER * mean)

    def statements(self, probes: list[Probe], means: Arrays, own: dict[str, Estimate]) -> list[str]:
        """What the values are means over, and what the state breaks.

        means: of all samples, as one replica. own: the state's own values.
        """
        parts = self.group.parts()
        first = f"Values are means over {_listed([*parts])}." if parts else ""
        said = [first, *self._about_the_level()]
        broken = {name: _changed(probes, means, own, part) for name, part in parts.items()}
        if shown := [f"{name} (in {where})" for name, where in broken.items() if where]:
            said.append(
                f"The state itself breaks {_listed(shown)}. That can be order, one member of a "
                "degenerate level, or an error of the wavefunction."
            )
        return list(filter(None, said))

    def _about_the_level(self) -> Iterator[str]:
        group, sz, named = self.group, self._space.fixed_sz, self._trained.named
        if named.symmetry.asked and group.layers:
            yield f"Only what keeps {named.symmetry} is averaged over."
        if group.is_singlet and not self.exact_draw:
            mean, spread = self._spin_squared or (0, 0)
            if mean > TRIPLET / 2:
                yield (
                    f"The level is taken to be a singlet, as the state's S² of {mean:.3g} spreads "
                    f"by {spread:.3g}, and that of a multiplet is sharp."
                )
        elif self._is_isotropic and not group.is_singlet:
            yield from self._about_the_multiplet()
        elif sz and not named.has_sz and any(g.spin[2, 2] < 0 for _, x in group.layers for g in x):
            yield (
                f"The level has total Sz = ±{abs(sz):g}, and the mean is over both, so mz is 0. "
                f"For one of them, take the own values, or name total_sz = {sz:g} in the run."
            )

    def _about_the_multiplet(self) -> Iterator[str]:
        level = "The level may be a multiplet"
        if self._spin_squared:
            spin = (0.25 + max(self._spin_squared[0], 0)) ** 0.5 - 0.5
            level = f"The level is a multiplet, of total spin {spin:.3g}"
            level += "" if self.exact_draw else " in the trained state"
        if self.group.is_isotropic:
            yield (
                f"{level}. The mean is over all of its members, so ⟨S⟩ and mz are 0, and its "
                "moment shows in mz2 and total_spin_squared. For one member, name its total_sz in "
                "the run."
            )
        else:
            yield f"{level}. The run names a member, so other rotations are not averaged over."


def _changed(
    probes: list[Probe], means: Arrays, own: dict[str, Estimate], part: FullGroup
) -> str | None:
    """The name of the local observable that a part of the group changes most, if it changes any."""
    changes = {}
    for probe in probes:
        with np.errstate(all="ignore"):
            found = probe.mean_values(means, part) if isinstance(probe, HasMeans) else {}
        for name in filter(LOCAL.fullmatch, found):
            change = abs(found[name][0] - own[name].value)
            floor = np.maximum(SMALLEST_BREAKING, ERRORS_OF_BREAKING * own[name].error)
            if (change > floor).any():
                changes[name] = change[change > floor].max()
    return max(changes, key=lambda name: round(changes[name], 9), default=None)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
