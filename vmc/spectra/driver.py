"""From a trained state and an operator to a spectrum, with its checks."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from vmc.engine.trained import Trained
from vmc.lattices.zone import zone_path
from vmc.observables.averaging import Averaging
from vmc.observables.drawing import exact_state
from vmc.observables.estimates import Estimate
from vmc.operators.algebra import Operator
from vmc.spectra.assembly import WEAK, Assembled, Findings, Point, assembled, by_point
from vmc.spectra.growth import Grown, Growth
from vmc.spectra.lanczos import Lanczos, is_in_reach
from vmc.spectra.poles import error_of
from vmc.spectra.probed import SPECTRAL_FUNCTION, Probed, summed
from vmc.spectra.result import Poles, Spectrum
from vmc.spectra.sources import Channel, channels_of
from vmc.spectra.translations import Translations
from vmc.storage.spectra import broadened, frequency_grid
from vmc.support import activity
from vmc.support.efforts import MULTIPLES
from vmc.support.errors import InputError

# A sum rule that is missed by more than both of these gets a warning.
LARGEST_MISS, ERRORS_OF_A_MISS = 0.03, 6


def find_spectrum(
    trained: Trained,
    probed: Probed,
    *,
    effort: float,
    broadening: float | None,
    exact: bool,
    seed: int,
) -> Spectrum:
    """exact: whether a small cluster is diagonalised. Call it inside `full_precision`."""
    hamiltonian, grown = trained.spin_hamiltonian, _grown(trained, probed, effort, exact, seed)
    method: Literal["lanczos", "sampled"] = "sampled" if grown.samples else "lanczos"

    def may_go_down(channel: Channel) -> bool:
        named = trained.named
        return bool(named.symmetry.asked) or (named.has_sz and not channel.is_neutral)

    whole = assembled(grown.findings, probed.points, may_go_down)
    points, poles = whole.points, list(map(_poles, whole.points))
    fermi_level = _fermi_level(points) if probed.name == SPECTRAL_FUNCTION else None
    every = [(x.omega, x.weight) for x in poles]
    frequencies, broadening = frequency_grid(every, broadening, hamiltonian.energy_scale)
    maps = [broadened(*point.poles, frequencies, broadening) for point in points]
    misses = dict(_sum_rules(points, _holds_one_fermion(trained, probed)))
    crystal, vectors = hamiltonian.lattice and hamiltonian.lattice.crystal, probed.wave_vectors
    return Spectrum(
        operator=probed.name,
        wave_vectors=vectors,
        sites=probed.sites,
        poles=poles,
        weight=_estimate([point.weight for point in points]),
        elastic=_estimate([point.elastic for point in points]),
        gap=Estimate(*np.transpose([_gap(own, fermi_level) for own in poles])),
        fermi_level=fermi_level,
        frequencies=frequencies,
        broadened=_estimate(maps),
        broadening=broadening,
        method=method,
        basis_size=grown.operators,
        samples=grown.samples,
        is_settled=not whole.unsettled,
        sum_rules={name: float(miss.value.max(initial=0)) for name, miss in misses.items()},
        warnings=[*trained.notes, *grown.warnings, *_warnings(trained, method, whole, misses)],
        step=int(trained.state.step),
        path=zone_path(crystal, vectors) if crystal and vectors is not None else None,
    )


def fidelity_susceptibility(
    trained: Trained, slope: Operator, exact: bool, seed: int
) -> tuple[Estimate, list[str]]:
    """Σₙ |⟨n|∂H|0⟩|² / N (Eₙ − E₀)², with any warnings. slope: ∂H, in some coupling.

    Its error includes the change when the basis last grew.
    """
    grown = _grown(
        trained, summed(trained.spin_hamiltonian, slope), MULTIPLES["quick"], exact, seed
    )
    (point,) = assembled(grown.findings, 1).points
    (omega, weight), shifts = point.poles, _poles(point).shift
    terms = weight / omega**2
    moved = (terms[0] - weight[0] / (omega[0] + shifts) ** 2).sum()
    error = np.hypot(error_of(terms.sum(axis=1)), moved)
    return Estimate(float(terms[0].sum()), float(error)), grown.warnings


def _grown(trained: Trained, probed: Probed, effort: float, exact: bool, seed: int) -> Grown:
    if trained.is_excited:
        raise InputError(
            f"{trained.name} is an excited state, and excitations are built on the lowest state of "
            "a sector. Use the run of the ground state."
        )
    hamiltonian, averaging = trained.spin_hamiltonian, Averaging(trained, seed)
    translations, group = Translations.of(hamiltonian), averaging.group

    def channels(keeps_rotations: bool) -> list[Channel]:
        activity.doing("finding the images of the operator")
        own = dataclasses.replace(group, axes=group.axes[:0]) if keeps_rotations else group
        return channels_of(probed, hamiltonian.space, own, translations)

    if exact and is_in_reach(hamiltonian, []):
        each = channels(group.is_singlet)
        activity.doing("finding the exact state")
        if is_in_reach(hamiltonian, each) and (state := exact_state(trained)):
            lanczos = Lanczos(hamiltonian, state, translations)
            found = [(channel, by_point(channel, lanczos.solve(channel))) for channel in each]
            return Grown(Findings(found, lanczos.resolution), lanczos.steps, 0, [])
    each = channels(averaging.keeps_rotations)
    return Growth(trained, each, translations, group, probed.points, effort, seed).grown()


def _estimate(replicas: list[np.ndarray]) -> Estimate:
    """replicas: those of each point."""
    return Estimate(np.array([x[0] for x in replicas]), np.array(list(map(error_of, replicas))))


def _poles(point: Point) -> Poles:
    omega, weight = point.poles
    # With no smaller basis to compare with, a pole may lie anywhere below.
    shifts = np.where(np.isfinite(point.shifts), point.shifts, abs(omega[0]))
    return Poles(omega[0], np.hypot(error_of(omega), shifts), weight[0], error_of(weight), shifts)


def _fermi_level(points: list[Point]) -> float | None:
    omega = np.concatenate([point.poles.omega[0] for point in points])
    signs = np.concatenate([point.signs for point in points])
    added, removed = omega[signs > 0], omega[signs < 0]
    return float(added.min() + removed.max()) / 2 if len(added) and len(removed) else None


def _gap(poles: Poles, fermi_level: float | None) -> tuple[float, float]:
    if not len(poles.omega):
        return np.nan, np.nan
    distances = poles.omega if fermi_level is None else abs(poles.omega - fermi_level)
    return distances.min(), poles.omega_error[distances.argmin()]


def _holds_one_fermion(trained: Trained, probed: Probed) -> bool:
    """Whether each point is one mode, and {c, c†} = 1 holds in the space of the state."""
    hamiltonian = trained.spin_hamiltonian
    space = hamiltonian.space
    is_free = getattr(space, "double_occupancy", True) and not hamiltonian.constraint_set.forms
    return probed.name == SPECTRAL_FUNCTION and space.is_fermionic and is_free


def _sum_rules(points: list[Point], has_unit_weight: bool) -> Iterator[tuple[str, Estimate]]:
    """The relative miss of each rule, at the points with any weight to speak of.

    The weight is ⟨A†A⟩ and the first moment is ⟨A†[H, A]⟩, on other samples than the poles'.
    """
    least = WEAK * np.median([point.weight[0] for point in points])
    points = [point for point in points if point.weight[0] > least]
    rules = {"weight": [x.weight / x.moments[:, 0] for x in points], "first moment": []}
    for point in points:
        terms = point.poles.weight * point.poles.omega
        misses = terms.sum(axis=1) - point.moments[:, 1]
        rules["first moment"].append(1 + misses / (abs(terms[0]).sum() or 1))
    if has_unit_weight:
        rules["{c, c†} = 1"] = [x.weight for x in points]
    for name, ratios in rules.items():
        value, error, _ = _estimate(ratios)
        yield name, Estimate(abs(value - 1), error)


def _warnings(
    trained: Trained, method: str, whole: Assembled, misses: dict[str, Estimate]
) -> Iterator[str]:
    if whole.unsettled:
        yield (
            f"The poles have not settled: at {len(whole.unsettled)} of {len(whole.points)} points "
            f"a leading one moved by up to {max(whole.unsettled.values()):.2g} when the basis "
            "last grew. They lie too high, by about their errors. Raise the effort."
        )
    for name, (miss, error, _) in misses.items():
        if (is_missed := miss > np.maximum(LARGEST_MISS, ERRORS_OF_A_MISS * error)).any():
            worst = (miss * is_missed).argmax()
            yield (
                f"The poles miss the sum rule of the {name} by up to {miss[worst]:.0%} ± "
                f"{error[worst]:.1%}, so rare configurations carry them. Raise the effort."
            )
    if any(x.below > WEAK * (x.weight[0] + x.elastic[0]) for x in whole.points):
        yield (
            "The operator leads to states below the trained one, whose weight is counted as "
            "elastic. Train the ground state with more effort."
        )
    verdict = trained.result and trained.result.verdict
    if method == "sampled" and verdict == "unconverged":
        yield (
            "The run is unconverged, and the errors of the poles leave out those of its state. "
            "Train the ground state with more effort."
        )
