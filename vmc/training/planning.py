"""From a request to a plan. Bad input fails here, before any step is compiled."""

import dataclasses
from typing import Any, NamedTuple, cast

from ansatz.core.wrappers import InSector, SignRule, own_rule, unwrap
from vmc.engine.model_checks import traced_psi
from vmc.engine.own_signs import is_better_without
from vmc.engine.prepared_stage import prepare_stage
from vmc.engine.stages import Stage, scaled_to, symmetry_of
from vmc.exact.diagonalization import is_quick
from vmc.operators.hamiltonian import Hamiltonian, with_open_sector
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import Signs, choose_signs, holds_rule
from vmc.optimizers.settings import as_settings, for_excited_state, near_classical_state
from vmc.presets import defaults
from vmc.presets.building import Built, kind_of, stage_models
from vmc.presets.networks import SIGNED_KINDS
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import errors_under
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.training.default_stages import plain_stages, with_default_model, with_ladder
from vmc.training.excited import LowerStates
from vmc.training.plan import PlannedStage, RunPlan
from vmc.training.request import RunRequest
from vmc.training.sectors import Sectors

# Of the first stage: the steps that train a state with which to choose its sector.
SEARCH_SHARE = 0.4


def plan_run(asked: RunRequest) -> RunPlan:
    """Check a request, and work out its defaults. Call it inside `full_precision`."""
    hamiltonian = _in_some_sector(asked.hamiltonian)
    lower = _lower_states(asked, hamiltonian)
    request = with_ladder(with_default_model(asked, hamiltonian, lower), hamiltonian)
    with errors_under("ansatz"):
        model, signs, outer_angles, has_hidden_rule = _with_signs(request, hamiltonian)
    if lower:  # Only the ground state is free of signs.
        signs = signs._replace(positive=False, excited=True)

    stages = _stages(request, hamiltonian, signs)
    with errors_under("symmetry"):
        symmetries = Symmetries(hamiltonian, map(symmetry_of, stages))
        named_sectors = [symmetries.sector(symmetry_of(stage)) for stage in stages]
    images, space = len(symmetries.group), cast(SpinSpace, hamiltonian.space)
    projector = with_rule = Projector(symmetries.group, space, outer_angles)
    is_positive = signs.positive and all(map(with_rule.holds_rule, named_sectors))
    if _holds_its_signs(request, hamiltonian):
        projector = Projector(symmetries.group, space, None)

    if not request.stages:
        stages = plain_stages(stages[0], defaults.steps(hamiltonian, images), request.effort)
    stages = scaled_to(request.steps, stages)
    models = stage_models(hamiltonian, signs._replace(positive=is_positive), images, model, stages)
    sectors = [Sectors(symmetries, projector, built.model, with_rule) for built in models]
    for stage, own in zip(stages, sectors, strict=True):
        own.check_reach(symmetry_of(stage))

    # A theorem, a diagonalisation or trials can choose a sector. An untrained state cannot.
    is_blind = request.starts_afresh and not (is_positive or lower or is_quick(hamiltonian))
    if is_blind and len(sectors[0].candidates(symmetry_of(stages[0]))) > 1:
        stages = _with_search_first(stages)
        models, sectors = [models[0], *models], [sectors[0], *sectors]

    params = request.params
    if request.stored:
        stored_model = models[request.stored.stage].model
        # A plain function cannot make parameters, and so its first ones give their shapes.
        like = params if stored_model is models[0].model else None
        params = request.stored.variables_for(traced_psi(hamiltonian, stored_model, like, None))
    return RunPlan(
        request=asked,
        hamiltonian=hamiltonian,
        params=params,
        sign_rule=signs.angles if projector is with_rule else None,
        has_hidden_rule=has_hidden_rule,
        is_positive=is_positive,
        stages=_planned(request, hamiltonian, stages, models, sectors),
        lower=lower,
        notes=request.notes,
        reasons=request.reasons,
        survey=asked.survey,
    )


def _holds_its_signs(request: RunRequest, hamiltonian: AnyHamiltonian) -> bool:
    """Whether the network is of a kind that needs no sign rule, and the user has asked for none."""
    if request.sign_rule != "auto" or own_rule(request.model) is not None:
        return False
    if request.is_built_in:
        return kind_of(hamiltonian, request.model) in SIGNED_KINDS
    return unwrap(request.model).network.has_own_signs


def _in_some_sector(hamiltonian: AnyHamiltonian) -> AnyHamiltonian:
    """For total_sz = "lowest", any sector serves to check the input until one has been chosen."""
    spins = with_open_sector(hamiltonian)
    if spins and spins.left_open == "lowest":
        return spins.in_sector(next(spins.sectors()))
    return hamiltonian


