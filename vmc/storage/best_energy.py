"""Which of a run's energies is nearest to the ground state's. Nothing here needs JAX."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Summary = Mapping[str, Any]

EXACT, FIXED_NODE, VARIATIONAL = "exact projection", "fixed-node projection", "variational"
# By diagonalisation or from a closed form.
EXACT_VALUE = "exact value"
LANCZOS_STEPS = {"one Lanczos step": "lanczos", "two Lanczos steps": "lanczos2"}
# An upper bound is ranked by its energy plus this many errors, so that noise cannot make it win.
ERRORS_OF_A_BOUND = 2


class Energy(NamedTuple):
    """A total energy, one standard error, and the name of the method that gave it."""

    value: float
    error: float | None
    method: str


def energies_of(summary: Summary) -> dict[str, Energy]:
    """All that a result.json holds, by method. An extrapolation is no bound, and is left out."""
    found = [Energy(summary["energy"], summary["error"], VARIATIONAL)]
    projection = EXACT if summary.get("gfmc_kind") == "exact" else FIXED_NODE
    for method, prefix in [*LANCZOS_STEPS.items(), (projection, "gfmc")]:
        if (value := summary.get(f"{prefix}_energy")) is not None:
            found.append(Energy(value, summary[f"{prefix}_error"], method))
    return {each.method: each for each in found}


def best_energies(summaries: Sequence[Summary]) -> list[Energy]:
    """The energy of each run, by the best method that they all have.

    Beside exact projections, a run that was small enough to diagonalise gives that energy.
    """
    each = [energies_of(summary) for summary in summaries]
    if any(EXACT in own for own in each) and not all(map(_needs_no_projection, summaries)):
        exact = [own.get(EXACT) or _diagonalised(x) for own, x in zip(each, summaries, strict=True)]
        if all(exact):
            return [energy for energy in exact if energy]
    shared = [name for name in (each or [{}])[0] if all(name in own for own in each)]

    def height(method: str) -> float:
        return sum(x[method].value + ERRORS_OF_A_BOUND * (x[method].error or 0) for x in each)

    lowest = min((name for name in shared if name != EXACT), key=height, default=VARIATIONAL)
    return [own[lowest] for own in each]


def _diagonalised(summary: Summary) -> Energy | None:
    exact = summary["exact_energy"]
    return None if exact is None else Energy(exact, 0.0, EXACT_VALUE)


def _needs_no_projection(summary: Summary) -> bool:
    """Whether the trained state is nearer to the ground state than a projection can tell."""
    if summary.get("gfmc_kind") != "exact":
        return True
    if summary.get("excess") is None or not summary.get("excess_scale"):
        return False
    gain, error = summary["energy"] - summary["gfmc_energy"], summary["gfmc_error"]
    return summary["excess"] * summary["excess_scale"] < error and abs(gain) < 3 * error
