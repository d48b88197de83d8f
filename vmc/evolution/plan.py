"""An evolution with its input checked and its defaults worked out. Nothing has moved yet."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from ansatz.core.wavefunction import Wavefunction
from ansatz.core.wrappers import unwrap
from vmc.engine.trained import Trained, same_sites
from vmc.evolution.correlations import kick, source_sites
from vmc.evolution.request import EvolutionRequest
from vmc.evolution.schedule import Schedule
from vmc.evolution.states import models
from vmc.evolution.states.models import ModelSchedule
from vmc.evolution.states.starts import Bound, Start
from vmc.evolution.stepping.trajectory import Trajectory
from vmc.operators.algebra import Operator
from vmc.operators.expansion import Expansion
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.checks import Count, validate
from vmc.support.efforts import level
from vmc.support.errors import InputError
from vmc.support.formatting import count_text
from vmc.support.tables import Table, errors_under, take, with_known_keys

DEFAULT_KIND, OWN_KIND = "correlator", "start"


@dataclasses.dataclass(frozen=True)
class EvolutionPlan:
    """trajectories: of the state, and then of a kicked copy for each of a correlation's sources."""

    request: EvolutionRequest
    schedule: Schedule
    trajectories: list[Trajectory]
    sources: list[int]

    @property
    def models(self) -> ModelSchedule:
        """Of the state itself."""
        return self.trajectories[0].models

    @property
    def hamiltonian(self) -> LatticeHamiltonian:
        return self.schedule.hamiltonian

    @property
    def own_psi(self) -> Wavefunction | None:
        """The model that moves. The default one has another run's start, which is checked there."""
        return None if self.models.layouts else self.trajectories[0].model(0).stage.psi

    def outline(self) -> list[str]:
        """What is about to evolve, and how."""
        space, stage = self.hamiltonian.space, self.trajectories[0].model(0).stage
        integration = self.request.integration
        lines = [f"{space}: {count_text(space.dimension)} states"]
        if sizes := [layout.parameter_count for layout in self.models.layouts]:
            growth = f", and up to {sizes[-1]:,} as the residual grows" if sizes[1:] else ""
            lines.append(f"the start times a correlator state with {sizes[0]:,} parameters{growth}")
        else:
            count = sum(leaf.size for leaf in jax.tree.leaves(stage.psi.params))
            fitted = ", fitted to the start" if self.models.needs_fit else ""
            lines.append(f"{stage.psi.model.name} with {count:,} parameters{fitted}")
        if self.sources:
            lines.append(f"and a kicked copy for each of the sites {self.sources}")
        if drives := [drive.name for drive in self.schedule.drives]:
            lines.append(f"in time: {', '.join(drives)}")
        how = f"by {integration.method}, with {stage.description}"
        return [*lines, f"{len(integration.times):,} rows up to t = {integration.time:g}, {how}"]


def plan_evolution(request: EvolutionRequest) -> EvolutionPlan:
    """Call it inside `full_precision`."""
    schedule, start, integration = _in_sector_of_start(request), request.start, request.integration
    hamiltonian, starts = schedule.hamiltonian, [start]
    sources = source_sites(hamiltonian, integration)
    if sources and start is None:
        raise InputError("A correlation needs a start. Give one, in place of the parameters.")
    for site in sources:
        assert start is not None and integration.correlation
        operator = kick(hamiltonian, integration.correlation, site)
        operator = operator if start.operator is None else operator @ start.operator
        starts.append(dataclasses.replace(start, operator=operator))

    with errors_under("ansatz"):
        trajectories = [
            Trajectory(request, schedule, _models(request, hamiltonian, x, is_copy=k > 0), x, k)
            for k, x in enumerate(starts)
        ]
    trajectories[0].model(0)  # It checks the sampler and the model.
    return EvolutionPlan(request, schedule, trajectories, sources)


def _in_sector_of_start(request: EvolutionRequest) -> Schedule:
    """H in the start's sector of Sᶻ if both have one, and otherwise in all sectors at once."""
    schedule, start = request.schedule, request.start
    hamiltonian = schedule.hamiltonian
    if hamiltonian.space.boson_stride:
        raise InputError("Fermions beside bosons cannot be evolved in time. Use one of the two.")
    if start is None:
        return schedule
    _check_fit(start, hamiltonian)
    if hamiltonian.space.has_particles:
        theirs = start.trained.spin_hamiltonian if start.trained else None
        if hamiltonian.left_open and theirs and theirs.sector in hamiltonian.sectors():
            schedule = schedule.in_space(**theirs.sector_keys)
        _check_particles(start, schedule.hamiltonian)
        return schedule
    total_sz, asked = start.total_sz(hamiltonian.space), hamiltonian.requested_sz
    if hamiltonian.names_sz and total_sz != asked:
        has = "no one value of it" if total_sz is None else f"total Sz = {total_sz:g}"
        raise InputError(
            f"The Hamiltonian has total_sz = {asked:g}, and the start has {has}. Leave total_sz "
            "out: the start sets it."
        )
    if total_sz is not None and abs(total_sz) > hamiltonian.space.highest_sz:
        raise InputError(f"The operator {start.operator} leaves nothing of the start. Change one.")
    is_kept = hamiltonian.has_sz_sectors and request.integration.correlation in (None, "z")
    if hamiltonian.has_sz_sectors and total_sz is not None and not is_kept:
        raise InputError(
            f'correlation = "{request.integration.correlation}" leaves the sector of total Sz '
            'that the start lies in. Use "z".'
        )
    return schedule.in_space(total_sz=total_sz if is_kept and total_sz is not None else "any")


