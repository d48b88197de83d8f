"""The model and the stages of a request that leaves them open, and those that more effort adds."""

import dataclasses
from typing import Any

from vmc.engine.stages import Stage, symmetry_of
from vmc.families.catalogue import family_holding, family_of, suggestion_for
from vmc.families.family import Need, Suggestion
from vmc.families.rbm import RBMFamily, rbm_because
from vmc.families.schedule import THERMALIZATION, plain_stage
from vmc.operators.signs import choose_signs
from vmc.optimizers.settings import SR
from vmc.sampling.settings import Metropolis, SampleCounts
from vmc.support.efforts import Effort, level, levels_between
from vmc.support.tables import Table, errors_under, without_none
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.excited import LowerStates
from vmc.training.plan import RunPlan
from vmc.training.request import RunRequest

# A state that starts exact takes only enough steps and samples to show that.
EXACT_STAGE = Stage(
    steps=5,
    sampler=Metropolis(samples=64, final_samples=2**11, thermalization=THERMALIZATION),
    optimizer=SR(),
    symmetry=Symmetry(),
)


def with_default_model(request: RunRequest, lower: LowerStates | None) -> RunRequest:
    """The request with a model in place of None, and the reason for it."""
    hamiltonian = request.hamiltonian
    if request.model is not None:
        return request
    if request.params is None:
        family, reason = _suggestion(request, lower)
    elif (holding := family_holding(hamiltonian, request.params)) and holding.family != RBMFamily():
        family, reason = holding.family, "the model is the default one that has such parameters"
        if request.sign_rule == "auto":
            request = dataclasses.replace(request, sign_rule=holding.sign_rule)
    else:
        return dataclasses.replace(request, model=family_of(hamiltonian, {}))
    return dataclasses.replace(request, model=family, reasons=(reason,))


def _suggestion(request: RunRequest, lower: LowerStates | None) -> Suggestion:
    """Of spins and bosons, only the RBM can be put in any sector and under any sign rule."""
    has_rbm = request.hamiltonian.space.kind in ("spins", "bosons")
    if has_rbm and (request.stages or request.settings.symmetry):
        return rbm_because("stages or a symmetry are given")
    family, reason = suggestion_for(request.hamiltonian)
    if has_rbm and family.holds_signs and request.sign_rule != "auto":
        return rbm_because("a sign rule is given")
    if not lower or family == RBMFamily():
        return Suggestion(family, reason)
    excited = family.above(lower.states)
    return Suggestion(excited, reason) if excited else rbm_because("the state is an excited one")


def with_schedule(request: RunRequest) -> RunRequest:
    """The request with the stages of its effort, if it has none and its family has a schedule.

    Whatever the user has set replaces the schedule's own settings.
    """
    hamiltonian, effort, given = request.hamiltonian, request.effort, request.settings
    family = request.family
    if request.stages:
        return request
    if isinstance(family, RBMFamily) or not (request.reasons or family.is_scheduled_when_named):
        is_usual = request.starts_afresh and not request.excited
        return _in_one_stage(request) if is_usual else request
    with errors_under("ansatz"):
        family = family.sized_for(hamiltonian, effort)
        if not family.is_scheduled:
            return dataclasses.replace(request, model=family)
        filled = family.filled(Need(hamiltonian, choose_signs(hamiltonian, "auto")))
        filled.model(hamiltonian)  # Its keys are checked before they are costed.
    is_other_state = request.excited or symmetry_of(given).asked or not request.starts_afresh
    if filled.starts_exact(hamiltonian) and not is_other_state:
        return dataclasses.replace(request, stages=[_with_given(EXACT_STAGE, given)])
    is_from_scratch = request.starts_afresh and not filled.solver
    efforts = levels_between(None, effort) if is_from_scratch else [level(effort)]
    stages: list[Stage] = []
    for own in filled.stages_for(hamiltonian, efforts):
        # A state that has yet to be trained cannot choose its sector.
        is_first_of_several = not stages and len(efforts) > 1
        changes = dataclasses.replace(given, symmetry=None) if is_first_of_several else given
        stages.append(_with_given(own, changes))
    if not is_from_scratch and stages[0].model:  # The parameters are those of the smaller model.
        stages.insert(0, dataclasses.replace(stages[0], steps=0, model=None))
    return dataclasses.replace(request, model=family, stages=stages, settings=Stage(steps=0))


