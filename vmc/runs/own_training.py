"""`vmc.Training`: the step of every run, as a pure function for a loop of your own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jaxtyping import Array, PyTree

from ansatz.core.wrappers import unwrap
from ansatz.numerics.pullback import is_inexact
from vmc.engine.objective import Loss, Objective, as_objective
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.stages import Stage
from vmc.engine.step import Record, State, StepPlan, Stream, sampling_step, take_step
from vmc.families.catalogue import asked_family
from vmc.families.widening import suited_to
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import as_hamiltonian
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import SignRuleChoice, choose_signs
from vmc.operators.spin_estimator import SpinEstimator
from vmc.optimizers.settings import SPRING, Gradient, as_settings
from vmc.runs.other_couplings import Choices, elements_at
from vmc.support.checks import Count, validate
from vmc.support.devices import as_key, known_values, outside_any_trace, sharded
from vmc.support.errors import InputError
from vmc.training.choosing import choose_plan
from vmc.training.driver import TrainingDriver
from vmc.training.planning import hides_sign_rule
from vmc.training.request import RunRequest
from vmc.training.state import first_parameters

# The steps of a schedule that has no end.
ENDLESS = 2**31 - 1
# Of the off-diagonal energy. A rule that undoes itself costs 2, and one on random phases about 0.
CLEAR_RISE = 0.5


class TrainingState(NamedTuple):
    """All that changes from step to step. It is a pytree, and its `params` are the model's."""

    inner: State
    elements: MatrixElements | None
    constant: Array

    @property
    def params(self) -> PyTree:
        return self.inner.psi.variables

    @property
    def configs(self) -> Array:
        return self.inner.walkers.configs


class Training:
    """The step that `ground_state` takes, as two pure functions, `init` and `step`.

    Both can be put under `jax.jit`, `jax.vmap` and `jax.lax.scan`, with x64 on or off. Its `model`
    has the sign rule, so `model.apply(state.params, configs)` is log ψ.

    hamiltonian, model, optimizer, sign_rule, chunk_size: as in `ground_state`.
    sampler: as there, or a `Sampler` of your own.
    objective: what to minimise in place of the energy. It is an `Objective`, or a function
        `loss(model, params, configs, weights)` that returns one number, as `vmc.energy` does.
    steps: the length of the optimiser's schedule. By default the rate stays constant.
    """

    def __init__(
        self,
        hamiltonian: AnyHamiltonian | Operator,
        model: Any,
        *,
        sampler: Any = None,
        optimizer: Any = None,
        objective: Objective | Callable[..., Array] | None = None,
        steps: int | None = None,
        sign_rule: SignRuleChoice = "auto",
        chunk_size: int | None = None,
    ) -> None:
        hamiltonian, minimised = as_hamiltonian(hamiltonian), as_objective(objective)
        if optimizer is None and isinstance(minimised, Loss):  # Its units need not be those of H.
            optimizer = SPRING(adapts=["learning_rate"])
        optimizer = as_settings(optimizer)
        if isinstance(minimised, Loss):
            _refuse_keys_of_the_energy(optimizer)
        if validate("steps", steps, Count | None) is None:
            optimizer = dataclasses.replace(optimizer, schedule="constant", all_terms_steps=0)
        self._request = RunRequest(
            hamiltonian=hamiltonian,
            model=asked_family(hamiltonian, suited_to(hamiltonian, model, None)[0]),
            stages=[Stage(steps=steps or ENDLESS, sampler=sampler, optimizer=optimizer)],
            objective=minimised,
            sign_rule=sign_rule,
            chunk_size=chunk_size,
        )
        self._prepared: _Prepared | None = None

    @property
    def model(self) -> Any:
        return self._ready(None).model

    def init(
        self, key: Array, params: PyTree | None = None, couplings: Any = None
    ) -> TrainingState:
        """The state before the first step, with its chains in equilibrium.

        params: where to start. A plain function needs them. By default a Linen module draws them
            from the key, and an NNX module starts from its own.
        couplings: other values for the keys of a named model, as in {"h": 0.5}, or another
            Hamiltonian with the same terms. They may be traced. The sector, the sign rule and the
            learning rate stay those of `hamiltonian`. Couplings that need another sector or rule
            are refused, except inside `jax.jit`, which hides their values.
        """
        ready = self._ready(params)
        stage, elements, constant = ready.stage, None, ready.stage.hamiltonian.constant
        if couplings is not None:
            if isinstance(self._request.objective, Loss):
                raise InputError(
                    "couplings would not reach the Hamiltonian that your loss function uses. Make "
                    "a Training for each value."
                )
            if not ready.choices:
                raise InputError("couplings are for a lattice. Make a Training for each potential.")
            elements, constant = elements_at(ready.choices, couplings)  # type: ignore[assignment]
        if params is not None and ready.has_rule_to_check:
            for known in known_values(params):
                outside_any_trace(_refuse_learned_rule, self._request, known)
        inner = stage.init(as_key(key), ready.start() if params is None else params)
        state = TrainingState(inner, elements, jnp.asarray(constant, float))
        with jax.default_matmul_precision("highest"):
            return _thermalized(stage.step_plan, state, stage.sampling.thermalization)

    def step(self, state: TrainingState) -> tuple[TrainingState, Record]:
        """The state after one update, and estimates at the parameters that it started from.

        Those are the total `energy`, its `error`, the `variance` of H and the `acceptance`. A step
        that is not finite is `skipped`, and moves only the chains. If the objective is a
        function, `loss` is its value.
        """
        with jax.default_matmul_precision("highest"):  # A GPU would round products to TF32.
            return _step(self._ready(state.params).stage.step_plan, state)

    def _ready(self, params: PyTree | None) -> "_Prepared":
        """The plan is made once, for the first parameters that come."""
        if self._prepared is None:
            known = _stand_ins(params, lambda leaf: isinstance(leaf, jax.core.Tracer))
            self._prepared = outside_any_trace(_prepared, self._request, known)
        return self._prepared