def _check_fit(start: Start, hamiltonian: LatticeHamiltonian) -> None:
    source, sites = start.source, hamiltonian.n_sites
    if start.operator is not None and not any(term.coupling for term in start.operator.terms):
        raise InputError("The operator is zero, and leaves nothing of the start. Use another.")
    for term in start.operator.terms if start.operator else []:
        if any(site >= sites for _, site in term.factors):
            raise InputError(
                f"The operator has the term {term}, but the sites are 0 to {sites - 1}. Correct it."
            )
    if isinstance(source, Trained):
        theirs = source.spin_hamiltonian
        if not same_sites(hamiltonian, theirs):
            raise InputError(
                f"The start, {source.name} ({theirs.space}), is on another lattice than the "
                f"Hamiltonian ({hamiltonian.space}). Use the same lattice, boundaries and spin."
            )
        if hamiltonian.constraint_set.forms != theirs.constraint_set.forms:
            raise InputError(
                f"The start, {source.name}, has other constraints than the Hamiltonian. Give both "
                "the same."
            )
    elif hamiltonian.constraints and not hamiltonian.space.has_particles:
        free = hamiltonian.replaced(total_sz="any").space
        if not free.holds(Start(source).chains(free)).all():
            raise InputError(
                "The start does not meet the Hamiltonian's constraints. Use one that does, such "
                'as "-z" or "neel" under a blockade.'
            )


def _check_particles(start: Start, hamiltonian: LatticeHamiltonian) -> None:
    space, source = hamiltonian.space, start.source
    if isinstance(source, Trained) and not hamiltonian.has_space_of(source.spin_hamiltonian):
        raise InputError(
            f"The start, {source.name}, has {source.spin_hamiltonian.space}, and the Hamiltonian "
            f"has {space}. Give both the same."
        )
    expansion = Expansion(start.operator or Operator(), space)
    for weights in space.charge_weights:
        if term := expansion.breaks_conservation_of("Sz", weights):
            raise InputError(
                f"The operator has the term {term}, which changes a fixed number of particles. "
                "Use one that keeps them."
            )


def _models(
    request: EvolutionRequest, hamiltonian: LatticeHamiltonian, start: Start | None, is_copy: bool
) -> ModelSchedule:
    """The models for a start."""
    keys = dict(request.model) if isinstance(request.model, Mapping) else None
    kind = str(take(dict(keys), "kind", DEFAULT_KIND)).casefold() if keys is not None else None
    trained = start.trained if start else None
    if request.params is not None and (request.model is None or kind in (DEFAULT_KIND, OWN_KIND)):
        raise InputError("params are those of a model. Give the model too.")
    if request.model is None or kind == DEFAULT_KIND:
        return _default(request, hamiltonian, start, keys, is_copy)

    table, given, needs_fit = Table(), Bound(request.model, request.params), start is not None
    if kind == OWN_KIND:
        if not (start and trained):
            raise InputError("kind = 'start' is the model of a run. Start from one, or remove it.")
        table = with_known_keys(keys or {}, ["kind"])
        given, needs_fit = Bound.of(trained), start.is_changed(hamiltonian.space)
    elif keys is not None:
        model, table = models.built_with_phases(hamiltonian, keys)
        given = Bound(model, request.params)
    if start is None and request.params is None and not unwrap(given.model).network.holds_variables:
        raise InputError('There is no start. Give one, such as "+x", or the model\'s params.')
    given = models.with_phases(hamiltonian, given)
    given, sector = models.projected(hamiltonian, given, request.symmetry)
    return ModelSchedule([given], sector, table, needs_fit=needs_fit)


def _default(
    request: EvolutionRequest,
    hamiltonian: LatticeHamiltonian,
    start: Start | None,
    keys: Table | None,
    is_copy: bool,
) -> ModelSchedule:
    if start is None:
        raise InputError('There is no start. Give one, such as "+x".')
    if request.symmetry and request.symmetry.asked:
        raise InputError(
            "The default model keeps every symmetry of the start by itself. Remove [symmetry], or "
            "name a kind of model."
        )
    if keys is None and (trained := start.trained):
        network, theirs = unwrap(trained.stage.model).network, trained.spin_hamiltonian
        if not (network.is_built_in or models.has_phases(theirs, *Bound.of(trained))):
            cure = 'Or set kind = "correlator", which holds it fixed and moves a factor of ours.'
            raise InputError(models.NO_PHASES.format(network.name, cure))
    keys = with_known_keys(keys or {}, ["kind", "parameters"])
    budgets = validate("parameters", keys.get("parameters"), Count | models.Sizes | None)
    budgets = np.unique(budgets or models.BUDGETS[level(request.effort)]).tolist()
    table = {"kind": DEFAULT_KIND, "parameters": budgets}
    # A copy's residual says little of when it should grow, so it starts at the largest size.
    return models.default_schedule(hamiltonian, start, budgets[-1:] if is_copy else budgets, table)
