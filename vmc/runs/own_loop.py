"""The parts of a step, for people who write their own training loop.

They work under `jit`, and so follow the caller's x64 setting instead of changing it.
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, PyTree, Real

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.core.wrappers import SignRule, unwrap
from ansatz.derivatives.batched import flatten_batch, weighted_rows
from ansatz.derivatives.expectation import is_within_expectation
from ansatz.derivatives.surrogate import energy_losses
from ansatz.derivatives.variation import refusing_derivatives, variation
from ansatz.numerics.sharding import ONE_DEVICE
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian, as_hamiltonian
from vmc.operators.on_lattice import ONE_SECTOR, LatticeHamiltonian, on_lattice, with_open_sector
from vmc.operators.protocol import AnyHamiltonian, LocalEstimator, local_estimator
from vmc.operators.signs import SignRuleChoice, choose_signs, holds_rule
from vmc.operators.traced import TracedSum
from vmc.sampling.batches import BatchSampler, Walkers
from vmc.sampling.settings import Direct, Metropolis, SampleCounts
from vmc.support.checks import validate
from vmc.support.devices import as_key, outside_any_trace
from vmc.support.errors import ModelWarning
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.number_sectors import lowest_sector

TELLING_SAMPLES = 16


def with_sign_rule(
    hamiltonian: AnyHamiltonian | Operator, model: Any, rule: SignRuleChoice = "auto"
) -> SignRule:
    """The model times the sign rule that `ground_state` would give it."""
    hamiltonian, rule = as_hamiltonian(hamiltonian), validate("rule", rule, SignRuleChoice)
    angles = (
        None if holds_rule(hamiltonian, model, rule) else choose_signs(hamiltonian, rule).angles
    )
    return SignRule(model, angles or (0.0,) * hamiltonian.space.n_sites)


def sample(
    key: Array,
    hamiltonian: AnyHamiltonian | Operator,
    model: Any,
    params: PyTree,
    previous: Real[Array, "chains length sites"] | None = None,
    *,
    sampler: Metropolis | Direct | None = None,
    chunk_size: int | None = None,
) -> Real[Array, "chains length sites"]:
    """Samples of |ψ|², of shape (chains, length, sites).

    With no `total_sz` they lie in the lowest sector, which the first call looks for.

    previous: what the last call gave, whose chains then go on. Without it, new chains are started
        and thermalised.
    sampler: sets the samples, chains and moves. By default there are 512 chains of one sample.
    chunk_size: the most configurations that the model sees at once.
    """
    hamiltonian = _in_lowest_sector(as_hamiltonian(hamiltonian))
    sampler = validate("sampler", sampler, Metropolis | Direct | None)
    sampling = (sampler or SampleCounts()).resolve(hamiltonian, model)
    start_key, key = jax.random.split(as_key(key))
    if previous is None:
        start, discard = sampling.settings.start(start_key, hamiltonian), sampling.thermalization
    elif sampling.replicas > 1:
        raise ValueError("previous holds no replicas, so tempered chains cannot go on. Pass None.")
    elif jnp.ndim(previous) != 3 or len(previous) != sampling.walkers:
        raise ValueError(
            f"previous has shape {jnp.shape(previous)}, expected ({sampling.walkers}, length, "
            f"{hamiltonian.space.n_sites}). Pass what vmc.sample returned for the same sampler."
        )
    else:
        start, discard = previous[:, -1], 0
    psi, start = _bound(hamiltonian, model, params, start, chunk_size)
    configs = _draw(sampling.batches.unweighted(), key, psi, start, discard)
    return configs.reshape(sampling.walkers, -1, hamiltonian.space.n_sites)


def _in_lowest_sector(hamiltonian: AnyHamiltonian) -> AnyHamiltonian:
    spins = with_open_sector(hamiltonian)
    if not (spins and spins.left_open in ONE_SECTOR):
        return hamiltonian
    survey = outside_any_trace(lowest_sector, spins, Symmetry())
    for warning in survey.warnings(survey.lowest):
        warnings.warn(warning, ModelWarning, stacklevel=3)
    return spins.in_sector(survey.lowest)


@jax.jit
def _draw(
    batches: BatchSampler, key: Array, psi: Wavefunction, start: Array, discard: int
) -> Array:
    psi = jax.lax.stop_gradient(psi)
    return batches.draw(key, psi, Walkers.at(start), discard, ONE_DEVICE)[0].configs


def local_energies(
    hamiltonian: AnyHamiltonian | Operator,
    model: Any,
    params: PyTree,
    configs: Real[Array, "*batch sites"],
    *,
    chunk_size: int | None = None,
    within: LatticeHamiltonian | None = None,
) -> Inexact[Array, "*batch"]:
    """E_loc(s) = (Hψ)(s) / ψ(s). It can be differentiated only inside `ansatz.expectation`."""
    rows, batch_shape = flatten_batch(configs)
    hamiltonian = _acting_on(hamiltonian, model, rows, within)
    psi, rows = _bound(hamiltonian, model, params, rows, chunk_size)
    if is_within_expectation():
        energies = _differentiable(local_estimator(hamiltonian), psi, rows)
    else:
        psi = refusing_derivatives(_NOT_THE_ENERGY, psi)
        energies = _local_energies(local_estimator(hamiltonian), psi, rows)
    return hamiltonian.constant + energies.reshape(batch_shape)


def energy(
    hamiltonian: AnyHamiltonian | Operator | TracedSum,
    model: Any,
    params: PyTree,
    configs: Real[Array, "*batch sites"],
    weights: Float[Array, "*batch"] | None = None,
    *,
    chunk_size: int | None = None,
    within: LatticeHamiltonian | None = None,
) -> Float[Array, ""]:
    """The mean local energy over samples of |ψ|², with the energy's own gradient under `jax.grad`.

    The gradient is 2 Re ⟨O* (E_loc − ⟨E_loc⟩)⟩, taken in chunks. At a complex leaf it is, as always
    in JAX, ∂/∂Re z − i ∂/∂Im z: conjugate it for Optax.

    weights: |ψ|², up to a factor, if `configs` lists every state once. They are held constant.
    within: for a bare operator, the Hamiltonian in whose sector and constraints ψ lives.

    The Hamiltonian's couplings may be traced too.
    """
    if isinstance(hamiltonian, TracedSum):
        parts = [(c, on_lattice(x) or Operator() + x) for c, x in hamiltonian.parts]
        within = next((part for _, part in parts if on_lattice(part)), within)
        if any(jnp.iscomplexobj(coupling) for coupling, _ in parts):
            raise ValueError("A traced coupling is complex. Trace its real and imaginary parts.")
        options = {"chunk_size": chunk_size, "within": within}
        each = (c * energy(part, model, params, configs, weights, **options) for c, part in parts)  # type: ignore[arg-type]
        return functools.reduce(jnp.add, each)
    rows, batch_shape = flatten_batch(configs)
    hamiltonian = _acting_on(hamiltonian, model, rows, within)
    psi, rows = _bound(hamiltonian, model, params, rows, chunk_size)
    is_exact = weights is not None
    rows, weights = weighted_rows(rows, weights, batch_shape)
    estimator = local_estimator(hamiltonian)
    energies = _local_energies(estimator, jax.lax.stop_gradient(psi), rows)
    losses = energy_losses(variation(psi, rows), energies, weights, is_exact)
    return hamiltonian.constant + (weights * losses).sum()


def _acting_on(
    operator: Any, model: Any, rows: Array, within: LatticeHamiltonian | None
) -> AnyHamiltonian:
    """A bare operator on the space of `within`, or else on all configurations of these sites."""
    if not isinstance(operator, Operator):
        return _in_sector_of(rows, model, as_hamiltonian(operator))
    if within := validate("within", within, LatticeHamiltonian | None):
        return _in_sector_of(rows, model, within).restricting(operator)
    spin = getattr(unwrap(model).network.networks[0].source, "spin", 0.5)
    bound = Hamiltonian(operator, rows.shape[-1], np.array(spin).tolist(), "any")
    is_known = not isinstance(rows, jax.core.Tracer) and len(rows) >= TELLING_SAMPLES
    if is_known and not bound.conserves_sz and not np.ptp(np.asarray(rows).sum(axis=-1)):
        warnings.warn(
            "All configurations have one total Sz, and the operator leaves that sector, where the "
            "model means nothing. If Sz is fixed, pass within=hamiltonian.",
            ModelWarning,
            stacklevel=3,
        )
    return bound


def _in_sector_of(rows: Array, model: Any, hamiltonian: Any) -> Any:
    """If total_sz was left out, H in the sector of the configurations, or else of the model."""
    spins = with_open_sector(hamiltonian)
    if not (spins and spins.left_open in ONE_SECTOR):
        return hamiltonian
    if isinstance(rows, jax.core.Tracer):
        total_sz = getattr(unwrap(model).network.networks[0].source, "total_sz", None)
    else:
        totals = np.unique(np.asarray(rows).sum(axis=-1) / 2)
        total_sz = totals.item() if len(totals) == 1 and totals.item() in spins.sectors() else None
    return spins if total_sz in (None, spins.sector) else spins.in_sector(total_sz)


def _bound(
    hamiltonian: AnyHamiltonian, model: Any, params: PyTree, rows: Array, chunk_size: int | None
) -> tuple[Wavefunction, Array]:
    hamiltonian.space.check(rows)
    rows = jnp.asarray(rows, hamiltonian.space.config_dtype)
    psi = bind(model, params, rows, chunk_size)
    hamiltonian.space.check_model(psi.model)
    return psi, rows


@jax.jit
def _local_energies(estimator: LocalEstimator, psi: Wavefunction, configs: Array) -> Array:
    return estimator(psi, configs)


@jax.jit
def _differentiable(estimator: LocalEstimator, psi: Wavefunction, configs: Array) -> Array:
    return estimator.differentiable(psi, configs)


_NOT_THE_ENERGY = (
    "vmc.local_energies cannot be differentiated: the gradient of their mean leaves out how |ψ|² "
    "changes, and is not the energy's. Differentiate vmc.energy, call it inside "
    "ansatz.expectation, or stop the gradient at params."
)