def _lower_states(request: RunRequest, hamiltonian: AnyHamiltonian) -> LowerStates | None:
    if request.lanczos and (request.excited or not isinstance(hamiltonian, Hamiltonian)):
        raise InputError(
            "A Lanczos step is for the lowest state of a lattice model. Leave lanczos out."
        )
    stops_by_v_score = request.early_stopping and request.early_stopping.v_score
    if isinstance(hamiltonian, Hamiltonian) and request.excited:
        return LowerStates(request.excited, hamiltonian, request.seed, request.open_run)
    if request.excited or (stops_by_v_score and hamiltonian.infinite_temperature_energy is None):
        raise InputError(
            "Excited states and the V-score are not for real coordinates. Leave them out."
        )
    return None


class _Signed(NamedTuple):
    """outer_angles: of the sign rule that is still to be put around the model.

    is_hidden: whether the rule was left out since the model's values hold it already.
    """

    model: Any
    signs: Signs
    outer_angles: tuple[float, ...] | None
    is_hidden: bool = False


def _with_signs(request: RunRequest, hamiltonian: AnyHamiltonian) -> _Signed:
    """The model and its sign rule, which a trained model must not get a second time."""
    model, choice = request.model, request.sign_rule
    if isinstance(model, InSector):
        model = model.source
    if holds_rule(hamiltonian, model, choice):
        signs = choose_signs(hamiltonian, list(own_rule(model) or ()))
        if isinstance(model, SignRule) and own_rule(model.model) is None:
            return _Signed(model.model, signs, signs.angles)
        return _Signed(model, signs, None)

    signs = choose_signs(hamiltonian, choice)
    is_known = request.is_built_in or request.stored or _holds_its_signs(request, hamiltonian)
    may_hide_its_rule = choice == "auto" and not is_known
    if may_hide_its_rule and signs.angles:
        assert isinstance(hamiltonian, Hamiltonian)  # Only spins have a rule.
        if is_better_without(signs.angles, hamiltonian, model, request.params, request.chunk_size):
            return _Signed(model, choose_signs(hamiltonian, "none"), None, is_hidden=True)
    return _Signed(model, signs, signs.angles)


def _stages(request: RunRequest, hamiltonian: AnyHamiltonian, signs: Signs) -> list[Stage]:
    """The stages, each with the run's own settings where it has none."""
    whole = request.settings
    if whole.symmetry is None:
        with errors_under("ansatz"):
            is_rbm = request.is_built_in and kind_of(hamiltonian, request.model) == "rbm"
        is_ours_to_project = is_rbm and request.starts_afresh and not request.stages
        symmetry = defaults.symmetry(hamiltonian, signs) if is_ours_to_project else Symmetry()
        whole = dataclasses.replace(whole, symmetry=symmetry)
    stages = [stage.over(whole) for stage in request.stages] or [whole]
    if not request.excited:
        return stages
    return [dataclasses.replace(s, optimizer=for_excited_state(s.optimizer)) for s in stages]


def _with_search_first(stages: list[Stage]) -> list[Stage]:
    """The first stage split in two, of which the earlier is projected only on what was named."""
    first, *others = stages
    steps = round(SEARCH_SHARE * first.steps)
    search = dataclasses.replace(first, steps=steps, symmetry=symmetry_of(first).named)
    return [search, dataclasses.replace(first, steps=first.steps - steps, model=None), *others]


def _planned(
    request: RunRequest,
    hamiltonian: AnyHamiltonian,
    stages: list[Stage],
    models: list[Built],
    sectors: list[Sectors],
) -> tuple[PlannedStage, ...]:
    """Check each stage in its largest sector, and fill in its defaults."""
    planned, start, chunk_size = list[PlannedStage](), 0, request.chunk_size
    is_near_classical = request.starts_afresh and models[0].table.get("start") == "product"
    for stage, built, own in zip(stages, models, sectors, strict=True):
        sector = max(own.candidates(symmetry_of(stage)), key=lambda each: len(each.members))
        is_first_model = built is models[0]
        prepared = prepare_stage(
            hamiltonian,
            own.model_in(sector),
            request.params if is_first_model else None,
            stage,
            start=start,
            extra_steps=request.extra_steps if len(planned) == len(stages) - 1 else 0,
            chunk_size=chunk_size,
        )
        if is_near_classical and not as_settings(stage.optimizer).learning_rate:
            faster = near_classical_state(prepared.optimizer, hamiltonian)  # type: ignore[arg-type]
            prepared = prepared.with_optimizer(faster, stage.steps)
        settings = dataclasses.replace(
            stage, sampler=prepared.sampling.settings, optimizer=prepared.optimizer
        )
        planned.append(PlannedStage(settings, sector, prepared, own, built.table))
        start, chunk_size = prepared.end, prepared.psi.model_rows
    return tuple(planned)
