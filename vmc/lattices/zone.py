"""The wave vectors that fit a cluster, and the usual path among them."""

import itertools

import numpy as np

from vmc.lattices.crystal import Crystal, cells_within


def zone_periods(crystal: Crystal) -> np.ndarray:
    """The reciprocal vectors. With several sites in a cell S(q) does not repeat from one Brillouin
    zone to the next, so they are doubled. Layers count as a further axis.
    """
    if crystal.stack:
        layer, step = crystal.stack
        return np.vstack([zone_periods(layer), 2 * np.pi * step / (step @ step)])
    return 2 * np.pi * _width(crystal) * np.linalg.pinv(crystal.vectors).T


def _width(crystal: Crystal) -> int:
    return 1 if len(crystal.basis) == 1 else 2


def wave_vectors(crystal: Crystal) -> np.ndarray:
    """Cartesian q with exp(iq·T) = 1 for the cluster's periods T, each its shortest image."""
    if crystal.stack:
        return np.vstack([wave_vectors(crystal.stack[0]) + q for q in _across_layers(crystal)])
    reciprocal = 2 * np.pi * crystal.to_laps.T
    vectors = cells_within(_width(crystal) * crystal.periods.T) @ reciprocal
    images = vectors[:, None] + crystal.steps[::-1] @ zone_periods(crystal)
    # Of equals, the first is the one furthest along the axes, so (π, π) stands for all corners.
    shortest = np.linalg.norm(images, axis=-1).round(9).argmin(axis=1)
    return images[np.arange(len(images)), shortest].round(12) + 0.0


def _across_layers(crystal: Crystal) -> np.ndarray:
    """The wave vectors of a ring with as many sites as there are layers."""
    assert crystal.stack
    count = len(crystal.basis) // len(crystal.stack[0].basis)
    shares = np.arange(count) / count
    return np.outer(shares - (shares > 0.5), zone_periods(crystal)[-1]).round(12) + 0.0


def zone_path(crystal: Crystal, vectors: np.ndarray) -> dict[str, list]:
    """The usual path through the zone, by the distance along it.

    It returns the `corners`, with their labels, and the `points` of `vectors` that lie on it, each
    by its row. A leg that passes no more than its ends takes the points that are nearest to it.
    """
    corners = _corners(crystal)
    images = vectors[:, None] + crystal.steps @ zone_periods(crystal)[: len(crystal.periods)]
    spacing = np.linalg.norm(2 * np.pi * crystal.to_laps.T, axis=1).min()
    points: dict[float, int] = {}
    ends = [0.0]
    for (_, start), (_, end) in itertools.pairwise(corners):
        length = float(np.linalg.norm(end - start))
        along = (images - start) @ (end - start) / length
        across = np.linalg.norm(images - start - along[..., None] * (end - start) / length, axis=-1)
        across[(along < -1e-6) | (along > length + 1e-6)] = np.inf
        is_on = across < 1e-4
        is_on = is_on if is_on.sum() > 1 else across <= 0.5 * spacing
        for row, image in sorted(np.argwhere(is_on).tolist(), key=lambda at: -across[*at]):
            points[round(ends[-1] + float(along[row, image]), 5) + 0] = row
        ends.append(ends[-1] + length)
    return {
        "corners": [(label, end) for (label, _), end in zip(corners, ends, strict=True)],
        "points": [(row, distance) for distance, row in sorted(points.items())],
    }


def _corners(crystal: Crystal) -> list[tuple[str, np.ndarray]]:
    """Of the zone of `zone_periods`, which is the second one if a cell has several sites."""
    if crystal.stack:  # First with all layers in phase, and then with them opposed.
        own, across = _corners(crystal.stack[0]), _across_layers(crystal)
        opposed = across[len(across) // 2]
        return own + [(_in_pi(q + opposed), q + opposed) for _, q in own[::-1]]
    periods = zone_periods(crystal)
    origin = ("Γ", 0 * periods[0])
    if len(periods) == 1:
        return [(_in_pi(share * periods[0]), share * periods[0]) for share in (0, 0.5, 1)]
    first, second = periods[:2]
    sizes = np.linalg.norm(periods, axis=1)
    cosine = first @ second / sizes[0] / sizes[1]
    if len(periods) == 2 and np.allclose([abs(cosine), sizes[0]], [0.5, sizes[1]], atol=1e-4):
        beside = np.sign(cosine) * second
        named = [("K", (first + beside) / 3), ("M" if _width(crystal) == 1 else "Γ", first / 2)]
    else:
        ends = np.cumsum(periods, axis=0) / 2
        named = [(_in_pi(end), end) for end in ends]
    # The second zone's points are primed, as they are in scattering experiments.
    prime = "′" * (_width(crystal) > 1)
    return [origin, *((x + prime * x.isalpha(), q) for x, q in named), origin]


def _in_pi(vector: np.ndarray) -> str:
    parts = [f"{round(x / np.pi, 6) + 0:.3g}" for x in vector]
    parts = [{"0": "0", "1": "π", "-1": "−π"}.get(x, x + "π") for x in parts]
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"
