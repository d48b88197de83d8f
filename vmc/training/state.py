"""Where a run stands, and where it stands as it enters a stage."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ansatz.core.model import Model
from ansatz.core.wavefunction import Wavefunction
from ansatz.core.wrappers import unwrap
from ansatz.networks.growth import grown
from vmc.engine.blocks import LogRow
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.step import State, Stream
from vmc.families.family import SAMPLES_FOR_GROWTH, Beginning
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import InputError
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.divergence import STEP_FACTOR, Rollback
from vmc.training.plan import RunPlan

PROBED_CONFIGS = 16


class RunState(NamedTuple):
    """All that changes during a run, and so all that a checkpoint holds.

    stage_index, stage: the stage in hand, projected on `sector`.
    notes: warnings about the choice of that sector.
    anchors: the states at the ends of the last two sound windows, the older first.
    """

    stage_index: int
    sector: Sector
    notes: tuple[str, ...]
    stage: PreparedStage
    state: State
    history: list[LogRow]
    anchors: tuple[State, State]
    rollbacks: tuple[Rollback, ...]

    @property
    def steps_done(self) -> int:
        return len(self.history)

    @property
    def ends_stage(self) -> bool:
        return self.steps_done == self.stage.end

    @property
    def stage_history(self) -> list[LogRow]:
        return self.history[self.stage.start :]

    @property
    def retries(self) -> int:
        """The number of rollbacks in this stage, for divergence."""
        return sum(x.stage == self.stage_index and not x.is_restart for x in self.rollbacks)

    @property
    def restarts(self) -> int:
        return sum(rollback.is_restart for rollback in self.rollbacks)

    def with_rollbacks(self, rollbacks: tuple[Rollback, ...]) -> "RunState":
        """The same, with these rollbacks behind it and the shorter steps that they call for."""
        run = self._replace(rollbacks=rollbacks)
        if not run.retries:
            return run
        return run._replace(stage=self.stage.damped(STEP_FACTOR**run.retries))


def enter_stage(
    plan: RunPlan, index: int, sector: Sector, before: RunState | None, notes: tuple[str, ...] = ()
) -> RunState:
    """The run before a stage's first step, with the parameters and chains of any stage `before`."""
    activity.doing("drawing the first configurations")
    stage, seed = plan.stage_in(index, sector).tabulating(sector), plan.request.seed
    if before is None:
        state = stage.first_state(seed, plan.params)
    else:
        has_samples = not before.stage.step_plan.batches.is_exact
        chains = before.state.walkers.configs if has_samples else None
        state = stage.first_state(seed, _carried(plan, index, stage, before), chains)
        if stage.model == before.stage.model:  # Another may have far stiffer directions.
            state = _at_pace_of(before.state, stage, state)
    if state.psi.projection and _vanishes(state.psi, np.asarray(state.walkers.configs)):
        raise InputError(
            f"Nothing is left of the model when it is projected on {Symmetry.of(sector)}: it has "
            "a symmetry of its own, or starts as a constant. Use another sector, a model without "
            "that symmetry, or random initial parameters."
        )
    return RunState(
        stage_index=index,
        sector=sector,
        notes=notes,
        stage=stage,
        state=state,
        history=before.history if before else [],
        anchors=(state, state),
        rollbacks=before.rollbacks if before else (),
    )


def _at_pace_of(before: State, stage: PreparedStage, state: State) -> State:
    """With the factors on the rate and the shift that were found, if both stages adapt those."""
    pace, optimizer = before.optimizer.memory.pace, state.optimizer
    if not (pace and optimizer.memory.pace):
        return state
    pace = replicated(pace.limited_to(stage.step_plan.rule.adapts), stage.step_plan.mesh)
    return state._replace(optimizer=optimizer._replace(memory=optimizer.memory._replace(pace=pace)))


def _beginning(plan: RunPlan, index: int, params: PyTree | None, is_projected: bool) -> Beginning:
    return Beginning(
        hamiltonian=plan.hamiltonian,
        network=unwrap(plan.stages[index].network).network,
        seed=plan.request.seed,
        params=params,
        lower=plan.lower.rivals if plan.lower else None,
        penalty=plan.lower.penalty if plan.lower else 0.0,
        is_projected=is_projected,
        has_sign_rule=bool(plan.sign_rule),
        has_steps=plan.total_steps > 0,
    )


def first_parameters(plan: RunPlan) -> PyTree | None:
    """Those that the model's family starts it from, or None for random ones."""
    return plan.family.first_parameters(_beginning(plan, 0, plan.params, plan.is_projected))


def after_growth(plan: RunPlan, run: RunState) -> RunState:
    """A run that has just entered a stage, with what the family makes of a larger model."""
    before, stage = plan.stages[run.stage_index - 1 : run.stage_index + 1]
    if stage.family is before.family or stage.network == before.network:
        return run
    psi = jax.device_get(run.state.psi)
    beginning = _beginning(plan, run.stage_index, psi.variables, bool(psi.projection))
    if (params := stage.family.after_growth(beginning)) is None:
        return run
    state = run.stage.first_state(plan.request.seed, params, run.state.walkers.configs)
    return run._replace(state=state, anchors=(state, state))


def _carried(plan: RunPlan, index: int, stage: PreparedStage, before: RunState) -> PyTree:
    """The variables of the stage before, fitted to this stage's model."""
    variables = jax.device_get(before.state.psi.variables)
    smaller, larger = (unwrap(each.model).network for each in (before.stage, stage))
    if smaller == larger:
        return variables
    configs = jax.device_get(before.state.walkers.configs)[:SAMPLES_FOR_GROWTH]
    key = jax.random.fold_in(before.state.key, Stream.PARAMETERS)
    return _grown(index, smaller, variables, larger, jax.random.fold_in(key, index), configs)


def check_growth(plan: RunPlan) -> None:
    """Refuse a stage whose model cannot take over from the one before, ahead of any training."""
    networks = [unwrap(stage.network).network for stage in plan.stages]
    key = jax.random.key(0)
    for index, (smaller, larger) in enumerate(itertools.pairwise(networks), 1):
        if smaller != larger:
            configs = plan.hamiltonian.space.random_configs(key, SAMPLES_FOR_GROWTH)
            _grown(index, smaller, smaller.init(key, configs[:1]), larger, key, configs)


def _grown(
    index: int, smaller: Model, variables: PyTree, larger: Model, key: jax.Array, configs: Any
) -> PyTree:
    fresh = larger.init(key, configs[:1])
    try:
        return grown(smaller, variables, larger, fresh, configs)
    except ValueError as error:
        raise InputError(f"Stage {index + 1}: {error}") from None


def _vanishes(psi: Wavefunction, configs: np.ndarray) -> bool:
    """Whether the images cancel to rounding at each of a few configurations."""
    terms = np.asarray(_log_terms(psi, configs[:: math.ceil(len(configs) / PROBED_CONFIGS)]))
    amplitudes = np.exp(terms.astype(complex) - terms.real.max(axis=1, keepdims=True))
    eps = np.finfo(np.float32 if psi.model.has_own_signs else terms.dtype).eps
    rounding = 4 * eps * (1 + abs(terms).max())
    return bool((abs(amplitudes.mean(axis=1)) < rounding).all())


@jax.jit
def _log_terms(psi: Wavefunction, configs: Any) -> jax.Array:
    return psi.log_terms(configs)