def _in_one_stage(request: RunRequest) -> RunRequest:
    """A model that takes no schedule still takes its family's optimiser."""
    hamiltonian, given = request.hamiltonian, request.settings
    with errors_under("ansatz"):
        family = request.family.sized_for(hamiltonian, request.effort)
        filled = family.filled(Need(hamiltonian, choose_signs(hamiltonian, "auto")))
        filled.model(hamiltonian)
    own = Stage(steps=0, optimizer=filled.optimizer_for(hamiltonian, "quick"))
    optimizer = _with_given(own, Stage(steps=0, optimizer=given.optimizer)).optimizer
    return dataclasses.replace(
        request, model=family, settings=dataclasses.replace(given, optimizer=optimizer)
    )


def _with_given(own: Stage, given: Stage) -> Stage:
    """A stage of a schedule with the user's settings, whose open ones it fills in."""
    sampler, optimizer = given.sampler, given.optimizer
    if isinstance(sampler, SampleCounts):
        sampler = dataclasses.replace(own.sampler, **without_none(vars(sampler)))  # type: ignore[type-var]
    elif isinstance(sampler, Metropolis):
        sampler = _filled(sampler, own.sampler, "final_samples", "moves")
    if isinstance(optimizer, SR):
        rate = ["learning_rate"] if optimizer.optax == "sgd" else []
        if optimizer.adapts is None and rate and optimizer.schedule != "constant":
            adapted = getattr(own.optimizer, "adapts", None) or []
            left_open = [key for key in adapted if not vars(optimizer)[key]]
            optimizer = dataclasses.replace(optimizer, adapts=left_open or None)
        optimizer = _filled(optimizer, own.optimizer, "diag_shift", *rate)
    changes = Stage(steps=own.steps, sampler=sampler, optimizer=optimizer, symmetry=given.symmetry)
    return changes.over(own)


def _filled(given: Any, own: Any, *names: str) -> Any:
    left_open = [name for name in names if getattr(given, name) in (None, "auto")]
    return dataclasses.replace(given, **{k: v for k, v in vars(own).items() if k in left_open})


def with_more_effort(plan: RunPlan, effort: Effort, given: Stage, asked: Table) -> RunRequest:
    """The request of a planned run, with the further stages that a higher effort takes.

    given, asked: what the user has set for the stages and under [ansatz], which holds in those too.
    """
    request, hamiltonian, last = plan.request, plan.hamiltonian, plan.stages[-1]
    stages, efforts = list(request.stages), levels_between(request.effort, effort)
    stages[-1] = dataclasses.replace(stages[-1], steps=last.prepared.end - last.prepared.start)
    if last.family.starts_exact(hamiltonian) and plan.seeks_ground_state:
        further = [EXACT_STAGE] * len(efforts)
    elif last.family.is_scheduled:
        further = last.family.further_stages(hamiltonian, request.effort, effort, asked)
    else:
        further, images = [], len(plan.sectors.symmetries.group)
        for each in efforts:
            stages.append(plain_stage(stages[-1], hamiltonian, images, each))
    for own in further:
        stage, before = _with_given(own, given), symmetry_of(stages[-1])
        keeps_sector = before.named.asked or not symmetry_of(stage).asked
        stages.append(dataclasses.replace(stage, symmetry=before) if keeps_sector else stage)
    return dataclasses.replace(request, effort=effort, stages=stages, steps=None, extra_steps=0)