class _Prepared(NamedTuple):
    """start: gives the parameters that a built-in family starts from, if they are not random."""

    stage: PreparedStage
    model: Any
    start: Callable[[], PyTree | None]
    choices: Choices | None
    has_rule_to_check: bool


def _prepared(asked: RunRequest, params: PyTree | None) -> _Prepared:
    # The rule is settled at untrained parameters, so that `jit` cannot change the wavefunction.
    is_hidden = hides_sign_rule(asked, _untrained(asked, params), CLEAR_RISE)
    rule = "none" if is_hidden else asked.sign_rule
    signs = choose_signs(asked.hamiltonian, rule)
    plan = choose_plan(dataclasses.replace(asked, params=params, sign_rule=rule, signs=signs))
    run = TrainingDriver(plan).init()  # It checks the model, and any fast paths of the user's.
    stage, model = run.stage, plan.as_given(run.stage.model)
    if isinstance(asked.objective, Loss):
        stage = stage.with_step(objective=asked.objective.of(model))
    # NumPy's arrays take the precision of the caller.
    stage = dataclasses.replace(stage, step_plan=jax.device_get(stage.step_plan))

    @functools.cache
    def start() -> PyTree | None:
        fresh = dataclasses.replace(plan, params=None)
        return jax.device_get(outside_any_trace(first_parameters, fresh))

    choices, family = None, asked.model
    if (given := on_lattice(asked.hamiltonian)) and (planned := on_lattice(plan.hamiltonian)):
        has_default_dtype = not asked.own_model and not (family and family.dtype)
        is_guided = not (plan.family.holds_signs or unwrap(stage.model).network.has_own_signs)
        is_real = is_guided and has_default_dtype and signs.positive
        choices = Choices(given, planned, is_guided and asked.sign_rule == "auto", is_real)
    return _Prepared(stage, model, start, choices, rule == "auto")


def _untrained(request: RunRequest, params: PyTree | None) -> PyTree | None:
    """The first parameters of the user's own model, or small random ones for a function."""
    if request.own_model is None:
        return None
    key = jax.random.key(0)
    configs = request.hamiltonian.space.random_configs(key, 1)
    try:
        return unwrap(request.own_model).network.init(key, configs)
    except (ValueError, TypeError, IndexError, FlaxError):  # Planning names any other cause.
        return _stand_ins(params, is_inexact)


def _refuse_keys_of_the_energy(optimizer: Gradient) -> None:
    for key in ("terms", "minibatch", "clip_energies"):
        if getattr(optimizer, key) != getattr(Gradient, key):
            raise InputError(f"The optimiser's {key} has no effect on a loss function. Remove it.")


def _refuse_learned_rule(request: RunRequest, params: PyTree) -> None:
    if hides_sign_rule(request, params, CLEAR_RISE):
        raise InputError(
            "These params hold the signs already, which the sign rule would undo. Make the "
            'Training with sign_rule="none".'
        )


def _stand_ins(params: PyTree, is_replaced: Callable[[Any], bool]) -> PyTree:
    """Small random numbers in place of some leaves. They pass the checks of a plan."""
    rng = np.random.default_rng(0)

    def stand_in(leaf: Any) -> Any:
        if not is_replaced(leaf):
            return leaf
        return np.asarray(0.01 * rng.normal(size=np.shape(leaf)), jnp.result_type(leaf))

    return jax.tree.map(stand_in, params)


def _at_couplings(plan: StepPlan, state: TrainingState) -> StepPlan:
    if state.elements is None:
        return plan
    whole, some = (
        each and dataclasses.replace(cast(SpinEstimator, each), elements=state.elements)
        for each in (plan.estimator, plan.subsampled_estimator)
    )
    return dataclasses.replace(plan, estimator=whole, subsampled_estimator=some)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=2)
def _thermalized(plan: StepPlan, state: TrainingState, sweeps: int) -> TrainingState:
    draw = functools.partial(sampling_step, stream=Stream.THERMALIZING, index=0, discard=sweeps)
    return state._replace(inner=sharded(draw)(_at_couplings(plan, state), state.inner)[2])


@jax.jit
def _step(plan: StepPlan, state: TrainingState) -> tuple[TrainingState, Record]:
    inner, numbers = sharded(take_step)(_at_couplings(plan, state), state.inner)
    info = Record(*numbers)
    flags = {"skipped": info.skipped > 0, "inexact_solve": info.inexact_solve > 0}
    return state._replace(inner=inner), info._replace(energy=info.energy + state.constant, **flags)
