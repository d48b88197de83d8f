"""What is asked of finished runs, each given as a result or as the path of its folder."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from vmc.config.derived_operators import mean_term, slope
from vmc.engine.trained import Trained
from vmc.observables.built_operators import lattice_of, squared_order
from vmc.observables.estimates import Observables
from vmc.observables.extrapolation import Extrapolation, fit_line
from vmc.observables.measuring import DEFAULT_SAMPLES, observe
from vmc.observables.probes import probes_for
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian
from vmc.runs.load import Run, as_trained, named
from vmc.sampling.settings import MAX_FINAL_SAMPLES
from vmc.support.checks import Count, Index, Positive, Real, validate
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.tables import Table, errors_under

Precisions = Annotated[dict[str, Positive], 'errors by name, such as {"binder": 0.001}']
Operators = Annotated[
    dict[str, Operator | Hamiltonian], 'operators by name, such as {"zz": Z(0) @ Z(1)}'
]
Terms = Annotated[
    dict[str, dict[str, Any]], 'terms by name, such as {"bond": {"operators": "S.S", "shell": 1}}'
]
Orders = Annotated[
    dict[str, tuple[str, Real | list[Real]]],
    'an operator and a wave vector by name, such as {"neel": ("S", [3.14, 3.14])}',
]
Keys = Annotated[list[str], 'a list of keys, such as ["J2"]']
Functions = Annotated[dict[str, Callable[[Any], Any]], "functions of one configuration, by name"]

FEWEST_RUNS = 3


def measure(
    run: Run,
    groups: Sequence[str] | None = None,
    *,
    operators: Mapping[str, Operator] | None = None,
    region: Sequence[int] | None = None,
    fidelity_with: Run | None = None,
    lanczos: bool = False,
    samples: int = DEFAULT_SAMPLES,
    precision: float | Mapping[str, float] | None = None,
    max_samples: int = 2**22,
    exact: bool = True,
    seed: int = 0,
    terms: Mapping[str, Table] | None = None,
    orders: Mapping[str, tuple[str, Any]] | None = None,
    derivatives: Sequence[str] = (),
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    model: Any = None,
    params: Any = None,
    potential: Any = None,
) -> Observables:
    """Observables of a result, or of a run's folder, from fresh samples.

    groups: any of "magnetization", "correlations", "dimers" and "chirality"; by default those of
        the first three that apply.
    operators: your own, by name. region: sites whose second Rényi entropy is wanted.
    fidelity_with: another run. lanczos: add the energy after one Lanczos step.
    precision: sample on, up to `max_samples`, until the named errors, or all, are this small.
    exact: whether to add the exact values, where diagonalisation takes only seconds.
    terms: by name, the keys of a term, whose mean over its places is wanted.
    orders: by name, (operator, wave vector), for the squared order parameter.
    derivatives: keys of the Hamiltonian, for dE/dKEY. functions: of one configuration, by name.
    model, params, potential: as in `vmc.load`.
    """
    samples = validate("samples", samples, Count)
    max_samples = max(validate("max_samples", max_samples, Count), samples)
    if max_samples > MAX_FINAL_SAMPLES:
        raise InputError(
            f"{max_samples:,} samples are past the limit. Use at most {MAX_FINAL_SAMPLES:,}."
        )
    goals = validate("precision", precision, Positive | Precisions | None)
    seed = validate("seed", seed, Index)
    with full_precision():
        trained = as_trained(run, named(model, params, potential))
        own = _by_name(
            _operators(trained, operators or {}, terms or {}, orders or {}, derivatives),
            validate("functions", functions or {}, Functions).items(),
        )
        return observe(
            trained,
            probes_for(trained, groups, own, region, lanczos, seed),
            fidelity_with=None if fidelity_with is None else as_trained(fidelity_with),
            samples=samples,
            goals=goals,
            max_samples=max_samples,
            exact=validate("exact", exact, bool),
            seed=seed,
        )


def _operators(
    trained: Trained, operators: Any, terms: Any, orders: Any, derivatives: Any
) -> Iterator[tuple[str, Operator]]:
    for name, each in validate("operators", operators, Operators).items():
        yield name, each.operator if isinstance(each, Hamiltonian) else each
    for name, table in validate("terms", terms, Terms).items():
        with errors_under(name):
            yield name, mean_term(trained.spin_hamiltonian, table)
    for name, (operator, wave_vector) in validate("orders", orders, Orders).items():
        lattice = lattice_of(trained.spin_hamiltonian, "An order parameter")
        with errors_under(name):
            yield name, squared_order(lattice, operator, np.atleast_1d(wave_vector).tolist())
    for key in validate("derivatives", derivatives, Keys):
        key, operator = slope(trained.spin_hamiltonian, key)
        yield f"dE/d{key}", operator


def _by_name(*lists: Iterable[tuple[str, Any]]) -> Table:
    found = {}
    for name, each in itertools.chain(*lists):
        if name in found:
            raise InputError(f"Two observables have the name {name}. Give each its own.")
        found[name] = each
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
