"""Up to which time a curve can be trusted, and why no further."""

from typing import Any

import numpy as np

from vmc.engine.sampling_warnings import FEWEST_INDEPENDENT_SAMPLES
from vmc.evolution.correlations import KICK
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.stepping.trajectory import USUAL_TOLERANCE, Point, infidelity_of
from vmc.observables.jackknife import Arrays
from vmc.operators.on_lattice import LatticeHamiltonian

# The error in a mean spin, over its length 2S, that a trusted row does not pass.
TRUSTED_ERROR = 0.02
LARGEST_ESTIMATE, STANDARD_ERRORS = 0.016, 4


def judged(
    plan: EvolutionPlan, points: list[Point], row: Arrays, rows: list[Arrays]
) -> tuple[Arrays, str | None]:
    """The row with its columns on trust, and the reason if it is the first not to be trusted."""
    control, first = points[0].control, rows[0] if rows else row
    each = zip(points, plan.trajectories, strict=True)
    estimate = max(point.control.error_estimate / trajectory.size for point, trajectory in each)
    samples = float(row.get("effective_samples", np.inf))
    profile = _mean_configuration(plan.hamiltonian, row)
    estimate += control.leap(profile, samples, plan.hamiltonian.space)
    added: dict[str, Any] = {
        "residual": control.residual,
        "infidelity": infidelity_of(control.angle),
        "doubt": estimate,  # The name of the error estimate in a stored curve.
    }
    if points[1:]:
        excess = max(x.control.residual for x in points) ** 2 - control.residual**2
        added["kick_residual"] = np.sqrt(excess) / KICK
    added |= {f"{name}_drift": row[name] - first[name] for name in conserved(plan)}
    row = row | {name: np.array(value) for name, value in added.items()}
    was_trusted = not rows or bool(rows[-1]["trusted"])
    reason = objection(plan, row, first, LARGEST_ESTIMATE) if was_trusted else None
    return row | {"trusted": np.array(was_trusted and not reason)}, reason


def _mean_configuration(hamiltonian: LatticeHamiltonian, row: Arrays) -> np.ndarray:
    space = hamiltonian.space
    if not space.has_particles:
        return 2 * row["sz"]
    if space.modes_per_site == 1:
        return 2 * row["density"] - (space.levels - 1)
    return (row["density"][:, None] + np.outer(row["sz"], [2, -2]) - 1).ravel()


def _watched(plan: EvolutionPlan, row: Arrays) -> list[str]:
    """The observables that the trust is about."""
    names = ["mx", "my", "mz"]
    if plan.hamiltonian.space.has_particles:
        names = ["density", "double_occupancy", "sz"]
    return [name for name in names if name in row]


def conserved(plan: EvolutionPlan) -> list[str]:
    """The energy if nothing drives it, and each component of the total spin that H keeps."""
    hamiltonian, names = plan.hamiltonian, [] if plan.schedule.drives else ["energy"]
    if hamiltonian.space.has_particles:
        return names
    for axis in "z" if hamiltonian.space.is_constrained else "xyz":
        if not hamiltonian.expansion.breaks_conservation_of(f"S{axis}"):
            names.append(f"m{axis}")
    return names


def spin_length(hamiltonian: LatticeHamiltonian) -> float:
    """2S, averaged over the sites. For particles it is one particle."""
    if hamiltonian.space.has_particles:
        return 1.0
    return 2 * hamiltonian.space.highest_sz / hamiltonian.n_sites


def objection(
    plan: EvolutionPlan, row: Arrays, first: Arrays, largest_estimate: float
) -> str | None:
    """Why a row cannot be trusted and what would help, if there is a reason."""
    hamiltonian = plan.hamiltonian
    largest = TRUSTED_ERROR * spin_length(hamiltonian)
    if not all(np.isfinite(row[name]).all() for name in ("energy", *_watched(plan, row))):
        return "the observables are not finite. Use another model"
    if not (row["doubt"] <= largest_estimate or _is_known_to_be_right(plan, row)):
        if row["time"] == 0:
            return "the model does not fit the start. Use another, or the default model"
        return f"the residual and the steps' errors have added up. {for_accuracy(plan)}"
    if row.get("effective_samples", np.inf) < FEWEST_INDEPENDENT_SAMPLES:
        return "too few of the samples carry the weight. Raise the samples of [evolution.measure]"
    for name in conserved(plan):
        # A term of the norm 1 can move by 2, and shares its norm among its sites.
        scale = hamiltonian.energy_scale * hamiltonian.n_sites
        allowed = TRUSTED_ERROR * scale / 2 if name == "energy" else largest / 2
        noise = STANDARD_ERRORS * np.hypot(row[f"{name}_error"], first[f"{name}_error"])
        if abs(row[f"{name}_drift"]) > np.maximum(allowed, noise):
            drift, cure = row[f"{name}_drift"], "Raise sampler.samples or sampler.sweep_size"
            return f"{name}, which H conserves, has drifted by {drift:.2g}. {cure}"
    for name in (*_watched(plan, row), "correlation"):
        if f"{name}_exact" in row and not _is_near_exact(row, name, largest):
            apart = abs(row[name] - row[f"{name}_exact"]).max()
            return f"{name} is {apart:.2g} from the exact curve. {for_accuracy(plan)}"
    return None


def _is_near_exact(row: Arrays, name: str, largest: float) -> bool:
    allowed = np.maximum(largest, STANDARD_ERRORS * row[f"{name}_error"])
    return bool((abs(row[name] - row[f"{name}_exact"]) <= allowed).all())


def _is_known_to_be_right(plan: EvolutionPlan, row: Arrays) -> bool:
    """Whether the exact state is at hand, and the true angle per site leaves no room for doubt."""
    if "infidelity_exact" not in row:
        return False
    angle = np.arcsin(np.sqrt(np.minimum(row["infidelity_exact"], 1)))
    return bool(angle <= TRUSTED_ERROR * np.sqrt(plan.hamiltonian.n_sites))


def for_accuracy(plan: EvolutionPlan) -> str:
    """What would make the evolution more accurate."""
    if (plan.request.integration.tolerance or 0) > USUAL_TOLERANCE:
        return "Lower the tolerance"
    if not plan.models.layouts:
        return "Use more samples and a larger model, or the default model"
    size = 3 * plan.models.table["parameters"][-1]
    more = " and more samples" if plan.request.sampler else ""
    return f"Use a larger model{more}, as with ansatz.parameters = {size}"
