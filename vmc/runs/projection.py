"""`vmc.gfmc`: a projection of a finished run, in memory or in a folder inside the run's own."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import Field

from vmc.config.derived_operators import own_observables
from vmc.operators.algebra import Operator
from vmc.projection.control import MOST_WALKERS, Goal
from vmc.projection.driver import Options, ProjectionDriver
from vmc.projection.guides import GuideChoice
from vmc.projection.result import GFMCResult
from vmc.runs.load import Run, as_trained
from vmc.runs.runner import Opened, Watching, run_in_folder, run_in_memory
from vmc.storage.folder import GFMC, RunFolder, write_atomically
from vmc.support.checks import Index, Precision, validate
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.processes import by_leader
from vmc.support.tables import Table

Precisions = Annotated[dict[str, Precision], 'errors by name, such as {"staggered_mz2": 0.01}']
Walkers = Annotated[int, Field(ge=16, le=MOST_WALKERS), f"a whole number from 16 to {MOST_WALKERS}"]

# Of one core, where no precision is asked for: about five minutes on two.
SECONDS = 600
CHECKPOINTS = "gfmc"
# An error so many times the stored one. A smaller ratio would pick the errors that are low by luck.
WORSE = 2


def project_run(
    run: Run,
    *,
    precision: float | Mapping[str, float] | None = None,
    operators: Mapping[str, Operator] | None = None,
    terms: Mapping[str, Table] | None = None,
    orders: Mapping[str, tuple[str, Any]] | None = None,
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    guide: GuideChoice = "auto",
    walkers: int | None = None,
    seed: int = 0,
    watching: Watching,
    passed: Table | None = None,
) -> GFMCResult:
    """`vmc.gfmc` of one run."""
    asked = validate("precision", precision, Precision | Precisions | None) or {}
    goal = Goal(precision=asked if isinstance(asked, dict) else {"energy": asked}, seconds=SECONDS)
    options = Options(
        guide=validate("guide", guide, GuideChoice),
        walkers=validate("walkers", walkers, Walkers | None),
        seed=validate("seed", seed, Index),
    )
    with full_precision():
        trained = as_trained(run, passed)
        if trained.result is None:
            raise InputError(f"{trained.name} is not finished. Repeat its vmc run first.")
        asked = operators or {}, terms or {}, orders or {}, (), functions or {}
        own = own_observables(trained.stage.hamiltonian, *asked)
        driver = ProjectionDriver(trained, dataclasses.replace(options, own=own), goal)
        result = carry_out(driver, trained.folder, watching)
    assert result  # Only an optional one is given up.
    return result


def carry_out(driver: ProjectionDriver, out: Path | None, watching: Watching) -> GFMCResult | None:
    """out: the folder of the trained state, if it has one."""
    watching = Watching(
        verbose=watching.verbose, should_stop=watching.should_stop, save_every=watching.save_every
    )
    if out is None:
        return run_in_memory(driver, watching)
    plan = {"step": int(driver.trained.state.step), "digest": by_leader(lambda: _digest(driver))}
    # Another guide, seed or observable is another walk, and takes nothing away from this one.
    folder = out / CHECKPOINTS / "{step}_{digest}".format(**plan)
    result = run_in_folder(folder, plan, out, lambda _: Opened(driver, plan), watching)
    if not result or (driver.goal.is_optional and not result.is_controlled):
        return result
    if by_leader(lambda: _store(result, RunFolder(out))):
        return result
    warning = f"{GFMC} keeps the energy of an earlier projection, which is the better one."
    return dataclasses.replace(result, warnings=[*result.warnings, warning])


def _store(result: GFMCResult, folder: RunFolder) -> bool:
    """Whether its energy is now the run's. Each observable is kept from the better walk."""
    new, old = result.summary(), folder.projection(result.step)
    is_worse = old and (not result.is_controlled or result.error > WORSE * old["error"])
    first, second = (old, new) if old and is_worse else (new, old or new)
    observables = dict(first["observables"])
    for name, entry in second["observables"].items():
        if name not in observables or _error(observables[name]) > WORSE * _error(entry):
            observables[name] = entry
    content = json.dumps(first | {"observables": observables}, allow_nan=False) + "\n"
    write_atomically(folder.path / GFMC, content.encode())
    return not is_worse


def _error(entry: Table) -> float:
    return float(np.max(np.array(entry["error"], float)))


def _digest(driver: ProjectionDriver) -> str:
    """Of the parameters and the options. The user's own observables count by their values."""
    options, state = driver.options, driver.trained.state
    own = driver.observables.own_values(np.asarray(state.walkers.configs)[:64])
    arrays = [*jax.tree.leaves(state.psi.params), *(x.astype(np.float32) for x in own.values())]
    digest = hashlib.sha256(repr((options.guide, options.walkers, options.seed, [*own])).encode())
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:8]
