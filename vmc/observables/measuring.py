"""Many observables from one set of samples."""

import math
import time

import numpy as np

from vmc.engine.trained import Trained, check_same_sites
from vmc.observables.averaging import OWN, Averaged, Averaging
from vmc.observables.drawing import Draws, DrawSource, exact_draw
from vmc.observables.energies import RARE_SAMPLES, Energy
from vmc.observables.estimates import Estimate, Observables
from vmc.observables.jackknife import Arrays, Draw, Probe, jackknife
from vmc.observables.overlaps import Fidelity, Renyi
from vmc.observables.spins import nearest_bonds
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.sampling.settings import MAX_FINAL_SAMPLES
from vmc.support import activity
from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.support.tables import Table

DEFAULT_SAMPLES = 16_384
# Each block's image of an operator sets up the model anew, which costs as much as 25 samples.
JOINED_SAMPLES, FEWEST_DRAWS = 2048, 8
MARGIN, LARGEST_GROWTH = 1.15, 8
# With a larger error, too few swaps carry the entropy for that error to hold.
LARGEST_RENYI_ERROR = 0.25
# An error that is not finite after this many samples will hardly become so.
MOST_FRUITLESS_SAMPLES = 2**20
SECOND_STEP = ("lanczos2_energy", "lanczos2_variance")


