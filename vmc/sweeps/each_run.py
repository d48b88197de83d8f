"""`vmc.gfmc` and `vmc.spectrum`, which take a run, or each finished run of a sweep."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from vmc.operators.algebra import Operator
from vmc.projection.guides import GuideChoice
from vmc.projection.result import GFMCResult
from vmc.runs.load import Run, named
from vmc.runs.projection import project_run
from vmc.runs.runner import Watching
from vmc.runs.spectrum import spectrum_of_run
from vmc.spectra.probed import By
from vmc.spectra.result import Spectrum
from vmc.support import activity
from vmc.support.efforts import Effort
from vmc.support.errors import InputError, RunError
from vmc.support.processes import by_leader, is_leader
from vmc.support.tables import Table
from vmc.sweeps.records import SweepFolder, runs_in
from vmc.sweeps.results import load_sweep

T = TypeVar("T")


def gfmc(
    run: Run,
    precision: float | Mapping[str, float] | None = None,
    *,
    operators: Mapping[str, Operator] | None = None,
    terms: Mapping[str, Table] | None = None,
    orders: Mapping[str, tuple[str, Any]] | None = None,
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    guide: GuideChoice = "auto",
    walkers: int | None = None,
    seed: int = 0,
    progress: bool = True,
    model: Any = None,
    params: Any = None,
) -> GFMCResult | dict[Path, GFMCResult]:
    """Project a trained state towards the ground state, by Green's function Monte Carlo.

    It returns a `GFMCResult`, or for a sweep one for each run's folder. With no sign problem the
    energy is exact, and otherwise it is a fixed-node upper bound. A run that has a folder gets a
    gfmc.json. The same call again resumes, and one with a finer precision goes on from there.

    run: a result, a run's folder or a sweep's.
    precision: the error to reach, relative to the energy. Or give some by name, as in
        {"energy": 1e-5, "structure_factor": 0.01}; that of an array is relative to its largest
        entry. By default the energy's is 5e-5, or what about five minutes on two cores reach.
    operators, terms, orders, functions: your own observables, as in `measure`. They must be
        diagonal, and so made of Z, Sz and n.
    guide: "state" is the trained state. "jastrow" is a Jastrow factor fitted to it, which needs a
        model with no sign problem. "auto" takes the one that reaches the precision sooner.
    walkers: their number. By default it is raised until their bias is under control.
    seed: fixes every random draw.
    progress: whether to show the walk as it goes.
    model, params: as in `load`.
    """
    own = {"operators": operators, "terms": terms, "orders": orders, "functions": functions}
    settings = {"precision": precision, "guide": guide, "walkers": walkers, "seed": seed}
    with activity.breaking_silence("opening the run", "stdout" if progress else None):
        watching, passed = Watching(verbose=progress), named(model, params, None)
        return project_each(run, watching, passed=passed, **own, **settings)


def spectrum(
    run: Run,
    operator: str | Operator | Table | None = None,
    *,
    name: str | None = None,
    by: By | None = None,
    effort: Effort = "normal",
    broadening: float | None = None,
    exact: bool = True,
    seed: int = 0,
    progress: bool = True,
    model: Any = None,
    params: Any = None,
) -> Spectrum | dict[Path, Spectrum]:
    """The excitation spectrum of a trained ground state, such as S(q, ω) or A(k, ω).

    It returns a `Spectrum`, or for a sweep one for each run's folder. A run that has a folder gets
    poles.csv, gaps.csv, spectrum.csv and spectrum.json. Any other operator than the usual one adds
    its name to those of the files.

    run: a result, a run's folder or a sweep's.
    operator: by default "Sz", or "n" for particles with no spin. It may be any operator on one
        site, "transverse" for Sˣˣ + Sʸʸ, "S" for the sum of all three, or "A" for removing and
        adding a particle. Your own is a sum of local terms, or the keys of one term.
    name: of your own operator.
    by: "momentum" or "site". By default it is by site only if the lattice has no periodic axis.
    effort: a multiple of the normal one, or "quick" or "high". More allows a larger basis.
    broadening: the width of each pole in the broadened map. By default 1.5% of its range.
    exact: whether a cluster that can be diagonalised gets the spectrum of its exact state.
    seed: fixes every random draw.
    progress: whether to say what it is doing.
    model, params: as in `load`.
    """
    options: Table = {"operator": operator, "name": name, "by": by, "effort": effort}
    options |= {"broadening": broadening, "exact": exact, "seed": seed}
    options["passed"] = named(model, params, None)
    with activity.breaking_silence("opening the run", "stdout" if progress else None):
        return for_each_run(run, lambda one: spectrum_of_run(one, **options)[0], progress)


def project_each(
    run: Run, watching: Watching, **options: Any
) -> GFMCResult | dict[Path, GFMCResult]:
    project = functools.partial(project_run, watching=watching, **options)
    return for_each_run(run, project, watching.verbose)


def for_each_run(run: Run, task: Callable[[Run], T], verbose: bool) -> T | dict[Path, T]:
    """Of a sweep, each run that can be done is, before any that cannot is an error."""
    if not isinstance(run, str | os.PathLike) or not SweepFolder(Path(run)).holds_sweep:
        return task(run)
    if not (runs := runs_in(sweep := Path(run))):
        raise InputError(f"No run of the sweep {sweep} has finished. See vmc status.")
    results, failures = {}, []
    for path in runs:
        if verbose and is_leader():
            print(f"{path}:", flush=True)
        try:
            results[path] = task(path)
        except (InputError, RunError) as error:
            failures.append(f"{path}: {error}")
    by_leader(lambda: load_sweep(sweep).save())
    if failures:
        raise InputError("\n".join(failures))
    return results
