"""A stage made ready for one model: its checks, its defaults, its step and its first state."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.tensor import pick_block_size
from ansatz.numerics.inspection import rows_like
from vmc.engine.fast_paths import own_fast_path_fault
from vmc.engine.model_checks import initial_psi, traced_psi
from vmc.engine.objective import LowestEnergy
from vmc.engine.stages import Stage
from vmc.engine.step import State, StepPlan, Stream, draw_batch
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian, local_estimator
from vmc.optimizers.settings import Gradient, as_settings
from vmc.optimizers.update import UpdateRule
from vmc.sampling.batches import Walkers
from vmc.sampling.settings import OwnChains, SampleCounts, Sampling
from vmc.support.devices import replicated, sample_mesh
from vmc.support.errors import InputError
from vmc.support.tables import errors_under
from vmc.symmetry import orbits
from vmc.symmetry.declared import broken_invariance
from vmc.symmetry.groups import Sector

ALL_TERMS_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class PreparedStage:
    """Steps `start` to `end` of a run, checked and with nothing compiled yet.

    model: with its sign rule and projection. psi: the same, bound to shapes in place of arrays.
    """

    hamiltonian: AnyHamiltonian
    model: Any
    psi: Wavefunction
    sampling: Sampling
    optimizer: Gradient
    step_plan: StepPlan
    start: int
    end: int

    @property
    def description(self) -> str:
        terms = "states summed exactly" if self.sampling.batches.is_exact else "samples per step"
        devices = f"{self.step_plan.mesh.size} {jax.default_backend()}"
        return f"{self.sampling.samples:,} {terms}, on {devices}"

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.psi.params))

    def tabulating(self, sector: Sector) -> Self:
        """The same, with a table of amplitudes if that saves work. The model is in `sector`."""
        hamiltonian, sampling = on_lattice(self.hamiltonian), self.sampling
        if not hamiltonian or sampling.is_drawn:
            return self
        # About half of the moves are possible in any one configuration.
        per_sample = sampling.proposals_per_sample + len(hamiltonian.elements.moves) // 2
        if not orbits.pays(hamiltonian.space, sector, self.psi, sampling.samples * per_sample):
            return self
        return self.with_step(orbits=orbits.Orbits.of(hamiltonian.space, sector))

    def with_step(self, **fields: Any) -> Self:
        """The same, with these fields of the `StepPlan` replaced."""
        on_devices = replicated(fields, self.step_plan.mesh)
        step_plan = dataclasses.replace(self.step_plan, **on_devices)
        return dataclasses.replace(self, step_plan=step_plan)

    def damped(self, factor: float) -> Self:
        """The same, with steps cut to a length of 1 at most, and then multiplied by `factor`."""
        longest = min(self.optimizer.max_step_norm, 1.0)
        rule = dataclasses.replace(self.step_plan.rule, damping=factor, max_step_norm=longest)
        return self.with_step(rule=rule)

    def init(self, key: Array, params: PyTree | None, chains: Any = None) -> State:
        """The state before the stage's first step, as a pure function.

        chains: configurations to start from, in place of random ones.
        """
        walkers_key, params_key = _keys(key)
        configs = self.sampling.settings.start(walkers_key, self.hamiltonian)
        if chains is not None and self.sampling.chain:
            configs = jnp.asarray(np.resize(chains, configs.shape))
        try:
            psi = initial_psi(self.model, params, params_key, configs, self.psi.model_rows)
        except ValueError as error:
            raise InputError(str(error)) from error
        rule = self.step_plan.rule
        return State(
            psi=psi,
            optimizer=jax.jit(type(rule).init)(rule, psi.params),
            walkers=Walkers.at(configs),
            key=key,
            step=jnp.asarray(np.int32(self.start)),
        )

    def first_state(self, seed: int, params: PyTree | None, chains: Any = None) -> State:
        """The same on every device, once the model has passed the checks that need its values."""
        state = self.init(_key_of(np.int64(seed)), params, chains)
        psi, configs = state.psi, state.walkers.configs
        self.hamiltonian.check_wavefunction(psi, configs[0], self.sampling.is_drawn)
        if isinstance(self.sampling.settings, OwnChains):
            self.sampling.settings.check_sweep(self.hamiltonian, psi, configs)
        if fault := self.false_claim(psi, configs):
            raise InputError(fault)
        return replicated(state, self.step_plan.mesh)

    def false_claim(self, psi: Wavefunction, configs: Array) -> str | None:
        """A message if a user's model has a wrong fast path, or declares a false symmetry."""
        fault = own_fast_path_fault(psi, configs, self.step_plan, self.sampling)
        return fault or broken_invariance(self.hamiltonian, psi, configs)

    def thermalized(self, state: State) -> State:
        """The state with its chains brought to equilibrium, as the first step needs them."""
        sweeps = self.sampling.thermalization
        _, _, state = draw_batch(self.step_plan, state, Stream.THERMALIZING, self.start, sweeps)
        return state


