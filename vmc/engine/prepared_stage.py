"""A stage worked out for one model: its checks, its defaults, its plan and its first state."""

import dataclasses
import gc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jaxtyping import PyTree

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.core.wrappers import unwrap
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.tensor import pick_block_size
from ansatz.numerics.inspection import memory_available, rows_like, tree_bytes
from vmc.engine.penalty import Penalty
from vmc.engine.stages import Stage
from vmc.engine.step import PARAMETERS, WALKERS, Plan, State
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.estimator import local_estimator
from vmc.operators.hamiltonian import AnyHamiltonian, Hamiltonian
from vmc.optimizers.settings import Gradient, as_settings
from vmc.sampling.batches import ChainSource, Walkers
from vmc.sampling.settings import Direct, Metropolis, SampleCounts, Sampling
from vmc.support.devices import replicated, sample_mesh
from vmc.support.errors import InputError
from vmc.support.tables import section
from vmc.symmetry import orbits
from vmc.symmetry.groups import Sector

# The parameters, their gradient and update, the optimiser's memory, and the step's old state.
PARAMETER_COPIES = 8
ALL_TERMS_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class Leg:
    """Steps `start` to `end` of a run, checked and with nothing compiled yet.

    model: with its sign rule and projection. psi: the same, bound to shapes in place of arrays.
    """

    hamiltonian: AnyHamiltonian
    model: Any
    psi: Wavefunction
    sampling: Sampling
    optimizer: Gradient
    plan: Plan
    start: int
    end: int

    def tabulating(self, sector: Sector) -> "Leg":
        """The same, with a table of amplitudes if that saves work. The model is in `sector`."""
        hamiltonian, settings = self.hamiltonian, self.sampling.settings
        if not isinstance(hamiltonian, Hamiltonian) or isinstance(settings, Direct):
            return self
        proposals = getattr(settings, "sweep_size", 0) * getattr(settings, "replicas", 0)
        evaluations = self.sampling.samples * (proposals + len(hamiltonian.elements.moves) // 2)
        if not orbits.pays(hamiltonian.space, sector, self.psi, evaluations):
            return self
        table = replicated(orbits.Orbits.of(hamiltonian.space, sector), self.plan.mesh)
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, orbits=table))

    def penalised(self, penalties: tuple[Penalty, ...]) -> "Leg":
        plan = dataclasses.replace(self.plan, penalties=replicated(penalties, self.plan.mesh))
        return dataclasses.replace(self, plan=plan)

    def damped(self, factor: float) -> "Leg":
        """The same, with steps cut to a length of 1 at most, and then multiplied by `factor`."""
        longest = min(self.optimizer.max_step_norm, 1.0)
        limits = replicated({"damping": factor, "max_step_norm": longest}, self.plan.mesh)
        rule = dataclasses.replace(self.plan.rule, **limits)
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, rule=rule))

    def first_state(
        self, seed: int, params: PyTree | None, chains: Any = None, product: Any = None
    ) -> State:
        """The state before the stage's first step.

        chains: configurations to start from, in place of random ones.
        product: the log amplitudes of a product state, for fresh parameters to start near.
        """
        key, walkers_key, params_key = _keys(np.int64(seed))
        configs = self.sampling.settings.start(walkers_key, self.hamiltonian)
        if chains is not None and isinstance(self.sampling.settings, Metropolis):
            configs = jnp.asarray(np.resize(chains, configs.shape))
        if product is not None:
            network = unwrap(self.model).network
            params = network.source.near_product_state(
                network.init(params_key, configs[:1]), product
            )
        try:
            psi = _initial_psi(self.model, params, params_key, configs, self.psi.model_rows)
        except ValueError as error:
            raise InputError(str(error)) from error
        if isinstance(self.hamiltonian, ContinuousHamiltonian):
            # A flow that is drawn from need be defined over one period only.
            drawn = isinstance(self.sampling.settings, Direct)
            self.hamiltonian.check_periodic(None if drawn else psi, configs[0])
        optimizer = jax.jit(type(self.plan.rule).init)(self.plan.rule, psi.params)
        state = State(psi, optimizer, Walkers.at(configs), key, jnp.asarray(np.int32(self.start)))
        return replicated(state, self.plan.mesh)


