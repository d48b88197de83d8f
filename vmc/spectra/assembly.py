"""The poles at each point, from the lines of all channels, and the checks on them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vmc.spectra.poles import (
    SIGNIFICANT,
    Found,
    Lines,
    Resolution,
    error_of,
    joined,
    merged,
    shifts,
    total,
)
from vmc.spectra.sources import Channel

# Of the largest weight at any point: what is rounding, and what is too weak to need settling.
NOTHING, WEAK = 1e-8, 1e-2
# A pole has settled if a larger basis moves it by under this part of its frequency.
SETTLED = 0.02


class Findings(NamedTuple):
    """What each channel adds at each of its points."""

    channels: list[tuple[Channel, dict[int, Found]]]
    resolution: Resolution


class Point(NamedTuple):
    """poles: in order of frequency. signs: of each one's channel.

    shifts: how far each lies from the nearest pole of a smaller basis.
    below: the weight that was found at negative frequencies, and counted as elastic.
    moments: Σ weight and Σ weight × frequency, as they were measured with no basis.
    """

    poles: Lines
    signs: np.ndarray
    shifts: np.ndarray
    elastic: Float[np.ndarray, " replicas"]
    below: float
    moments: Float[np.ndarray, "replicas 2"]

    @property
    def weight(self) -> Float[np.ndarray, " replicas"]:
        return self.poles.weight.sum(axis=1)


class Assembled(NamedTuple):
    """unsettled: for the points where a leading pole still moves, by how much it does."""

    points: list[Point]
    unsettled: dict[int, float]

    @property
    def noise(self) -> float:
        """The largest relative sampling error of a point's weight, or of its strongest pole."""
        least, found = WEAK * np.median([x.weight[0] for x in self.points]), [0.0]
        for point in (x for x in self.points if x.weight[0] > least):
            strongest = point.poles.omega[:, point.poles.weight[0].argmax()]
            found += [float(error_of(x) / (abs(x[0]) or 1)) for x in (point.weight, strongest)]
        return max(found)


def by_point(channel: Channel, found: Sequence[Found | None]) -> dict[int, Found]:
    """found: for each source."""
    each = defaultdict(list)
    for source, own in zip(channel.sources, found, strict=True):
        if own is not None:
            each[source.point].append(own)
    return {point: total(own) for point, own in each.items()}


def assembled(
    findings: Findings, count: int, may_go_down: Callable[[Channel], bool] | None = None
) -> Assembled:
    """may_go_down: whether a channel's sector may hold lower states, beside those of particles."""
    every = [found for _, own in findings.channels for found in own.values()]
    largest = max((x.lines.weight[0].sum() + x.elastic[0] for x in every), default=0.0)
    replicas = len(every[0].elastic) if every else 1
    points = []
    for point in range(count):
        parts = defaultdict(list)
        for channel, own in findings.channels:
            if point in own:
                cut = -np.inf if channel.particles_added else findings.resolution.width / 4
                lowest = -cut if may_go_down and may_go_down(channel) else -np.inf
                parts[channel.sign].append(_split(own[point], lowest, cut))
        points.append(_point(parts, findings.resolution, NOTHING * largest, replicas))
    least = WEAK * np.median([point.weight[0] for point in points])
    moved = (_movement(x, findings.resolution) if x.weight[0] > least else 0 for x in points)
    return Assembled(points, {point: shift for point, shift in enumerate(moved) if shift})


def _split(found: Found, lowest: float, cut: float) -> tuple[Found, float]:
    """Lines between these frequencies become elastic. Their weight well below zero is returned."""
    lines, earlier = found.lines, found.earlier
    noise = SIGNIFICANT * error_of(lines.omega)
    is_below = lines.omega[0] < -4 * abs(cut) - noise
    # A strong line that is zero within its noise must be elastic in every replica.
    is_strong = lines.weight[0] > WEAK * lines.weight[0].sum()
    is_zero = is_strong & (abs(lines.omega[0]) <= cut + np.minimum(noise, 8 * cut))
    cut = (abs(lines.omega[:, is_zero]).clip(max=16 * cut)).max(initial=cut)

    def is_elastic(own: Lines) -> np.ndarray:
        return (own.omega >= lowest) & (own.omega <= cut)

    weights = lines.weight * is_elastic(lines)
    moments = found.moments - np.transpose([weights, weights * lines.omega]).sum(axis=0)
    above = [Lines(x.omega, x.weight * ~is_elastic(x)) for x in (lines, earlier)]
    inelastic = Found(above[0], above[1], found.elastic + weights.sum(axis=1), moments)
    return inelastic, float(weights[0] @ is_below)


def _point(
    parts: dict[int, list[tuple[Found, float]]], resolution: Resolution, least: float, replicas: int
) -> Point:
    poles, signs, moved = [Lines(*np.zeros((2, replicas, 0)))], list[int](), list[float]()
    elastic, below, moments = np.zeros(replicas), 0.0, np.zeros((replicas, 2))
    for sign, each in parts.items():
        found = total([own for own, _ in each])
        elastic, below = elastic + found.elastic, below + sum(weight for _, weight in each)
        if found.lines.weight[0].sum() > least:
            own = merged(found.lines, resolution)
            poles.append(Lines(sign * own.omega, own.weight))
            signs += [sign] * own.omega.shape[1]
            moved += [*shifts(own, merged(found.earlier, resolution))]
            moments = moments + found.moments * [1, sign]
    whole = joined(poles)
    order = np.argsort(whole.omega[0])
    ordered = Lines(whole.omega[:, order], whole.weight[:, order])
    elastic = elastic * (elastic[0] > least)
    return Point(ordered, np.array(signs)[order], np.array(moved)[order], elastic, below, moments)


def _movement(point: Point, resolution: Resolution) -> float:
    """Of the lowest pole of each sign, and of one with over half the weight. 0 if it is small."""
    omega, weight = point.poles.omega[0], point.poles.weight[0]
    is_leading = weight > weight.sum() / 2
    for sign in set(point.signs.tolist()):
        own = np.flatnonzero(point.signs == sign)
        is_leading[own[(sign * omega[own]).argmin()]] = True
    allowed = np.maximum(SETTLED * abs(omega), resolution.width) + error_of(point.poles.omega)
    return float(point.shifts[is_leading & (point.shifts > allowed)].max(initial=0))