def prepare_stage(
    hamiltonian: AnyHamiltonian,
    model: Any,
    params: PyTree | None,
    settings: Stage,
    *,
    start: int = 0,
    extra_steps: int = 0,
    chunk_size: int | None = None,
) -> PreparedStage:
    """Check a stage and work out its defaults. Call it inside `full_precision`.

    The model is only traced here, on shapes. extra_steps: after the schedule, at its final rate.
    """
    with errors_under("sampler"):
        sampling = (settings.sampler or SampleCounts()).resolve(hamiltonian, model)
    configs = jax.ShapeDtypeStruct(
        (sampling.samples, hamiltonian.space.n_sites), hamiltonian.space.config_dtype
    )
    psi = traced_psi(hamiltonian, model, params, chunk_size)
    coordinates = Coordinates.of(psi, configs)

    optimizer = _with_subsampling_checked(as_settings(settings.optimizer), sampling, settings.steps)
    subsampled = local_estimator(hamiltonian, optimizer.terms) if optimizer.terms else None
    gradient_rows = rows_like(configs, optimizer.minibatch or sampling.samples)
    optimizer = optimizer.resolve(hamiltonian, psi, gradient_rows)
    rule = optimizer.rule(settings.steps, start)
    _check_optax(rule, psi, optimizer)

    batches = sampling.batches
    if batches.adapts_power and jnp.issubdtype(psi.network_dtype(configs), jnp.complexfloating):
        batches = batches.flattened()
    end = start + settings.steps + extra_steps
    step_plan = StepPlan(
        batches=batches,
        estimator=local_estimator(hamiltonian),
        subsampled_estimator=subsampled,
        subsampled_until=start + settings.steps - (optimizer.all_terms_steps or 0),
        objective=LowestEnergy(),
        clip_energies=optimizer.clip_energies,
        rule=rule,
        orbits=None,
        minibatch=optimizer.minibatch,
        learns=end > start,
        coordinates=coordinates,
        block_size=pick_block_size(psi, coordinates),
        mesh=sample_mesh(),
    )
    step_plan = replicated(step_plan, step_plan.mesh)
    return PreparedStage(hamiltonian, model, psi, sampling, optimizer, step_plan, start, end)


def _with_subsampling_checked(optimizer: Gradient, sampling: Sampling, steps: int) -> Gradient:
    if optimizer.minibatch and not 2 <= optimizer.minibatch <= sampling.samples:
        raise InputError(
            f"minibatch = {optimizer.minibatch} does not fit the {sampling.samples} samples of a "
            f"step. Use 2 to {sampling.samples}, or leave it out."
        )
    if not optimizer.terms or optimizer.all_terms_steps is not None:
        return optimizer
    return dataclasses.replace(optimizer, all_terms_steps=math.ceil(ALL_TERMS_SHARE * steps))


_key_of = jax.jit(jax.random.key)


@jax.jit
def _keys(key: Array) -> tuple[Array, ...]:
    """Those of a run's walkers and its parameters, from one compiled program."""
    streams = np.array([Stream.WALKERS, Stream.PARAMETERS])
    return tuple(jax.vmap(jax.random.fold_in, (None, 0))(key, streams))


def parameter_key(seed: int) -> Array:
    return _keys(_key_of(np.int64(seed)))[1]


def _check_optax(rule: UpdateRule, psi: Wavefunction, optimizer: Gradient) -> None:
    """Trace an update alone, so that an optimiser's own complaint comes before the run."""
    try:
        jax.eval_shape(lambda p: rule.transformed(p, rule.init(p).optax, p, 0), psi.params)
    except (ValueError, TypeError) as error:
        name = optimizer.optax if isinstance(optimizer.optax, str) else "the one given"
        raise InputError(
            f"The Optax optimiser ({name}, with options = {optimizer.options}) cannot be used: "
            f"{error}. Correct the options, or use an optimiser that needs gradients alone."
        ) from error
