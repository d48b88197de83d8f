"""`vmc.ground_state`: a whole run in one call."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from jaxtyping import PyTree

from vmc.config.passed import passed_in
from vmc.config.writing import Writer, folder_of
from vmc.engine.blocks import LogRow
from vmc.engine.driver import Listener
from vmc.engine.result import Result
from vmc.engine.stages import Stage
from vmc.families.catalogue import asked_family
from vmc.families.widening import suited_to
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import as_hamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import SignRuleChoice
from vmc.runs.load import as_trained, read_run
from vmc.runs.projection import carry_out
from vmc.runs.runner import Watching, run_in_memory
from vmc.runs.training_folder import train_in_folder
from vmc.sampling.settings import SamplerSettings
from vmc.support import activity
from vmc.support.checks import validate
from vmc.support.devices import full_precision
from vmc.support.efforts import Effort, LanczosSteps
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.choosing import choose_run
from vmc.training.driver import TrainingDriver
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited
from vmc.training.request import RunRequest
from vmc.training.state import RunState

Callback = Callable[[LogRow, Any, PyTree], Any]
Callbacks = Annotated[list[Callback], "a list of functions (row, model, params)"]
Stages = Annotated[list[Stage], "a list of vmc.Stage"]


def ground_state(
    hamiltonian: AnyHamiltonian | Operator,
    model: Any = None,
    *,
    effort: Effort = "normal",
    lanczos: LanczosSteps | None = None,
    gfmc: bool | float | None = None,
    params: PyTree | None = None,
    sampler: SamplerSettings | None = None,
    optimizer: Any = None,
    symmetry: Symmetry | None = None,
    stages: Sequence[Stage] = (),
    steps: int | None = None,
    sign_rule: SignRuleChoice = "auto",
    chunk_size: int | None = None,
    seed: int = 0,
    excited: Excited | None = None,
    early_stopping: EarlyStopping | None = None,
    callbacks: Sequence[Callback] = (),
    tensorboard: str | os.PathLike[str] | None = None,
    progress: bool = True,
    out: str | os.PathLike[str] | None = None,
    start_from: Result | str | os.PathLike[str] | None = None,
) -> Result:
    """Minimise the energy of a wavefunction, measure it on fresh samples, and return a `Result`.

    model: the wavefunction: a Linen or NNX module, or a function (params, configs) -> log ψ. A dict
        gives the keys of a built-in one, as in {"kind": "resnet"}. By default it is chosen from the
        Hamiltonian. A built-in one gains the phases that a complex H needs, and if it comes with
        `params`, any biases.
    effort: "quick", "normal" or "high", or a multiple of the normal one. The names stand for 0.25,
        1 and 15. It trades time for accuracy where there are no stages.
    lanczos: true to end with one Lanczos step, or 2 for two. By default only high effort takes one,
        and a second if that is resolved in about twice the time.
    gfmc: whether to end with Green's function Monte Carlo, or the relative error that it must
        reach. By default normal effort does where that is exact, unless diagonalisation answers,
        and high effort also with a sign problem.
    params: where to start, as `model.init` returns them. A plain function needs them. With no
        `model`, they go to the default model that has such parameters, or else to an RBM.
    sampler: `Metropolis()`, `ExactSum()`, or `Direct()`, which is the default for a normalised
        model.
    optimizer: `SPRING()`, which is the default, `SR()`, `MARCH()`, `Gradient()` or any Optax
        optimiser.
    symmetry: the `Symmetry` to project on.
    stages: parts of the run with settings of their own, each a `Stage`.
    steps: the number of training steps. By default the stages' sum, or else as the model and the
        effort suggest.
    sign_rule: multiplies the model. It is "auto", "none", "marshall", "120" or an angle for each
        site. Say "none" if your model has one built in.
    chunk_size: the most configurations that the model sees at once. By default it is set by the
        memory.
    seed: fixes every random draw.
    excited: an `Excited`, with the earlier runs to stay orthogonal to.
    early_stopping: an `EarlyStopping`.
    callbacks: functions (row, model, params), called after each step with its row of the log. One
        that returns True ends the training. After a rollback, steps come again.
    tensorboard: a folder to log into.
    progress: whether to show the steps, and last the verdict.
    out: a folder to keep the run in. The same call again resumes it, or returns its result.
    start_from: the folder of another run, whose last parameters this one starts from.
    """
    with full_precision(), activity.breaking_silence("planning", "stdout" if progress else None):
        callbacks = validate("callbacks", callbacks, Callbacks)
        hamiltonian, stages = as_hamiltonian(hamiltonian), validate("stages", stages, Stages)
        if params is not None and start_from is not None:
            raise InputError("params and start_from both say where to start. Give one.")
        if all(stage.model is None for stage in stages):  # A larger model needs it as it is.
            model, params = suited_to(hamiltonian, model, params)
        writer, is_written = Writer(), out is not None or start_from is not None
        if is_written:
            model = writer.named(model)
            stages = [dataclasses.replace(x, model=writer.named(x.model)) for x in stages]
        request = RunRequest(
            hamiltonian=hamiltonian,
            model=None if start_from is not None else asked_family(hamiltonian, model),
            effort=effort,
            lanczos=lanczos,
            gfmc=gfmc,
            params=params,
            start_from=None if start_from is None else folder_of("start_from", start_from),
            sign_rule=sign_rule,
            settings=Stage(steps=0, sampler=sampler, optimizer=optimizer, symmetry=symmetry),
            stages=stages,
            steps=steps,
            seed=seed,
            chunk_size=chunk_size,
            excited=validate("excited", excited, Excited | None),
            open_run=as_trained,
            early_stopping=early_stopping,
        )
        config = writer.config(request, model) if is_written else {}
        listeners = [_calling(callbacks)] if callbacks else []
        watching = Watching(verbose=progress, tensorboard=tensorboard, listeners=listeners)
        # The keys of a run to start from are merged with the caller's, as tables.
        asked = None if start_from is not None else request
        if out is None:
            plan, head_start, _ = choose_run(asked or read_run(config, writer.modules))
            project = functools.partial(carry_out, out=None, watching=watching)
            head_start = None if watching.sees_every_step else head_start
            driver = TrainingDriver(plan, bool(callbacks), project, head_start)
            result = run_in_memory(driver, watching)
        else:
            result = train_in_folder(config, writer.modules, Path(out), watching, asked)
            result = _with_state(result, Path(out), config)
    if progress:
        print(result.lines()[-1])
    return result


def _with_state(result: Result, out: Path, config: Table) -> Result:
    if result._trained:
        trained = dataclasses.replace(result._trained, name=str(out), folder=out)
        return dataclasses.replace(result, _trained=trained)
    trained = as_trained(out, passed_in(config))  # It had finished before.
    return dataclasses.replace(trained.result or result, _trained=trained)


def _calling(callbacks: Sequence[Callback]) -> Listener:
    def listener(before: RunState, run: RunState, rows: list[LogRow]) -> bool:
        model, params = run.stage.model, run.state.psi.variables
        answers = [callback(dict(row), model, params) for row in rows for callback in callbacks]
        # Not any true value: `file.write`, for one, returns a count.
        return any(
            answer is True or (getattr(answer, "dtype", None) == np.bool_ and answer)
            for answer in answers
        )

    return listener
