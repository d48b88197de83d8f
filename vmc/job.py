"""Check a run's inputs, work out its defaults, and build its plan and first state."""

import dataclasses
import gc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jaxtyping import PyTree

from ansatz.coordinates import Coordinates
from ansatz.geometry import pick_block_size
from ansatz.inspection import memory_available, rows_like, tree_bytes
from ansatz.model import SignRule, as_model, split_sign_rule
from ansatz.wavefunction import Wavefunction, bind
from vmc.continuum import ContinuousHamiltonian
from vmc.devices import replicated, sample_mesh
from vmc.errors import InputError
from vmc.estimator import local_estimator
from vmc.hamiltonian import AnyHamiltonian, Hamiltonian
from vmc.optimizers import Gradient
from vmc.sampling import Direct, Sampler, Sampling
from vmc.signs import Signs
from vmc.sources import Walkers
from vmc.step import PARAMETERS, WALKERS, Plan, State, place

# The parameters, their gradient and update, the optimiser's memory, and the step's old state.
PARAMETER_COPIES = 8
ALL_TERMS_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that has passed every check and has compiled nothing yet.

    fingerprint: of the user's own model and potential, which a config merely names.
    """

    hamiltonian: AnyHamiltonian
    model: Any
    params: PyTree | None
    sampling: Sampling
    optimizer: Gradient
    plan: Plan
    chunk_size: int
    parameter_count: int
    steps: int
    seed: int
    fingerprint: str
    warnings: tuple[str, ...]

    def first_state(self) -> State:
        key = jax.random.key(self.seed)
        configs = self.sampling.settings.start(jax.random.fold_in(key, WALKERS), self.hamiltonian)
        try:
            psi = _initial_psi(self.model, self.params, key, configs, self.chunk_size)
        except ValueError as error:
            raise InputError(str(error)) from error
        if isinstance(self.hamiltonian, ContinuousHamiltonian):
            # A flow that is drawn from need be defined over one period only.
            drawn = isinstance(self.sampling.settings, Direct)
            self.hamiltonian.check_periodic(None if drawn else psi, configs[0])
        optimizer = jax.jit(type(self.plan.rule).init)(self.plan.rule, psi.params)
        walkers = Walkers.at(configs)
        state = State(psi, optimizer, walkers, key, jnp.asarray(np.int32(0)))
        return place(state, self.plan.mesh)


def prepare(
    hamiltonian: AnyHamiltonian,
    model: Any,
    params: PyTree | None,
    signs: Signs,
    sampler: Sampler,
    optimizer: Gradient,
    steps: int,
    seed: int,
    chunk_size: int | None,
) -> Job:
    """Models are only traced here, on shapes. Call it inside `full_precision`."""
    sampling = sampler.resolve(hamiltonian, model)
    if signs.angles:
        model = SignRule(model, signs.angles)
    configs = jax.ShapeDtypeStruct(
        (sampling.samples, hamiltonian.n_sites), hamiltonian.space.config_dtype
    )
    psi = _traced_psi(hamiltonian, model, params, chunk_size)
    coordinates = Coordinates.of(psi, configs)
    optimizer = _with_subsampling_checked(optimizer, hamiltonian, sampling, steps)
    optimizer = optimizer.resolve(
        hamiltonian, psi, rows_like(configs, optimizer.minibatch or sampling.samples)
    )
    mesh = sample_mesh(sampling.walkers)
    plan = Plan(
        local_estimator(hamiltonian),
        local_estimator(hamiltonian, optimizer.terms) if optimizer.terms else None,
        steps - (optimizer.all_terms_steps or 0),
        sampling.source,
        optimizer.rule(steps),
        optimizer.clip_energies,
        optimizer.minibatch,
        coordinates,
        pick_block_size(psi, coordinates),
        mesh,
    )
    _check_optax(plan, psi, optimizer)
    warnings = []
    if coordinates is Coordinates.REAL and not signs.positive:
        warnings.append(
            "The model is real, so its amplitudes have only the signs of the sign rule, and those "
            "do not fit every term of this Hamiltonian. The energy may stay well above the ground "
            "state's. Use complex parameters, or another sign rule."
        )
    return Job(
        hamiltonian,
        model,
        params,
        sampling,
        optimizer,
        replicated(plan, mesh),
        psi.chunk_size,
        sum(leaf.size for leaf in jax.tree.leaves(psi.params)),
        steps,
        seed,
        psi.model.fingerprint + getattr(hamiltonian, "fingerprint", ""),
        tuple(warnings),
    )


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


def _initial_psi(
    model: Any, params: PyTree | None, key: jax.Array, configs: jax.Array, chunk_size: int | None
) -> Wavefunction:
    if params is None:
        network = as_model(split_sign_rule(model)[0])
        params = network.init(jax.random.fold_in(key, PARAMETERS), configs[:1])
    return bind(model, params, configs, chunk_size)


def _traced_psi(
    hamiltonian: AnyHamiltonian, model: Any, params: PyTree | None, chunk_size: int | None
) -> Wavefunction:
    """The wavefunction with shapes in place of arrays."""
    hamiltonian.space.check_model(as_model(split_sign_rule(model)[0]))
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
