"""What is asked of finished runs, each given as a result or as the path of its folder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from vmc.config.derived_operators import own_observables, slopes_in
from vmc.observables.averaging import Averaging
from vmc.observables.estimates import Observables
from vmc.observables.extrapolation import Extrapolation, fit_line
from vmc.observables.measuring import DEFAULT_SAMPLES, observe
from vmc.observables.probes import probes_for
from vmc.operators.algebra import Operator
from vmc.operators.on_lattice import on_lattice
from vmc.runs.load import Run, as_trained, named
from vmc.sampling.settings import MAX_FINAL_SAMPLES
from vmc.spectra.driver import fidelity_susceptibility
from vmc.storage.folder import SUSCEPTIBILITY
from vmc.support.checks import Count, Index, Positive, validate
from vmc.support.devices import full_precision
from vmc.support.efforts import LanczosSteps
from vmc.support.errors import InputError
from vmc.support.tables import Table

Precisions = Annotated[dict[str, Positive], 'errors by name, such as {"binder": 0.001}']

FEWEST_RUNS = 3


def measure(
    run: Run,
    groups: Sequence[str] | None = None,
    *,
    operators: Mapping[str, Operator] | None = None,
    region: Sequence[int] | None = None,
    fidelity_with: Run | None = None,
    lanczos: LanczosSteps = False,
    samples: int = DEFAULT_SAMPLES,
    precision: float | Mapping[str, float] | None = None,
    max_samples: int | None = None,
    exact: bool = True,
    seed: int = 0,
    terms: Mapping[str, Table] | None = None,
    orders: Mapping[str, tuple[str, Any]] | None = None,
    derivatives: Sequence[str] = (),
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    susceptibilities: Sequence[str] = (),
    model: Any = None,
    params: Any = None,
    potential: Any = None,
) -> Observables:
    """Measure observables of a trained state on fresh samples.

    It returns a mapping from names to triples (value, error, exact). Its `about` holds the wave
    vectors, bonds and positions that label the arrays.

    The values are means over the symmetries of H that keep the quantum numbers you named. Its
    `averaged` lists them, its `own` has the trained state's own values under the same names, and
    its `symmetry` says what is averaged over and what the state breaks.

    run: a result, or a run's folder.
    groups: the built-in observables. Spins have "magnetization", "correlations", "dimers" and
        "chirality". Particles have "densities", "charge_correlations", "one_body" and "pairs", and
        electrons those of spins too. By default the usual ones that apply are measured.
    operators: your own, by name, as in {zz = "Z(0) @ Z(3)"}.
    region: the sites whose second Rényi entropy is wanted.
    fidelity_with: another run on the same lattice, for the fidelity |⟨φ|ψ⟩|² with it.
    lanczos: true to add the energy after one Lanczos step, or 2 for that after two as well.
    samples: the fewest to take.
    precision: sample on until the errors are this small. Give one number, or some by name. What
        would take over 2²⁷ samples is refused.
    max_samples: stop short of the precision after this many, with a warning.
    exact: whether to add the exact values, where diagonalisation takes only seconds.
    terms: by name, the keys of a term. Its mean over its places is measured.
    orders: by name, an operator O and a Cartesian wave vector q, for ⟨m†m⟩ with m = Σ exp(iq·rᵢ) Oᵢ
        / N. The operator "S" sums over the three axes.
    derivatives: keys of the Hamiltonian, for dE/dKEY = ⟨∂H/∂KEY⟩.
    functions: by name, functions of one configuration, whose means are measured.
    susceptibilities: keys of the Hamiltonian, for the fidelity susceptibility per site in each,
        Σₙ |⟨n|∂H/∂KEY|0⟩|² / N (Eₙ − E₀)². It is named fidelity_susceptibility_KEY.
    model, params, potential: as in `load`.
    """
    samples = validate("samples", samples, Count)
    max_samples = validate("max_samples", max_samples, Count | None)
    if (most := max(samples, max_samples or 0)) > MAX_FINAL_SAMPLES:
        raise InputError(f"{most:,} samples are past the limit. Use at most {MAX_FINAL_SAMPLES:,}.")
    goals = validate("precision", precision, Positive | Precisions | None)
    seed = validate("seed", seed, Index)
    with full_precision():
        trained = as_trained(run, named(model, params, potential))
        asked = operators or {}, terms or {}, orders or {}, derivatives, functions or {}
        own = own_observables(trained.stage.hamiltonian, *asked)
        slopes = slopes_in(trained.stage.hamiltonian, susceptibilities)
        is_on_sites = on_lattice(trained.stage.hamiltonian)
        has_means = is_on_sites and (groups is None or groups or own)
        averaging = Averaging(trained, seed) if has_means else None
        group = averaging.group if averaging else None
        found = observe(
            trained,
            probes_for(trained, groups, own, region, lanczos, seed, group),
            fidelity_with=None if fidelity_with is None else as_trained(fidelity_with),
            samples=samples,
            goals=goals,
            max_samples=max_samples,
            averaging=averaging,
            exact=validate("exact", exact, bool),
            seed=seed,
        )
        for key, slope in slopes.items():
            estimate, warnings = fidelity_susceptibility(trained, slope, exact, seed)
            found = found.with_estimate(SUSCEPTIBILITY + key, estimate, warnings)
        return found


def extrapolate(runs: Sequence[Run]) -> Extrapolation:
    """Fit a line to the runs' energies against their variances, weighted by the error bars.

    Where the runs scatter about the line by more than those, the error grows by √(χ² per degree).
    """
    if not isinstance(runs, list | tuple) or len(runs) < FEWEST_RUNS:
        raise InputError(
            f"A line and its error need a list of at least {FEWEST_RUNS} runs. Train more, with "
            "other network sizes."
        )
    with full_precision():
        return fit_line([as_trained(run) for run in runs])
