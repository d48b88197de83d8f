"""The Lanczos step that a run may end with, and the line from it to zero variance."""

import math
from collections.abc import Callable
from typing import NamedTuple

from vmc.engine.measurement import Measurement
from vmc.engine.trained import Trained
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.jackknife import Arrays, Draw
from vmc.observables.measuring import observe

# The step takes this many local energies for each one that the energy took.
RELATIVE_COST, FEWEST_SAMPLES = 3, 1024
# The energy and the variance must fall by this many errors, or the line has no known slope.
CLEAR = 3


class LanczosStep(NamedTuple):
    """The fields of `Result` with these names."""

    lanczos_energy: float | None = None
    lanczos_error: float | None = None
    lanczos_variance: float | None = None
    extrapolated_energy: float | None = None
    extrapolated_error: float | None = None


class _Changes(Lanczos):
    """What the step changes, from the same samples before and after.

    gain = E − E′, fall = 1 − Var′/Var, and the line to zero variance gains gain/fall.
    """

    def __init__(
        self, trained: Trained, energy: Energy, seed: int, between_batches: Callable[[], None]
    ) -> None:
        super().__init__(trained.spin_hamiltonian, energy, seed)
        self._between_batches = between_batches

    def sums(self, draw: Draw) -> Arrays:
        self._between_batches()
        return super().sums(draw)

    def values(self, means: Arrays) -> Arrays:
        before, after = self._energy.values(means), super().values(means)
        gain = before["energy"] - after["lanczos_energy"]
        fall = 1 - after["lanczos_variance"] / before["variance"]
        return {"gain": gain, "fall": fall, "whole_gain": gain / fall}


def lanczos_step(
    trained: Trained, measurement: Measurement, seed: int, between_batches: Callable[[], None]
) -> tuple[LanczosStep, list[str]]:
    """The measured energy less each gain, with both errors, and any warnings of their samples."""
    sampling, energy = trained.stage.sampling, Energy()
    changes = _Changes(trained, energy, seed, between_batches)
    affordable = RELATIVE_COST * sampling.final_batches * sampling.samples
    samples = max(affordable // changes.energies_per_sample, FEWEST_SAMPLES)
    found = observe(trained, [energy, changes], samples=samples, max_samples=samples, seed=seed)
    warnings = [f"In the Lanczos step: {warning}" for warning in found.warnings]

    def lowered_by(name: str) -> tuple[float, float]:
        gain, error, _ = found[name]
        return measurement.energy - gain, math.hypot(measurement.error, error)

    if not math.isfinite(sum(lowered_by("gain"))):
        return LanczosStep(), ["The Lanczos step has no error bar. Raise sampler.final_samples."]
    (gain, gain_error, _), (fall, fall_error, _) = found["gain"], found["fall"]
    if gain <= CLEAR * gain_error:
        warnings.append(
            f"The Lanczos step gains {gain:.2g} ± {gain_error:.2g}, which is no clear gain, so "
            "quote the plain energy. Unless the state is exact, more sampler.final_samples may "
            "show one."
        )
        return LanczosStep(*lowered_by("gain")), warnings
    if CLEAR * fall_error < fall <= 1:
        variance = measurement.variance * (1 - fall)
        return LanczosStep(*lowered_by("gain"), variance, *lowered_by("whole_gain")), warnings
    warnings.append(
        "The variance after the Lanczos step is not known to be lower, so it is left out, and so "
        "is the extrapolation to zero variance. More sampler.final_samples may settle that."
    )
    return LanczosStep(*lowered_by("gain")), warnings
