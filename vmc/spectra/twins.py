"""Channels that a symmetry of H makes equal, such as Sᶻ, S⁺ and S⁻ of a singlet.

Only the first of them needs a large basis. The others add their weights to its poles.
"""

import numpy as np

from vmc.spaces.spins import SpinSpace
from vmc.spectra.poles import SIGNIFICANT, Found, error_of
from vmc.spectra.sources import Channel
from vmc.symmetry.full_group import FullGroup

# How well weights and first moments must agree, unless the ground state is known to be a singlet.
ALIKE = 0.05
# A channel with less of the weight at a point has no poles to share.
DARK = 0.01

ByPoint = dict[int, Found]


def twin_sets(
    channels: list[Channel], found: list[ByPoint], group: FullGroup, space: SpinSpace
) -> list[list[int]]:
    """found: for each channel, from the probed operator alone."""
    elements = (g for _, layer in group.layers for g in layer)
    can_reverse = group.is_isotropic or any(g.spin[2, 2] < 0 for g in elements)

    def are_twins(first: int, second: int) -> bool:
        ours, theirs = channels[first], channels[second]
        kinds = {(each.sign, each.particles_added) for each in (ours, theirs)}
        if len(kinds) > 1 or found[first].keys() != found[second].keys():
            return False
        if group.is_singlet and _is_a_spin(ours) and _is_a_spin(theirs):
            return True
        is_reversed = sorted(map(abs, ours.charge)) == sorted(map(abs, theirs.charge))
        are_images = group.is_singlet or (can_reverse and is_reversed and not space.fixed_sz)
        return are_images and _are_alike(found[first], found[second])

    sets: list[list[int]] = []
    for number in range(len(channels)):
        if own := next((each for each in sets if are_twins(each[0], number)), None):
            own.append(number)
        else:
            sets.append([number])
    return sets


def _is_a_spin(channel: Channel) -> bool:
    """Whether its operators are components of single spins, and so hold total spin 1 alone."""
    return all(len(seed) == 1 and seed[0][0].startswith("S") for seed in channel.seeds)


def shared_poles(solved: ByPoint, alone: list[ByPoint], first: Channel) -> list[ByPoint]:
    """The first channel's poles for each twin, with that twin's own weight.

    solved: the first channel in a large basis. alone: each twin, from the probed operator alone.
    """
    found: list[ByPoint] = [{} for _ in alone]
    each = np.array(list(map(moments_of, alone)))
    for point, moments in zip(sorted(solved), np.moveaxis(each, -1, 0), strict=True):
        poles, own, pooled = solved[point], moments[0], moments.sum(axis=0)
        is_dark = (own[:, 0] <= DARK * pooled[:, 0]).any() or not poles.lines.weight.any()
        if not (is_dark or first.particles_added) and (own > 0).all() and (pooled > 0).all():
            poles = _with_mean_times(poles, pooled[:, 1] / pooled[:, 0] * own[:, 0] / own[:, 1])
        found[0][point] = poles
        for twin, rough in zip(found[1:], alone[1:], strict=True):
            twin[point] = rough[point] if is_dark else poles.with_weight_of(rough[point])
    return found


def _with_mean_times(found: Found, factors: np.ndarray) -> Found:
    """With the mean frequency of all twins together, if that is clearly another.

    An ordered state that is no singlet has its own in each channel. It is higher along the order,
    where there is more continuum. It is lower at the ordering vector, whose one mode is too stiff
    across the order.
    """
    if abs(factors[0] - 1) <= SIGNIFICANT * error_of(factors):
        return found
    lines, factors = found.lines, factors[:, None]
    if factors[0] < 1:
        earlier = found.earlier._replace(omega=found.earlier.omega * factors)
        return found._replace(lines=lines._replace(omega=lines.omega * factors), earlier=earlier)

    def mean_of(weights: np.ndarray) -> np.ndarray:
        return (weights * lines.omega).sum(axis=1, keepdims=True) / _total(weights)

    mean = mean_of(lines.weight)
    upper = lines.weight * (lines.omega > factors * mean)
    if not _total(upper).all():
        return found
    moved = (factors - 1) * mean / (mean_of(upper) - mean)
    weight = (1 - moved) * lines.weight + moved * upper * _total(lines.weight) / _total(upper)
    return found._replace(lines=lines._replace(weight=weight))


def _total(weights: np.ndarray) -> np.ndarray:
    return weights.sum(axis=1, keepdims=True)


def moments_of(found: ByPoint) -> np.ndarray:
    """The weight and the first moment of the lines, with axes (replica, moment, point)."""
    lines = [found[point].lines for point in sorted(found)]
    return np.transpose([(x.weight.sum(axis=1), (x.weight * x.omega).sum(axis=1)) for x in lines])


def _are_alike(first: ByPoint, second: ByPoint) -> bool:
    """Whether both moments agree at every point, but for one factor."""
    ours, theirs = moments_of(first), moments_of(second)
    if not (ours[0, 0].any() and theirs[0, 0].any()):
        return False
    ours, theirs = (x / x[:, :1].sum(axis=2, keepdims=True) for x in (ours, theirs))
    sizes = abs(theirs[0]) + abs(theirs[0]).mean(axis=1, keepdims=True)
    allowed = ALIKE * sizes / 2 + SIGNIFICANT * error_of(ours - theirs)
    return bool((abs(ours - theirs)[0] <= allowed).all())
