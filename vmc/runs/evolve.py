"""`vmc.evolve`: a whole evolution in one call."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from jaxtyping import PyTree

from vmc.config.evolution.from_python import evolution_config
from vmc.config.writing import Writer
from vmc.evolution.driver import EvolutionDriver
from vmc.evolution.request import Axis
from vmc.evolution.result import Evolution
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import as_hamiltonian
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.runs.evolution_folder import evolve_in_folder, planned
from vmc.runs.runner import Watching, run_in_memory
from vmc.sampling.settings import SamplerSettings
from vmc.support import activity
from vmc.support.checks import validate
from vmc.support.devices import full_precision
from vmc.support.efforts import Effort
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetry


def evolve(
    hamiltonian: LatticeHamiltonian | Operator,
    model: Any = None,
    *,
    time: float,
    start: Any = None,
    every: float | None = None,
    operator: Operator | None = None,
    drives: Sequence[tuple[Any, Operator]] = (),
    measure: Mapping[str, Any] | None = None,
    correlation: Axis | None = None,
    sources: Sequence[int] | None = None,
    method: Literal["tdvp", "projected"] | None = None,
    tolerance: float | None = None,
    cutoff: float | None = None,
    exact: bool = True,
    effort: Effort = "normal",
    params: PyTree | None = None,
    sampler: SamplerSettings | None = None,
    symmetry: Symmetry | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
    out: str | os.PathLike[str] | None = None,
) -> Evolution:
    """Follow a state under exp(−iHt), and return an `Evolution` with its curve.

    model: as in `ground_state`, and fitted to the start. By default the start is held fixed, and is
        multiplied by a correlator state that grows as needed.
    start: the state at t = 0. It is a product state such as "+x" or "neel", a list that repeats
        over the sites, or a run. Without one, the model begins at `params`.
    operator: is applied to the start, which is then normalised.
    drives: pairs (c, O) that add c(t)·O to H. A c is a function of t, a formula in t, or a table
        (times, values).
    measure: arguments of `measure`. The energy and the magnetisation are always measured.
    time, every, correlation, sources, method, tolerance, cutoff, exact: as the keys of [evolution].
    out: a folder to keep it in. The same call again resumes it, or returns its result.
    """
    keys = {"start": start, "time": time, "every": every, "operator": operator, "measure": measure}
    keys |= {"correlation": correlation, "sources": sources, "exact": exact}
    keys |= {"method": method, "tolerance": tolerance, "cutoff": cutoff}
    with full_precision(), activity.breaking_silence("planning", "stdout" if progress else None):
        given = as_hamiltonian(hamiltonian)
        if not (spins := on_lattice(given)):
            raise InputError(f"Only a lattice model can be evolved, and this is {given.space}.")
        writer, ansatz = Writer(), {"model": model, "params": params, "chunk_size": chunk_size}
        settings = {
            "sampler": validate("sampler", sampler, SamplerSettings | None),
            "symmetry": validate("symmetry", symmetry, Symmetry | None),
        }
        config = {"seed": seed, "effort": effort}
        config |= evolution_config(writer, spins, drives, ansatz, settings, keys)
        watching = Watching(verbose=progress)
        if out is None:
            result = run_in_memory(EvolutionDriver(planned(config, writer.modules)[0]), watching)
        else:
            result = evolve_in_folder(config, writer.modules, Path(out), watching)
    if result.stalled:
        warnings.warn(result.stalled, RuntimeWarning, stacklevel=2)
    if progress:
        print(*result.lines()[-1 - len(result.warnings) :], sep="\n")
    return result