def plan_leg(
    hamiltonian: AnyHamiltonian,
    model: Any,
    params: PyTree | None,
    stage: Stage,
    start: int,
    end: int,
    chunk_size: int | None,
) -> Leg:
    """Models are only traced here, on shapes. Call it inside `full_precision`."""
    with section({}, "sampler"):
        sampling = (stage.sampler or SampleCounts()).resolve(hamiltonian, model)
    configs = jax.ShapeDtypeStruct(
        (sampling.samples, hamiltonian.n_sites), hamiltonian.space.config_dtype
    )
    psi = traced_psi(hamiltonian, model, params, chunk_size)
    coordinates = Coordinates.of(psi, configs)
    optimizer = as_settings(stage.optimizer)
    optimizer = _with_subsampling_checked(optimizer, hamiltonian, sampling, stage.steps)
    optimizer = optimizer.resolve(
        hamiltonian, psi, rows_like(configs, optimizer.minibatch or sampling.samples)
    )
    mesh, source = sample_mesh(), sampling.source
    if isinstance(source, ChainSource) and source.power is None:
        has_phases = jnp.issubdtype(psi.network_dtype(configs), jnp.complexfloating)
        source = dataclasses.replace(source, flattest=has_phases)
    plan = Plan(
        local_estimator(hamiltonian),
        local_estimator(hamiltonian, optimizer.terms) if optimizer.terms else None,
        start + stage.steps - (optimizer.all_terms_steps or 0),
        None,
        source,
        optimizer.rule(stage.steps, start),
        optimizer.clip_energies,
        optimizer.minibatch,
        end > start,
        coordinates,
        pick_block_size(psi, coordinates),
        mesh,
    )
    _check_optax(plan, psi, optimizer)
    return Leg(hamiltonian, model, psi, sampling, optimizer, replicated(plan, mesh), start, end)


def _with_subsampling_checked(
    optimizer: Gradient, hamiltonian: AnyHamiltonian, sampling: Sampling, steps: int
) -> Gradient:
    if optimizer.minibatch and not 2 <= optimizer.minibatch <= sampling.samples:
        raise InputError(
            f"minibatch = {optimizer.minibatch} does not fit the {sampling.samples} samples of a "
            f"step. Use 2 to {sampling.samples}, or leave it out."
        )
    if not optimizer.terms:
        return optimizer
    available = len(hamiltonian.elements.moves) if isinstance(hamiltonian, Hamiltonian) else 0
    if optimizer.terms > available:
        raise InputError(
            f"terms = {optimizer.terms} is more than the Hamiltonian's {available} off-diagonal "
            "terms. Use fewer, or leave it out to use them all."
        )
    if optimizer.all_terms_steps is not None:
        return optimizer
    return dataclasses.replace(optimizer, all_terms_steps=math.ceil(ALL_TERMS_SHARE * steps))


@jax.jit
def _keys(seed: np.int64) -> tuple[jax.Array, ...]:
    """One program, where each operation by itself would compile its own."""
    key = jax.random.key(seed)
    return key, *jax.vmap(jax.random.fold_in, (None, 0))(key, np.array([WALKERS, PARAMETERS]))


def _initial_psi(
    model: Any, params: PyTree | None, key: jax.Array, configs: jax.Array, chunk_size: int | None
) -> Wavefunction:
    if params is None:
        params = unwrap(model).network.init(key, configs[:1])
    return bind(model, params, configs, chunk_size)


def traced_psi(
    hamiltonian: AnyHamiltonian, model: Any, params: PyTree | None, chunk_size: int | None
) -> Wavefunction:
    """The wavefunction with shapes in place of arrays."""
    hamiltonian.space.check_model(unwrap(model).network)
    configs = jax.ShapeDtypeStruct((2, hamiltonian.n_sites), hamiltonian.space.config_dtype)

    def traced() -> Wavefunction:
        return jax.eval_shape(
            lambda configs: _initial_psi(model, params, jax.random.key(0), configs, chunk_size),
            configs,
        )

    try:
        try:
            psi = traced()
        except TypeError as error:
            # The user's own compiled code can pin the model's NumPy constants to 32 bits.
            if "int32" not in str(error) or "int64" not in str(error):
                raise
            jax.clear_caches()
            gc.collect()
            psi = traced()
    except (ValueError, TypeError, IndexError, FlaxError) as error:
        raise InputError(
            f"The model cannot be used on {configs.dtype} configurations of {hamiltonian.n_sites} "
            f"sites: {error}"
        ) from error
    if not tree_bytes(psi.params):
        raise InputError(
            "The model has no real or complex parameters, so there is nothing to train."
        )
    if PARAMETER_COPIES * tree_bytes(psi.params) > memory_available():
        raise InputError(
            f"The model's parameters take {tree_bytes(psi.params) / 1e9:,.1f} GB, and training "
            f"keeps {PARAMETER_COPIES} copies, more than the memory available. Use a smaller model."
        )
    return psi


def _check_optax(plan: Plan, psi: Wavefunction, optimizer: Gradient) -> None:
    """Trace an update alone, so that an optimiser's own complaint comes before the run."""
    rule = plan.rule
    try:
        jax.eval_shape(lambda p: rule.transformed(p, rule.init(p).optax, p, 0), psi.params)
    except (ValueError, TypeError) as error:
        name = optimizer.optax if isinstance(optimizer.optax, str) else "the one given"
        raise InputError(
            f"The Optax optimiser ({name}, with options = {optimizer.options}) cannot be used: "
            f"{error}. Correct the options, or use an optimiser that needs gradients alone."
        ) from error
