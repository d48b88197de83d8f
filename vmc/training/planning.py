"""Planning: every default of a request is chosen here, once. Bad input fails before any step."""

import dataclasses

from jaxtyping import PyTree

from ansatz.core.wrappers import own_rule, unwrap
from vmc.engine.own_signs import rise_by_rule
from vmc.engine.stages import Stage, scaled_to, symmetry_of
from vmc.exact.diagonalization import is_quick
from vmc.families.catalogue import changed
from vmc.families.family import Family, Need
from vmc.families.schedule import plain_stage
from vmc.operators.on_lattice import on_lattice, with_open_sector
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import Signs, choose_signs
from vmc.optimizers.settings import for_excited_state
from vmc.support.efforts import Level, level
from vmc.support.tables import errors_under
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.defaults import with_default_model, with_schedule
from vmc.training.plan import RunPlan, lower_states
from vmc.training.request import RunRequest
from vmc.training.sectors import Rule, Sectors, without_sector

# Of the first stage: the steps that train a state with which to choose its sector.
SEARCH_SHARE = 0.4


def plan_run(asked: RunRequest) -> RunPlan:
    """Check a request, and work out its defaults. Call it inside `full_precision`."""
    hamiltonian = _in_some_sector(asked.hamiltonian)
    request = dataclasses.replace(asked, hamiltonian=hamiltonian)
    lower = lower_states(request)
    request = _with_first_model(with_schedule(with_default_model(request, lower)))
    with errors_under("ansatz"):
        if not (request.stored or request.signs) and hides_sign_rule(request, request.params):
            request = dataclasses.replace(request, sign_rule="none")
        rule = Rule.of(request)
    request = dataclasses.replace(request, signs=rule.signs)
    signs = rule.signs._replace(positive=False, excited=True) if lower else rule.signs
    stages = _stages(request, signs)
    sectors = Sectors(request, stages, rule)
    images = len(sectors.symmetries.group)

    if not request.stages:
        named = level(request.effort)
        efforts: list[Level] = ["normal", "high"] if named == "high" else [named]
        stages = [plain_stage(stages[0], hamiltonian, images, each) for each in efforts]
    need = Need(hamiltonian, signs._replace(positive=sectors.is_positive), images)
    family, stages = _with_models_filled(request, scaled_to(request.steps, stages), need)

    # A theorem, a diagonalisation or trials can choose a sector. An untrained state cannot.
    if request.starts_afresh and not (sectors.is_positive or lower or is_quick(hamiltonian)):
        with errors_under("ansatz"):
            network = rule.model_of(family, hamiltonian)
        if len(sectors.candidates(network, symmetry_of(stages[0]))) > 1:
            stages = _with_search_first(stages)
    request = dataclasses.replace(request, model=family, stages=stages, steps=None)
    plan = RunPlan.of(request, sectors, lower)
    return dataclasses.replace(plan, has_own_stages=bool(asked.stages))


def _in_some_sector(hamiltonian: AnyHamiltonian) -> AnyHamiltonian:
    """For total_sz = "lowest", any sector serves to check the input until one has been chosen."""
    spins = with_open_sector(hamiltonian)
    if spins and spins.left_open == "lowest":
        return spins.in_sector(next(spins.sectors()))
    return hamiltonian


def _with_first_model(request: RunRequest) -> RunRequest:
    """What the first stage changes of the model is the run's own model."""
    if not request.stages or (first := request.stages[0]).model is None:
        return request
    with errors_under("stages.1.ansatz"):
        family = changed(request.hamiltonian, request.family, first.model)
    stages = [dataclasses.replace(first, model=None), *request.stages[1:]]
    return dataclasses.replace(request, model=family, stages=stages)


def hides_sign_rule(request: RunRequest, params: PyTree | None, least_rise: float = 0.0) -> bool:
    """Whether the user's own model holds the default rule in its values, which would undo it."""
    hamiltonian, model = on_lattice(request.hamiltonian), request.own_model
    if model is None or request.sign_rule != "auto" or not hamiltonian:
        return False
    model, angles = without_sector(model), choose_signs(hamiltonian, "auto").angles
    if not angles or own_rule(model) is not None or unwrap(model).network.has_own_signs:
        return False
    return rise_by_rule(angles, hamiltonian, model, params, request.chunk_size) > least_rise


def _stages(request: RunRequest, signs: Signs) -> list[Stage]:
    """The stages, with the symmetry and the shift that the user has left open."""
    symmetry = Symmetry()
    is_usual = request.starts_afresh and not request.stages
    if (is_usual or request.family.needs_projection) and request.settings.symmetry is None:
        symmetry = request.family.default_symmetry(Need(request.hamiltonian, signs))
    stages = [stage.over(Stage(steps=0, symmetry=symmetry)) for stage in request.whole_stages]
    if not request.excited:
        return stages
    return [dataclasses.replace(s, optimizer=for_excited_state(s.optimizer)) for s in stages]


def _with_models_filled(
    request: RunRequest, stages: list[Stage], need: Need
) -> tuple[Family, list[Stage]]:
    """A stage's changes apply to the keys as they were given, so its defaults follow them."""
    family = request.family
    with errors_under("ansatz"):
        first, filled = family.filled(need), []
    for number, stage in enumerate(stages, 1):
        if stage.model is not None:
            with errors_under(f"stages.{number}.ansatz"):
                family = changed(need.hamiltonian, family, stage.model)
                stage = dataclasses.replace(stage, model=family.filled(need))
        filled.append(stage)
    return first, filled


def _with_search_first(stages: list[Stage]) -> list[Stage]:
    """The first stage split in two, of which the earlier is projected only on what was named."""
    first, *others = stages
    steps = round(SEARCH_SHARE * first.steps)
    search = dataclasses.replace(first, steps=steps, symmetry=symmetry_of(first).named)
    return [search, dataclasses.replace(first, steps=first.steps - steps), *others]
