"""`vmc.fit`: a model brought as close as it can come to a given state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
from jaxtyping import Array, PyTree

from ansatz.core.wrappers import SignRule, own_rule, unwrap
from ansatz.derivatives.batched import chunked_apply
from vmc.evolution.fitting import USUAL_STEPS, fitted, sampled_infidelity
from vmc.evolution.states.starts import Bound
from vmc.evolution.stepping.variational_state import VariationalState
from vmc.evolution.targets import TrainedTarget, VectorTarget
from vmc.exact.diagonalization import ExactState
from vmc.families.catalogue import built
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.runs.load import Run, as_trained
from vmc.sampling.settings import ExactSum, SampleCounts, SamplerSettings
from vmc.support import activity
from vmc.support.checks import Count, Index, Positive, validate
from vmc.support.devices import full_precision
from vmc.support.formatting import with_error
from vmc.symmetry.groups import Group, Sector

SAMPLES = 4096


@dataclasses.dataclass(frozen=True)
class Fitted:
    """infidelity: 1 − |⟨φ|ψ⟩|² of the normalised states, from fresh samples or an exact sum.

    model, params: the fitted state; `model` includes any sign rule.
    history: the infidelity before each step.
    """

    infidelity: float
    error: float
    model: Any = dataclasses.field(repr=False)
    params: PyTree = dataclasses.field(repr=False)
    history: list[float] = dataclasses.field(repr=False)

    def log_psi(self, configs: Array) -> Array:
        with jax.enable_x64(True):
            return chunked_apply(self.model, self.params, configs)


def fit(
    model: Any,
    target: Run | ExactState,
    *,
    params: PyTree | None = None,
    hamiltonian: LatticeHamiltonian | None = None,
    sampler: SamplerSettings | None = None,
    sign_rule: Literal["auto", "none"] = "auto",
    steps: int = USUAL_STEPS,
    tolerance: float = 1e-8,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Fitted:
    """Minimise the infidelity between a model and a target state, by natural gradients.

    What it returns has `model`, `params`, `log_psi`, `history`, and the `infidelity` with its
    `error`.

    model: as in `ground_state`. It needs phases for any signs that the sign rule leaves.
    target: a result or its folder, what `diagonalize` returns, or a pair (amplitudes, configs).
    hamiltonian: gives the space and the moves of the chains. By default it is that of the target's
        run. For a vector it is the smallest space that holds it.
    sampler: by default 4,096 samples, or a sum over a vector of at most that length.
    sign_rule: "auto" multiplies a fresh model by the target's sign rule, which for a vector is read
        off its amplitudes. "none" does not.
    steps, tolerance: it ends after these steps, below this infidelity, or once 30 steps gain under
        a tenth.
    """
    steps, tolerance = validate("steps", steps, Count), validate("tolerance", tolerance, Positive)
    seed = validate("seed", seed, Index)
    sampler = validate("sampler", sampler, SamplerSettings | None)
    sign_rule = validate("sign_rule", sign_rule, Literal["auto", "none"])
    hamiltonian = validate("hamiltonian", hamiltonian, LatticeHamiltonian | None)
    chunk_size = validate("chunk_size", chunk_size, Count | None)
    with full_precision(), activity.breaking_silence("planning", "stdout" if progress else None):
        goal = (
            VectorTarget(target, hamiltonian)
            if isinstance(target, tuple | list)
            else TrainedTarget(as_trained(target), hamiltonian, seed)
        )
        spins = goal.hamiltonian
        if model is None or isinstance(model, Mapping):
            model = built(spins, model or {})[0]
        has_signs = unwrap(model).network.has_own_signs or own_rule(model) is not None
        if sign_rule == "auto" and not has_signs and params is None and (angles := goal.angles):
            model = SignRule(model, angles)
        is_small = isinstance(goal, VectorTarget) and spins.space.dimension <= SAMPLES
        settings = sampler or (ExactSum() if is_small else SampleCounts(samples=SAMPLES))
        everything = Sector.everything(Group(spins.space.n_sites, []))
        variational = VariationalState.of(spins, model, params, everything, settings, chunk_size)
        first = variational.stage.first_state(seed, params, goal.configs)
        state, history = fitted(variational, first, goal.logs, steps, tolerance)
        found = Bound(model, jax.device_get(state.psi.variables))
        infidelity, error = goal.infidelity(found)
        if isinstance(goal, TrainedTarget):
            # Each state's samples miss the part of the other that it lacks.
            from_own_samples = sampled_infidelity(variational, state, goal.logs)
            infidelity, error = max((infidelity, error), from_own_samples)
    if progress:
        print(f"infidelity {with_error(infidelity, error)}, after {len(history)} steps")
    return Fitted(infidelity, error, *found, history)