def observe(
    trained: Trained,
    probes: list[Probe],
    *,
    fidelity_with: Trained | None = None,
    samples: int = DEFAULT_SAMPLES,
    goals: float | dict[str, float] | None = None,
    max_samples: int | None = None,
    averaging: Averaging | None = None,
    exact: bool = False,
    mixed: bool = True,
    seed: int = 0,
) -> Observables:
    """What the probes find in a state. Call it inside `full_precision`.

    goals: errors to reach, for all or by name, with up to `max_samples` if that is given.
    averaging: of the group that the probes were made with.
    mixed: as for `Draws`.
    """
    hamiltonian, notes, others = trained.stage.hamiltonian, list(trained.notes), []
    joined = min(samples // FEWEST_DRAWS, JOINED_SAMPLES) if averaging else 0
    if other := fidelity_with:
        check_same_sites(trained, other)
        others.append(Draws(other, seed, role=1, joined=joined))
        spaces = trained.spin_hamiltonian.space, other.spin_hamiltonian.space
        probes = [*probes, Fidelity(others[0], *spaces, other.name)]
        notes += other.notes

    activity.doing("compiling the measurement")
    draws = Draws(trained, seed, joined=joined, mixed=mixed)
    noisy = [each for each in (draws, *others) if not each.is_sum]
    size = noisy[0].size if noisy else None  # Sums over all states need one draw.
    counts = draw_counts(size, samples, max_samples)
    measured = [Averaged(probe, averaging.group) if averaging else probe for probe in probes]
    found, sums, count, short = sampled(draws, measured, goals, *counts)
    if "renyi2" in found and not found["renyi2"][1] <= LARGEST_RENYI_ERROR:
        # It goes on alone, as the others may cost far more.
        alone: list[Probe] = [Energy(), *(x for x in probes if isinstance(x, Renyi))]
        again, *_, still = sampled(draws, alone, {"renyi2": LARGEST_RENYI_ERROR}, count, counts[1])
        found["renyi2"], short = again["renyi2"], list(dict.fromkeys(short + still))
    if not goals:
        found["variance"] = _resolved_variance(draws, found["variance"], count, counts[1])
    if unresolved := [x for x in SECOND_STEP if x in found and np.isnan(found[x][0])]:
        found = {name: x for name, x in found.items() if name not in unresolved}
        notes.append(
            f"The samples do not resolve {' or '.join(unresolved)}, which is left out. More of "
            "them may, unless the state is nearly exact."
        )
    known = {}
    if exact and on_lattice(hamiltonian):
        activity.doing("working out the exact values")
        known = _exact_values(averaging.exact_draw if averaging else exact_draw(trained), measured)

    every = {
        name: Estimate(_unboxed(value), _unboxed(error), _unboxed(known.get(name)))
        for name, (value, error) in found.items()
    }
    for name in every.keys() & {"energy", "lanczos_energy", "lanczos2_energy"}:
        every[name] = _shifted(every[name], hamiltonian.constant)
    estimates = {name: x for name, x in every.items() if not name.startswith(OWN)}
    averaged = frozenset(name for name in estimates if OWN + name in every)
    own = {name: every.get(OWN + name, x) for name, x in estimates.items()}
    said = averaging.statements(probes, _means(sums), own) if averaging and averaged else []
    notes += [warning for each in noisy for warning in each.warnings()]
    notes += [
        f"The error of {name} is still above the precision asked for. Raise max_samples."
        for name in short
    ]
    about = geometry(hamiltonian) | {k: v for probe in probes for k, v in probe.about.items()}
    return Observables(estimates, about, count * (size or 0), notes, own, averaged, said)


def _resolved_variance(
    draws: DrawSource, first: tuple[np.ndarray, ...], count: int, most: int | None
) -> tuple[np.ndarray, ...]:
    """The first estimate, or one from more draws if a few samples near nodes of ψ carry it.

    Its error is too small if they were met less often than usual. If none was met, nothing shows.
    """
    left = (MAX_FINAL_SAMPLES // draws.size if most is None else most) - count
    more = min(LARGEST_GROWTH * count, left)
    if more <= count or not first[1] > RARE_SAMPLES * first[0] > 0:
        return first
    return sampled(draws, [Energy()], None, more, more)[0]["variance"]


def draw_counts(size: int | None, samples: int, most: int | None) -> tuple[float, int | None]:
    """The fewest and the most draws of this size. A sum over all states has no size."""
    if size is None:
        return 1, 1
    return samples / size, None if most is None else max(most, samples) // size


def _means(sums: Arrays) -> Arrays:
    return {name: blocks.sum(axis=0)[None] / sums["weight"].sum() for name, blocks in sums.items()}


def _shifted(estimate: Estimate, constant: float) -> Estimate:
    exact = None if estimate.exact is None else estimate.exact + constant
    return Estimate(estimate.value + constant, estimate.error, exact)


def geometry(hamiltonian: AnyHamiltonian) -> Table:
    lattice = hamiltonian.lattice
    positions = lattice.positions if lattice else None
    return {
        "positions": None if positions is None else positions.tolist(),
        "bonds": nearest_bonds(lattice).tolist(),
    }


def sums_of(probes: list[Probe], draw: Draw) -> Arrays:
    return {name: sums for probe in probes for name, sums in probe.sums(draw).items()}


def estimated(probes: list[Probe], sums: Arrays) -> dict[str, tuple[np.ndarray, ...]]:
    def values(means: Arrays) -> Arrays:
        return {name: value for probe in probes for name, value in probe.values(means).items()}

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
    most: int | None,
) -> tuple[dict[str, tuple[np.ndarray, ...]], Arrays, int, list[str]]:
    """The estimates, their sums, the number of draws, and the names that fall short of `goals`.

    most: draws. With None it goes on until the goals are met, or refuses those out of reach.
    """
    sums, count, wanted = sums_of(probes, next(draws)), 1, math.ceil(fewest)
    names = [name for name in estimated(probes, sums) if not name.startswith(OWN)]
    start = time.monotonic()  # After the first draw, which compiles.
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
        errors = {name: found[name][1].max() for name in goals.keys() & found.keys()}
        excess = {k: errors[k] / goals[k] for k in goals if not errors.get(k, 0) <= goals[k]}
        if not excess or (most is not None and count >= most):
            return found, sums, count, list(excess)
        if most is None:
            seconds = (time.monotonic() - start) / max(count - 1, 1) / draws.size
            for name, ratio in excess.items():
                _check_reach(name, goals[name], ratio, count * draws.size, seconds)
        # Aiming past the goal keeps the loop from ending on an error that is small by luck.
        growth = MARGIN * np.nan_to_num([*excess.values()], nan=2, posinf=2).max() ** 2
        wanted = math.ceil(count * min(growth, LARGEST_GROWTH))
        wanted = wanted if most is None else min(wanted, most)


def _check_reach(name: str, goal: float, excess: float, taken: int, seconds: float) -> None:
    """excess: the error over its goal. seconds: of one sample."""
    cure = "Take a smaller region" if name == "renyi2" else "Ask for a larger error"
    cure += ", or set max_samples to stop early."
    if not math.isfinite(excess):
        if taken >= MOST_FRUITLESS_SAMPLES:
            raise InputError(f"After {taken:,} samples, {name} has no finite error. {cure}")
    elif (needed := taken * float(excess) * float(excess)) > MAX_FINAL_SAMPLES:
        raise InputError(
            f"An error of {goal:g} in {name} is out of reach. It is {excess * goal:.2g} after "
            f"{taken:,} samples, so it would take about {needed:.1e} of them, and "
            f"{needed * seconds / 3600:.2g} hours. The limit is {MAX_FINAL_SAMPLES:,}. {cure}"
        )


def _exact_values(draw: Draw | None, probes: list[Probe]) -> Arrays:
    known = [probe for probe in probes if probe.has_exact]
    found = estimated(known, sums_of(known, draw)) if draw else {}
    return {name: value for name, (value, _) in found.items()}


def _unboxed(array: np.ndarray | None) -> object:
    return array.item() if array is not None and not array.ndim else array
