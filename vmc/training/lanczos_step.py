"""The Lanczos step that a run may end with, and the line from it to zero variance."""

import math
from collections.abc import Callable
from typing import NamedTuple

from vmc.engine.measurement import Measurement
from vmc.engine.trained import Trained
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.jackknife import Arrays, Draw
from vmc.observables.measuring import observe

# Of the samples behind the energy. The gain is small, and needs no more to be as precise.
SHARE_OF_SAMPLES, FEWEST_SAMPLES = 1 / 8, 1024
# The variance must fall by this many of its errors, or the line has no known slope.
CLEAR_FALL = 3


class LanczosStep(NamedTuple):
    """The fields of `Result` with these names."""

    lanczos_energy: float | None = None
    lanczos_error: float | None = None
    lanczos_variance: float | None = None
    extrapolated_energy: float | None = None
    extrapolated_error: float | None = None


class _Changes(Lanczos):
    """What the step changes, from the same samples before and after."""

    between_batches: Callable[[], None]

    def sums(self, draw: Draw) -> Arrays:
        self.between_batches()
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
    samples = max(int(SHARE_OF_SAMPLES * sampling.final_batches * sampling.samples), FEWEST_SAMPLES)
    changes = _Changes(trained.spin_hamiltonian, energy, seed)
    changes.between_batches = between_batches
    found = observe(trained, [energy, changes], samples=samples, max_samples=samples, seed=seed)
    warnings = [f"In the Lanczos step: {warning}" for warning in found.warnings]

    def lowered_by(name: str) -> tuple[float, float]:
        gain, error, _ = found[name]
        return measurement.energy - gain, math.hypot(measurement.error, error)

    if not math.isfinite(sum(lowered_by("gain"))):
        return LanczosStep(), ["The Lanczos step has no error bar. Raise sampler.final_samples."]
    fall, fall_error, _ = found["fall"]
    variance = measurement.variance * (1 - fall) if math.isfinite(fall) else 0.0
    if fall > CLEAR_FALL * fall_error:
        return LanczosStep(*lowered_by("gain"), variance, *lowered_by("whole_gain")), warnings
    warnings.append(
        "The Lanczos step did not clearly lower the variance, so there is no extrapolation to zero "
        "variance. Raise sampler.final_samples."
    )
    return LanczosStep(*lowered_by("gain"), variance), warnings
