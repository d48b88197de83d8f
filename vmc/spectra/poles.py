"""From the eigenvalues and weights of several excitations to one list of poles."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vmc.observables.jackknife import standard_error

SIGNIFICANT = 3  # Standard errors.


class Lines(NamedTuple):
    """Frequencies and their weights. The first replica has all samples. Others lack a block."""

    omega: Float[np.ndarray, "replicas lines"]
    weight: Float[np.ndarray, "replicas lines"]


class Found(NamedTuple):
    """What one source adds to the spectrum at a point.

    lines: from the whole basis. earlier: from a smaller one.
    elastic: the weight |⟨A⟩|², for each replica.
    moments: ⟨A†A⟩ less that, and ⟨A†[H, A]⟩, from other samples than the lines.
    """

    lines: Lines
    earlier: Lines
    elastic: Float[np.ndarray, " replicas"]
    moments: Float[np.ndarray, "replicas 2"]

    def times(self, factor: np.ndarray | float) -> "Found":
        """factor: on all weights, for each replica or for all."""
        factors = np.reshape(factor, (-1, 1))
        lines, earlier = (Lines(x.omega, x.weight * factors) for x in (self.lines, self.earlier))
        return Found(lines, earlier, self.elastic * factors[:, 0], self.moments * factors)

    def with_weight_of(self, other: "Found") -> "Found":
        """These lines, scaled to the total of the other's, and with its elastic part."""
        ours, theirs = (x.lines.weight.sum(axis=1) for x in (self, other))
        return self.times(theirs / ours)._replace(elastic=other.elastic, moments=other.moments)


class Resolution(NamedTuple):
    """width: lines that are this close are one pole. share: the least that the lowest must hold."""

    width: float
    share: float


def error_of(replicas: np.ndarray) -> np.ndarray:
    """It is zero for an exact sum, which has one replica."""
    return standard_error(replicas) if len(replicas) > 1 else np.zeros(replicas.shape[1:])


def joined(each: list[Lines]) -> Lines:
    return Lines(*(np.hstack(parts) for parts in zip(*each, strict=True)))


def total(each: list[Found]) -> Found:
    lines, earlier, elastic, moments = zip(*each, strict=True)
    return Found(joined([*lines]), joined([*earlier]), np.sum(elastic, 0), np.sum(moments, 0))


def merged(lines: Lines, resolution: Resolution) -> Lines:
    """Lines that cannot be told apart as one, in order of frequency.

    A pole whose weight is noise is dropped, and so is a faint one below all others. The nearest
    pole takes its weight, and does not move.
    """
    omega, weight = lines.omega[0], lines.weight[0]
    widths = resolution.width + np.minimum(SIGNIFICANT * error_of(lines.omega), resolution.width)
    is_free, found = weight > 0, []
    for line in np.argsort(-weight):
        if is_free[line]:
            is_near = is_free & (abs(omega - omega[line]) <= widths[line] + widths)
            centre = np.average(omega[is_near], weights=weight[is_near])
            found.append((centre, abs(omega[is_near] - centre).max() + widths[line]))
            is_free &= ~is_near
    if not found:
        return Lines(lines.omega[:, :0], lines.weight[:, :0])
    centres, reaches = np.array(sorted(found)).T
    weights = _gathered(lines, centres, reaches).weight
    is_kept = weights[0] > SIGNIFICANT * error_of(weights)
    is_kept &= weights[0] > resolution.share**2 * weight.sum()
    is_kept &= np.maximum.accumulate(is_kept & (weights[0] >= resolution.share * weight.sum()))
    is_kept[weights[0].argmax()] = True
    return _gathered(lines, centres[is_kept], reaches[is_kept])


def _gathered(lines: Lines, centres: np.ndarray, reaches: np.ndarray) -> Lines:
    """Each replica's lines go to the nearest centre, so they may change order between replicas."""
    nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, lines.omega)
    distances = abs(lines.omega - centres[nearest])
    own = lines.weight * (distances <= reaches[nearest])
    sums = np.zeros((3, len(nearest), len(centres)))
    for total, values in zip(sums, (lines.weight, own, own * lines.omega), strict=True):
        np.add.at(total, (np.arange(len(nearest))[:, None], nearest), values)
    # A replica with no line within reach counts as having moved that far.
    omega = np.divide(sums[2], sums[1], out=0 * sums[2] + centres + reaches, where=sums[1] > 0)
    return Lines(omega, sums[0])


def shifts(poles: Lines, earlier: Lines) -> np.ndarray:
    """How far each pole lies from the nearest one of a smaller basis."""
    return abs(poles.omega[0][:, None] - earlier.omega[0]).min(axis=1, initial=np.inf)
