"""The energy at zero variance, from several runs of one Hamiltonian."""

import dataclasses
import itertools

import jax
import numpy as np

from vmc.engine.measurement import resolution
from vmc.engine.result import Result
from vmc.engine.trained import Trained, check_same_hamiltonian
from vmc.support.errors import InputError
from vmc.support.formatting import with_error
from vmc.support.tables import flattened

LEAST_SPREAD = 1.5


@dataclasses.dataclass(frozen=True)
class Extrapolation:
    """The line E = energy + slope · variance. It is an estimate, and no variational bound."""

    energy: float
    error: float
    slope: float
    warnings: list[str]

    def __str__(self) -> str:
        line = f"energy at zero variance  {with_error(self.energy, self.error)}"
        caveat = "This is an estimate, not a bound: it may lie below the exact energy."
        return "\n".join([line, caveat, *(f"warning: {warning}" for warning in self.warnings)])


def _check_comparable(results: list[Result], same: float) -> None:
    """same: the distance within which two exact energies are one level."""
    if len({(result.energy, result.variance) for result in results}) < len(results):
        raise InputError("A run is given twice, which would shrink the error. Give each once.")
    for a, b in itertools.combinations(results, 2):
        ours, theirs = flattened(a.symmetry), flattened(b.symmetry)
        conflict = any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys())
        exact = [result.exact_energy for result in (a, b) if result.exact_energy is not None]
        conflict |= len(exact) == 2 and abs(exact[0] - exact[1]) > same + resolution(exact[0])
        if conflict or len(a.overlaps) != len(b.overlaps) or a.total_sz != b.total_sz:
            raise InputError(
                "The runs aim at different levels or symmetry sectors. Extrapolate each on its own."
            )


def fit_line(states: list[Trained]) -> Extrapolation:
    """The weighted least-squares line through the finished runs' energies and variances."""
    results, warnings = [], []
    for state in states:
        check_same_hamiltonian(states[0].spin_hamiltonian, state)
        if state.result is None:
            raise InputError(f"{state.name} is not finished. Finish it, or leave it out.")
        results.append(state.result)
        warnings += [f"{state.name}: {warning}" for warning in state.result.warnings]
    _check_comparable(results, 1e-6 * states[0].spin_hamiltonian.energy_scale)
    variances, energies, errors = np.array(
        [(r.variance, r.energy, r.error or 0) for r in results]
    ).T
    if not variances.max() > LEAST_SPREAD * variances.min():
        raise InputError(
            f"The variances, {variances.min():.2g} to {variances.max():.2g}, are too alike to fix "
            "a slope. Add a run with a smaller or a larger network."
        )
    sampled = errors.all()
    weights = 1 / errors if sampled else np.ones(len(errors))
    (slope, energy), covariance = np.polyfit(variances, energies, 1, w=weights, cov="unscaled")
    misfit = (((energy + slope * variances - energies) * weights) ** 2).sum() / (len(errors) - 2)
    if slope <= 0:
        warnings.append("The energy does not fall with the variance, so the line means nothing.")
    if sampled:  # A line that fits better than the error bars allow does so by luck.
        misfit = max(misfit, 1)
    error = np.sqrt(covariance[1, 1] * misfit)
    seeds = np.array([str(jax.random.key_data(state.state.key)) for state in states])
    if sampled and len(set(seeds)) < len(seeds):
        # The intercept is Σ c·E. Errors that are fully correlated may add up with any signs.
        parts = abs(covariance[1, 0] * variances + covariance[1, 1]) * weights
        worst = np.linalg.norm([parts[seeds == seed].sum() for seed in set(seeds)])
        warnings.append(
            "Some runs share a seed, so their errors are correlated, and the fit takes them as "
            f"independent. Its error may be up to {max(worst, error):.2g}. Give each its own seed."
        )
    return Extrapolation(float(energy), float(error), float(slope), warnings)
