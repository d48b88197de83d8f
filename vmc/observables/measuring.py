"""Many observables from one set of samples."""

import math
from collections.abc import Iterator

import numpy as np

from vmc.engine.trained import Trained, check_same_sites
from vmc.observables.drawing import Draws, DrawSource, exact_draw
from vmc.observables.estimates import Estimate, Observables
from vmc.observables.jackknife import Arrays, Draw, Probe, jackknife
from vmc.observables.overlaps import Fidelity
from vmc.observables.spins import nearest_bonds
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.support import activity
from vmc.support.checks import pick
from vmc.support.tables import Table

DEFAULT_SAMPLES = 16_384
MARGIN, LARGEST_GROWTH = 1.15, 8
LARGEST_RENYI_ERROR = 0.25
# A variance with a larger relative error rests on under a hundred of the samples.
RARE_SAMPLES = 0.1


def observe(
    trained: Trained,
    probes: list[Probe],
    *,
    fidelity_with: Trained | None = None,
    samples: int = DEFAULT_SAMPLES,
    goals: float | dict[str, float] | None = None,
    max_samples: int = DEFAULT_SAMPLES,
    exact: bool = False,
    seed: int = 0,
) -> Observables:
    """What the probes find in a state. Call it inside `full_precision`.

    goals: errors to reach, for all or by name, with up to `max_samples`.
    """
    hamiltonian, notes, others = trained.stage.hamiltonian, list(trained.notes), []
    if other := fidelity_with:
        check_same_sites(trained, other)
        others.append(Draws(other, seed, role=1))
        spaces = trained.spin_hamiltonian.space, other.spin_hamiltonian.space
        probes = [*probes, Fidelity(others[0], *spaces, other.name)]
        notes += other.notes

    activity.doing("compiling the measurement")
    draws = Draws(trained, seed)
    noisy = [each for each in (draws, *others) if not each.is_sum]
    size = noisy[0].size if noisy else max_samples  # Sums over all states need one draw.
    found, count, short = sampled(draws, probes, goals, samples / size, max_samples // size)
    known = _exact_values(trained, probes) if exact and isinstance(hamiltonian, Hamiltonian) else {}

    estimates = {
        name: Estimate(_unboxed(value), _unboxed(error), _unboxed(known.get(name)))
        for name, (value, error) in found.items()
    }
    for name in estimates.keys() & {"energy", "lanczos_energy"}:
        estimates[name] = _shifted(estimates[name], hamiltonian.constant)
    notes += [warning for each in noisy for warning in each.warnings()]
    notes += [
        f"The error of {name} is still above the precision asked for. Raise max_samples."
        for name in short
    ]
    about = _geometry(hamiltonian) | {k: v for probe in probes for k, v in probe.about.items()}
    taken = count * size if noisy else 0
    return Observables(estimates, about, taken, [*notes, *_doubts(estimates)])


def _shifted(estimate: Estimate, constant: float) -> Estimate:
    exact = None if estimate.exact is None else estimate.exact + constant
    return Estimate(estimate.value + constant, estimate.error, exact)


def _geometry(hamiltonian: AnyHamiltonian) -> Table:
    lattice = getattr(hamiltonian, "lattice", None)
    positions = lattice.positions if lattice else None
    return {
        "positions": None if positions is None else positions.tolist(),
        "bonds": nearest_bonds(lattice).tolist(),
    }


def sums_of(probes: list[Probe], draw: Draw) -> Arrays:
    return {name: sums for probe in probes for name, sums in probe.sums(draw).items()}


def estimated(probes: list[Probe], sums: Arrays) -> dict[str, tuple[np.ndarray, ...]]:
    def values(means: Arrays) -> Arrays:
        found: Arrays = {}
        for probe in probes:
            found |= probe.values(means)
        return found

    found = jackknife(sums, values)
    if "lanczos_variance" in found:
        (variance, variance_error), (after, error) = found["variance"], found["lanczos_variance"]
        if variance_error > RARE_SAMPLES * variance:
            # What the step leaves of it lies on rarer samples yet, which may all have been missed.
            found["lanczos_variance"] = after, np.maximum(error, variance_error)
    return found


def sampled(
    draws: DrawSource,
    probes: list[Probe],
    goals: float | dict[str, float] | None,
    fewest: float,
    most: int,
) -> tuple[dict[str, tuple[np.ndarray, ...]], int, list[str]]:
    """The estimates, the number of draws behind them, and the names that fall short of `goals`."""
    sums, count, wanted = sums_of(probes, next(draws)), 1, math.ceil(fewest)
    names = list(estimated(probes, sums))
    if isinstance(goals, dict):
        goals = {pick("precision: the name", name, names): goal for name, goal in goals.items()}
    else:
        goals = dict.fromkeys(names, goals) if goals else {}
    while True:
        for done in range(count, wanted):
            activity.doing(
                f"measuring, at {done * draws.size:,} of {wanted * draws.size:,} samples"
            )
            sums = {name: sums[name] + new for name, new in sums_of(probes, next(draws)).items()}
        found, count = estimated(probes, sums), max(count, wanted)
        excess = {
            name: np.nan_to_num(found[name][1].max() / goal, nan=2) for name, goal in goals.items()
        }
        short = [name for name, ratio in excess.items() if ratio > 1]
        if not short or count >= most:
            return found, count, short
        # Aiming past the goal keeps the loop from ending on an error that is small by luck.
        wanted = min(
            math.ceil(count * min(MARGIN * max(excess.values()) ** 2, LARGEST_GROWTH)), most
        )


def _exact_values(trained: Trained, probes: list[Probe]) -> Arrays:
    activity.doing("working out the exact values")
    if not (draw := exact_draw(trained)):
        return {}
    known = [probe for probe in probes if probe.has_exact]
    return {name: value for name, (value, _) in estimated(known, sums_of(known, draw)).items()}


def _unboxed(array: np.ndarray | None) -> object:
    return array.item() if array is not None and not array.ndim else array


def _doubts(estimates: dict[str, Estimate]) -> Iterator[str]:
    if "renyi2" in estimates and not estimates["renyi2"].error < LARGEST_RENYI_ERROR:
        yield (
            "Too few swaps carry the Rényi entropy, so neither it nor its error bar can be "
            "trusted. Take more samples, or a smaller region."
        )
