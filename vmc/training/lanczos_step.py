"""The Lanczos steps that a run may end with, and the line from them to zero variance."""

import math
from collections.abc import Callable
from typing import NamedTuple

from vmc.engine.measurement import Measurement
from vmc.engine.trained import Trained
from vmc.observables.energies import CLEAR, FEWEST_PICKS, SECOND_COST, Energy, Lanczos
from vmc.observables.estimates import Observables
from vmc.observables.jackknife import Arrays, Draw
from vmc.observables.measuring import observe

# The first step takes this many local energies for each one that the energy took.
RELATIVE_COST, FEWEST_SAMPLES = 3, 1024


class LanczosStep(NamedTuple):
    """The fields of `Result` with these names."""

    lanczos_energy: float | None = None
    lanczos_error: float | None = None
    lanczos_variance: float | None = None
    extrapolated_energy: float | None = None
    extrapolated_error: float | None = None
    lanczos2_energy: float | None = None
    lanczos2_error: float | None = None
    lanczos2_variance: float | None = None


class _Changes(Lanczos):
    """What each step changes, from the same samples before and after.

    gain: how far it leaves the energy below that of ψ. left: its variance over that of ψ.
    fall: 1 − Var′/Var over that step alone.
    whole_gain: where the line through the states before and after it reaches zero variance.
    """

    def __init__(
        self,
        trained: Trained,
        energy: Energy,
        seed: int,
        second_cost: int,
        between_batches: Callable[[], None],
    ) -> None:
        super().__init__(trained.spin_hamiltonian, energy, seed, second_cost)
        self._between_batches = between_batches

    def sums(self, draw: Draw) -> Arrays:
        self._between_batches()
        return super().sums(draw)

    def values(self, means: Arrays) -> Arrays:
        before, after = self._energy.values(means), super().values(means)
        gain = before["energy"] - after["lanczos_energy"]
        fall = 1 - after["lanczos_variance"] / before["variance"]
        changes = {"gain": gain, "fall": fall, "whole_gain": gain / fall}
        if "lanczos2_energy" in after:
            further = after["lanczos_energy"] - after["lanczos2_energy"]
            fall2 = 1 - after["lanczos2_variance"] / after["lanczos_variance"]
            changes |= {"gain2": gain + further, "whole_gain2": gain + further / fall2}
            changes |= {"fall2": fall2, "left2": (1 - fall) * (1 - fall2)}
        return changes


def second_cost(asked: bool | int | None, is_sum: bool) -> int:
    """The time of the second step over that of the first, given the key `lanczos`.

    By default it may double the time, which a sum over all states would exceed.
    """
    if asked is None:
        return 0 if is_sum else 1
    return SECOND_COST if asked == 2 else 0


def lanczos_step(
    trained: Trained,
    measurement: Measurement,
    seed: int,
    between_batches: Callable[[], None],
    asked: bool | int | None = True,
) -> tuple[LanczosStep, list[str]]:
    """The measured energy less each gain, with both errors, and any warnings of their samples."""
    sampling, energy = trained.stage.sampling, Energy()
    cost = second_cost(asked, sampling.batches.is_exact)
    changes = _Changes(trained, energy, seed, cost, between_batches)
    affordable = RELATIVE_COST * sampling.final_batches * sampling.samples
    samples = max(affordable // changes.energies_per_sample, FEWEST_SAMPLES)
    second_warnings = []
    if cost and not sampling.batches.is_exact and samples * changes.picks_per_sample < FEWEST_PICKS:
        enough = FEWEST_PICKS / changes.picks_per_sample * changes.energies_per_sample
        changes.second_cost = 0
        second_warnings = [
            "The second Lanczos step has too few samples to be tried. Set sampler.final_samples "
            f"to at least {2 ** math.ceil(math.log2(enough / RELATIVE_COST))}."
        ]
    found = observe(
        trained, [energy, changes], samples=samples, max_samples=samples, mixed=False, seed=seed
    )
    warnings = [f"In the Lanczos step: {warning}" for warning in found.warnings]
    steps, first_warnings = _first_step(found, measurement)
    if changes.second_cost:
        steps, second_warnings = _with_second_step(steps, found, measurement)
    # A second step that nobody asked for is left out without a word.
    return steps, warnings + first_warnings + (second_warnings if asked else [])


def _lowered(measurement: Measurement, found: Observables, name: str) -> tuple[float, float]:
    gain, error, _ = found[name]
    return measurement.energy - gain, math.hypot(measurement.error, error)


def _is_clear(found: Observables, name: str) -> bool:
    return found[name].value > CLEAR * found[name].error


def _first_step(found: Observables, measurement: Measurement) -> tuple[LanczosStep, list[str]]:
    after, gain, fall = _lowered(measurement, found, "gain"), found["gain"], found["fall"].value
    if not math.isfinite(sum(after)):
        return LanczosStep(), ["The Lanczos step has no error bar. Raise sampler.final_samples."]
    if not _is_clear(found, "gain"):
        warning = (
            f"The Lanczos step gains {gain.value:.2g} ± {gain.error:.2g}, which is no clear gain, "
            "so quote the plain energy. Unless the state is exact, more sampler.final_samples may "
            "show one."
        )
        return LanczosStep(*after), [warning]
    if _is_clear(found, "fall") and fall <= 1:
        variance = measurement.variance * (1 - fall)
        return LanczosStep(*after, variance, *_lowered(measurement, found, "whole_gain")), []
    warning = (
        "The variance after the Lanczos step is not known to be lower, so it is left out, and so "
        "is the extrapolation to zero variance. More sampler.final_samples may settle that."
    )
    return LanczosStep(*after), [warning]


def _with_second_step(
    steps: LanczosStep, found: Observables, measurement: Measurement
) -> tuple[LanczosStep, list[str]]:
    energy, error = _lowered(measurement, found, "gain2")
    if not (math.isfinite(energy + error) and _is_clear(found, "gain")):
        warning = (
            "The second Lanczos step is not resolved, so it is left out. Unless one step already "
            "gives the exact state, more sampler.final_samples may resolve it."
        )
        return steps, [warning]
    steps = steps._replace(lanczos2_energy=energy, lanczos2_error=error)
    if steps.extrapolated_energy is not None and _is_clear(found, "fall2"):
        intercept, intercept_error = _lowered(measurement, found, "whole_gain2")
        return steps._replace(
            lanczos2_variance=measurement.variance * found["left2"].value,
            extrapolated_energy=intercept,
            extrapolated_error=intercept_error,
        ), []
    if steps.extrapolated_energy is not None and steps.extrapolated_energy > energy:
        # The ground state lies below the second step, so the first line is known to miss it.
        steps = steps._replace(extrapolated_energy=None, extrapolated_error=None)
    warning = (
        "The variance after the second Lanczos step is not resolved or is no lower, so it is left "
        "out, and any extrapolation rests on the first step. More sampler.final_samples may "
        "settle that."
    )
    return steps, [warning]
