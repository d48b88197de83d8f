"""`vmc.measure`: many observables from one set of samples."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np

from vmc.engine.trained import Run, Trained, as_trained, check_same_sites
from vmc.observables.drawing import Draws, exact_draw
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.estimates import Estimate, Observables
from vmc.observables.jackknife import Arrays, Draw, Probe, jackknife
from vmc.observables.overlaps import Fidelity, Renyi
from vmc.observables.spins import (
    MOST_CORRELATED_SITES,
    Correlations,
    Dimers,
    Magnetization,
    OwnOperator,
    nearest_bonds,
)
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian
from vmc.sampling.settings import MAX_FINAL_SAMPLES
from vmc.support import activity
from vmc.support.checks import Count, Index, Positive, Whole, pick, validate
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.tables import Table

GROUPS: dict[str, Callable[[Hamiltonian], Probe]] = {
    "magnetization": Magnetization,
    "correlations": Correlations,
    "dimers": Dimers,
}
Groups = Annotated[list[str], f"a list of any of {', '.join(GROUPS)}"]
Operators = Annotated[dict[str, Operator], 'operators by name, such as {"zz": Z(0) @ Z(1)}']
Region = Annotated[list[Whole], "a list of sites, such as [0, 1, 2]"]
Precisions = Annotated[dict[str, Positive], 'errors by name, such as {"binder": 0.001}']

BUILT_IN_NAMES = re.compile(
    r"(lanczos_)?(energy|variance)|[sm][xyz]|(staggered_)?(mz_abs|mz2|binder)|sxsx|sysy|szsz"
    r"|(bond_)?ss|structure_factor(_z)?|total_spin_squared|dimer|renyi2|fidelity"
)
MARGIN, LARGEST_GROWTH = 1.15, 8
LARGEST_RENYI_ERROR = 0.25


def measure(
    run: Run,
    groups: Sequence[str] | None = None,
    *,
    operators: Mapping[str, Operator] | None = None,
    region: Sequence[int] | None = None,
    fidelity_with: Run | None = None,
    lanczos: bool = False,
    samples: int = 16_384,
    precision: float | Mapping[str, float] | None = None,
    max_samples: int = 2**22,
    exact: bool = True,
    seed: int = 0,
) -> Observables:
    """Observables of a result, or of a run's folder, from fresh samples.

    groups: any of "magnetization", "correlations" and "dimers"; by default all that apply.
    operators: your own, by name. region: sites whose second Rényi entropy is wanted.
    fidelity_with: another run. lanczos: add the energy after one Lanczos step.
    precision: sample on, up to `max_samples`, until the named errors, or all, are this small.
    exact: whether to add the exact values, where diagonalisation takes only seconds.
    """
    samples = validate("samples", samples, Count)
    most = max(validate("max_samples", max_samples, Count), samples)
    if most > MAX_FINAL_SAMPLES:
        raise InputError(f"{most:,} samples are past the limit. Use at most {MAX_FINAL_SAMPLES:,}.")
    goals, seed = (
        validate("precision", precision, Positive | Precisions | None),
        validate("seed", seed, Index),
    )
    own = validate("operators", operators or {}, Operators)
    if taken := [name for name in own if BUILT_IN_NAMES.fullmatch(name)]:
        raise InputError(f"The name {taken[0]} is taken. Give your operator another.")
    with full_precision():
        trained = as_trained(run)
        hamiltonian = trained.spin_hamiltonian
        energy = Energy()
        activity.doing("tabulating the observables")
        probes: list[Probe] = [energy, *_groups(hamiltonian, groups)]
        probes += [OwnOperator(name, operator, hamiltonian.space) for name, operator in own.items()]
        if region is not None:
            probes.append(Renyi(validate("region", region, Region), hamiltonian.space))
        if validate("lanczos", lanczos, bool):
            if trained.is_excited:
                raise InputError(
                    "A Lanczos step would pull an excited state down towards the ground state. "
                    "Leave it out."
                )
            probes.append(Lanczos(hamiltonian, energy, seed))
        notes, sources = list(trained.notes), []
        if fidelity_with is not None:
            other = as_trained(fidelity_with)
            check_same_sites(trained, other)
            sources.append(Draws(other, seed, role=1))
            probes.append(
                Fidelity(sources[0], hamiltonian.space, other.spin_hamiltonian.space, other.name)
            )
            notes += other.notes
        activity.doing("compiling the measurement")
        draws = Draws(trained, seed)
        sampled = [source for source in (draws, *sources) if not source.is_sum]
        size = sampled[0].size if sampled else most
        found, count, short = _sampled(draws, probes, goals, samples / size, most // size)
        known = _exact_values(trained, probes) if validate("exact", exact, bool) else {}
        notes += [warning for source in sampled for warning in source.warnings()]
    estimates = {
        name: Estimate(*map(_unboxed, (*pair, known.get(name)))) for name, pair in found.items()
    }
    for name in estimates.keys() & {"energy", "lanczos_energy"}:
        value, error, true = estimates[name]
        constant = hamiltonian.constant
        estimates[name] = Estimate(
            value + constant, error, None if true is None else true + constant
        )
    notes += [
        f"The error of {name} is still above the precision asked for. Raise max_samples."
        for name in short
    ]
    about = _geometry(hamiltonian) | {k: v for probe in probes for k, v in probe.about.items()}
    return Observables(
        estimates, about, count * size * bool(sampled), [*notes, *_doubts(estimates)]
    )


def _groups(hamiltonian: Hamiltonian, names: Sequence[str] | None) -> list[Probe]:
    if names is None:
        names = ["magnetization"]
        if hamiltonian.n_sites <= MOST_CORRELATED_SITES:
            names += ["correlations"] + ["dimers"] * bool(len(nearest_bonds(hamiltonian.lattice)))
    chosen = [pick("The group", name, GROUPS) for name in validate("groups", names, Groups)]
    return [GROUPS[name](hamiltonian) for name in dict.fromkeys(chosen)]


def _geometry(hamiltonian: Hamiltonian) -> Table:
    positions = hamiltonian.lattice.positions if hamiltonian.lattice else None
    return {
        "positions": None if positions is None else positions.tolist(),
        "bonds": nearest_bonds(hamiltonian.lattice).tolist(),
    }


def _sums(probes: list[Probe], draw: Draw) -> Arrays:
    return {name: sums for probe in probes for name, sums in probe.sums(draw).items()}


def _estimated(probes: list[Probe], sums: Arrays) -> dict[str, tuple[np.ndarray, ...]]:
    def values(means: Arrays) -> Arrays:
        found: Arrays = {}
        for probe in probes:
            found |= probe.values(means)
        return found

    return jackknife(sums, values)


def _sampled(
    draws: Draws,
    probes: list[Probe],
    goals: float | dict[str, float] | None,
    fewest: float,
    most: int,
) -> tuple[dict[str, tuple[np.ndarray, ...]], int, list[str]]:
    """The estimates, the number of draws behind them, and the names that fall short of `goals`."""
    sums, count, wanted = _sums(probes, next(draws)), 1, math.ceil(fewest)
    names = list(_estimated(probes, sums))
    if isinstance(goals, dict):
        goals = {pick("precision: the name", name, names): goal for name, goal in goals.items()}
    else:
        goals = dict.fromkeys(names, goals) if goals else {}
    while True:
        for done in range(count, wanted):
            activity.doing(
                f"measuring, at {done * draws.size:,} of {wanted * draws.size:,} samples"
            )
            sums = {name: sums[name] + new for name, new in _sums(probes, next(draws)).items()}
        found, count = _estimated(probes, sums), max(count, wanted)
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
    return {name: value for name, (value, _) in _estimated(known, _sums(known, draw)).items()}


def _unboxed(array: np.ndarray | None) -> object:
    return array.item() if array is not None and not array.ndim else array


def _doubts(estimates: dict[str, Estimate]) -> Iterator[str]:
    if "renyi2" in estimates and not estimates["renyi2"].error < LARGEST_RENYI_ERROR:
        yield (
            "Too few swaps carry the Rényi entropy, so neither it nor its error bar can be "
            "trusted. Take more samples, or a smaller region."
        )
