"""Differences between the levels of a sweep over sectors, as curves along its coupling."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from vmc.phases.scan import Curve, Family, Scan, grouped, label_of
from vmc.support.tables import Table
from vmc.sweeps.sizes import lowest_by

# The energy and its error at each coupling, with the keys that name the level.
Level = tuple[Table, dict[float, tuple[float, float]]]


def level_differences(scan: Scan, most: float) -> Iterator[Family]:
    """For each pair of levels, unless a size has over `most` of them.

    Two levels are a pair whatever their quantum numbers, which may change with the size. Of more,
    a size counts only if they are named as those of the largest are.
    """
    for point, sizes in _levels(scan):
        names = [label_of(keys) for keys, _ in sizes[-1][1]]
        for lower, upper in itertools.combinations(names if len(names) <= most else [], 2):
            curves = []
            for length, levels in sizes:
                own = {label_of(level[0]): level for level in levels}
                if own.keys() != {*names} and len(own) == len(names) == 2:
                    own = dict(zip(names, levels, strict=True))
                if {lower, upper} <= own.keys():
                    curves.append(_difference(length, own[upper], own[lower]))
            curves = [curve for curve in curves if len(curve.couplings) > 1]
            yield Family(f"E({upper}) − E({lower})", point, curves, scan.energy_method)


def scaled_gaps(scan: Scan, most: float) -> Iterator[Family]:
    """L × the gap, whose curves cross at a critical point with the dynamical exponent z = 1."""
    families = list(scan.families("gap"))
    for point, sizes in [] if families else _levels(scan):
        curves = []
        for length, levels in sizes:
            couplings = sorted({x for _, energies in levels for x in energies})
            each = ((x, sorted(own[x] for _, own in levels if x in own)) for x in couplings)
            gaps = [(x, e[1][0] - e[0][0], math.hypot(e[0][1], e[1][1])) for x, e in each if e[1:]]
            curves += [Curve.of(length, gaps)] if len(gaps) > 1 and len(levels) <= most else []
        families.append(Family("gap", point, curves, scan.energy_method))
    for family in families:
        scaled = [
            x._replace(values=x.length * x.values, errors=x.length * x.errors)
            for x in family.curves
        ]
        yield family._replace(name="L × gap", curves=scaled)


def _levels(scan: Scan) -> Iterator[tuple[Table, list[tuple[float, list[Level]]]]]:
    """For each size its levels, from the lowest at the first coupling that all of them have."""
    for point, rows in scan.groups(scan.model_keys) if scan.along and scan.level_keys else []:
        sizes = []
        for length, own in scan.by_length(list(filter(scan.has_energy, rows))):
            levels: list[Level] = [
                (keys, {row[scan.along]: scan.energy(row) for row in lowest_by(runs, scan.along)})
                for keys, runs in grouped(own, scan.level_keys)
            ]
            if shared := set.intersection(*(set(energies) for _, energies in levels)):
                order = np.argsort([energies[min(shared)][0] for _, energies in levels])
                sizes.append((length, [levels[k] for k in order]))
        if sizes:
            yield point, sizes


def _difference(length: float, upper: Level, lower: Level) -> Curve:
    pairs = ((x, upper[1][x], lower[1][x]) for x in upper[1].keys() & lower[1].keys())
    return Curve.of(length, ((x, a[0] - b[0], math.hypot(a[1], b[1])) for x, a, b in pairs))
