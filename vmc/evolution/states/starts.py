"""The state at time zero: a product state or a trained one, perhaps with an operator applied.

A model that is exactly zero on a configuration can never leave zero there. So each start also has a
*soft* form, in which such configurations have a tiny amplitude.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.model import Model
from ansatz.core.product import Product
from ansatz.core.wrappers import log_psi_of, unwrap
from ansatz.derivatives.batched import chunked_apply, log_amplitudes
from ansatz.networks.correlators.layout import Images, Layout
from ansatz.networks.correlators.state import Correlator
from ansatz.networks.encoding import own_levels
from ansatz.numerics.sums import log_sum_and_shares
from vmc.engine.trained import Trained
from vmc.operators.algebra import Operator
from vmc.operators.expansion import Expansion
from vmc.operators.matrix_elements import MatrixElements, tabulate
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.symmetry.groups import Group, as_element
from vmc.symmetry.orbits import Orbits, can_tabulate

SOFT = 1e-4
MOST_TABULATED = 2**18
PROBED_SAMPLES, FIRST_CHAINS = 64, 512
# A trained state counts as symmetric if its image differs by less than this, squared, per site.
NEARLY_SYMMETRIC, EXACTLY_SYMMETRIC = 1e-3, 1e-9
NEARLY_REVERSIBLE = 0.5


class Bound(NamedTuple):
    """A model with its variables."""

    model: Any
    variables: PyTree

    @classmethod
    def of(cls, trained: Trained) -> "Bound":
        return cls(trained.stage.model, jax.device_get(trained.state.psi.variables))

    def logs(self, configs: Any) -> np.ndarray:
        return np.asarray(chunked_apply(self.model, self.variables, configs), complex)


@dataclasses.dataclass(frozen=True)
class Start:
    """source: the direction of each spin as a unit vector, or a trained state."""

    source: np.ndarray | Trained
    operator: Operator | None = None

    @property
    def trained(self) -> Trained | None:
        return self.source if isinstance(self.source, Trained) else None

    @property
    def notes(self) -> tuple[str, ...]:
        """Reasons to doubt that a trained state is the ground state which it stands for."""
        if not (trained := self.trained):
            return ()
        verdict = trained.result.verdict if trained.result else None
        if verdict in (None, "converged"):
            return trained.notes
        note = f"The start, {trained.name}, is {verdict}, and the trusted time leaves that out."
        return *trained.notes, note

    @property
    def is_product(self) -> bool:
        return self.trained is None and self.operator is None

    def is_changed(self, space: SpinSpace) -> bool:
        """Whether an operator or a wider space makes it another function than its source."""
        leaves_sector = self.trained is not None and self.own_sz(space) != space.total_sz
        return self.operator is not None or leaves_sector

    def own_sz(self, space: SpinSpace) -> float | None:
        """The total Sᶻ before the operator, or None if that has no one value."""
        if isinstance(self.source, Trained):
            return self.source.spin_hamiltonian.space.total_sz
        heights = self.source[:, 2]
        return float(heights @ space.values[:, -1] / 2) if (abs(heights) == 1).all() else None

    def total_sz(self, space: SpinSpace) -> float | None:
        before = self.own_sz(space)
        if before is None or self.operator is None:
            return before
        if not Expansion(self.operator, space).breaks_conservation_of("Sz"):
            return before
        steps = {"Sp": 1, "Sm": -1, "Sz": 0, "Z": 0, "n": 0}
        terms = self.operator.terms
        changes = {sum(steps.get(symbol, math.inf) for symbol, _ in t.factors) for t in terms}
        return before + changes.pop() if len(changes) == 1 and math.inf not in changes else None

    @property
    def is_moving(self) -> bool:
        """Whether the default model moves its parameters too, and does not hold it fixed."""
        return False

    def product(self, space: SpinSpace, soft: bool) -> Bound:
        """A source that is no trained state, as a model."""
        # At a fixed Sᶻ, spins turn over in pairs.
        tilt = math.sqrt(SOFT) if space.total_sz is not None else SOFT
        amplitudes = coherent_amplitudes(np.asarray(self.source), space, soft * tilt)
        return product_state(amplitudes, space)

    def product_chains(self, space: SpinSpace) -> np.ndarray:
        highest, chances = space.values[:, -1], (1 + np.asarray(self.source)[:, 2]) / 2
        rng = np.random.default_rng(0)
        return 2 * rng.binomial(highest, chances, (FIRST_CHAINS, space.n_sites)) - highest

    def product_asymmetry(self, group: Group) -> np.ndarray:
        directions = np.asarray(self.source)
        turned = directions * [1, -1, -1]  # Reversing all spins is a rotation about x.
        images = np.array([directions, turned])[group.flips[:, None] * 1, group.permutations]
        return np.where(np.isclose(images, directions).all(axis=(1, 2)), 0, np.inf)

    def state(self, space: SpinSpace, soft: bool) -> Bound:
        """As a function on `space`."""
        base = Bound.of(self.trained) if self.trained else self.product(space, soft)
        if not self.is_changed(space):
            return base
        own_sz = self.own_sz(space) if self.trained else None
        operator = Operator() + 1 if self.operator is None else self.operator
        applied = Applied(base.model, operator, space, own_sz, soft * SOFT)
        if applied.is_a_factor:  # The state then keeps its fast updates.
            factor = Applied(_flat, operator, space, own_sz=None, filler=soft * SOFT)
            return Bound(Product(base.model, factor), (base.variables, ()))
        return Bound(applied, base.variables)

    def fixed_factor(self, space: SpinSpace) -> Bound | None:
        """The soft state in the form that is quickest to read, or None if it is 1 everywhere."""
        state = self.state(space, soft=True)
        if self.is_product:
            amplitudes = state.variables["params"]["tables"]
            return None if np.allclose(amplitudes, amplitudes[0], 0, 1e-12) else state
        if not (can_tabulate(space) and space.dimension <= MOST_TABULATED):
            return state
        orbits = Orbits.of_each(space)
        logs = state.logs(np.asarray(orbits.configs))
        floor = logs.real.max() + math.log(SOFT / math.sqrt(len(logs)))
        table = orbits.looking_up(np.where(np.isfinite(logs), logs, floor))  # type: ignore[arg-type]
        return Bound(table.model, jax.device_get(table.variables))

    def chains(self, space: SpinSpace) -> np.ndarray:
        """Rough samples to begin from. Random ones would be trapped far from a sharp peak."""
        rng, plain = np.random.default_rng(0), dataclasses.replace(self, operator=None)
        if isinstance(self.source, Trained):
            configs = np.asarray(self.source.state.walkers.configs)
        else:
            configs = self.product_chains(space)
        configs = np.resize(configs, (FIRST_CHAINS, space.n_sites)).astype(space.config_dtype)
        if self.operator is None:
            return configs
        own_space = space
        if not space.has_particles:
            own_space = SpinSpace(space.n_sites, space.spin, self.own_sz(space))
        reached, _ = _elements(self.operator.dagger(), space).neighbours(configs)
        rows = np.concatenate(np.asarray(reached))
        logs = self.state(space, soft=False).logs(rows).reshape(len(configs), -1)
        logs = (logs - plain.state(own_space, soft=False).logs(configs)[:, None]).real.ravel()
        weights = np.where(space.holds(rows) & (logs > math.log(SOFT**2)), np.exp(2 * logs), 0)
        if not weights.any():
            raise InputError(
                f"The operator {self.operator} leaves nothing of the start within the space, "
                f"{space}. Use another operator or another start."
            )
        return rng.choice(rows, FIRST_CHAINS, p=weights / weights.sum())

    def is_reversible(self, space: SpinSpace) -> bool:
        """Whether s and −s are equally likely, before any operator."""
        if not isinstance(self.source, Trained):
            return not self.source[:, 2].any()
        reversal = Group(space.n_sites, [as_element(np.arange(space.n_sites), flip=True)])
        return bool(_sampled_asymmetry(self.source, reversal)[1] < NEARLY_REVERSIBLE)

    def asymmetry(self, group: Group, space: SpinSpace) -> np.ndarray:
        """For each element, ‖Uψ − ψ‖² per site at the best phase, or infinity if that is large."""
        if isinstance(self.source, Trained):
            found = _sampled_asymmetry(self.source, group) / space.n_sites
        else:
            found = self.product_asymmetry(group)
        if self.operator is not None:
            expansion = Expansion(self.operator, space)
            for number in np.flatnonzero(found < NEARLY_SYMMETRIC):
                if expansion.changed_by(group.permutations[number], group.flips[number]):
                    found[number] = np.inf
        return found


def _sampled_asymmetry(trained: Trained, group: Group) -> np.ndarray:
    configs = np.asarray(trained.state.walkers.configs)
    configs = configs[np.linspace(0, len(configs) - 1, PROBED_SAMPLES, dtype=int)]
    images = np.array([group.images(number, configs) for number in range(len(group))])
    psi = jax.device_get(trained.state.psi)
    logs = np.asarray(log_amplitudes(psi, np.concatenate(images))).reshape(len(group), -1)
    logs = logs + 1j * np.array([group.angles(*each) for each in enumerate(images)])
    logs = np.where(trained.spin_hamiltonian.space.holds(images), logs, -np.inf).astype(complex)
    # Chains may sample a lower power of |ψ|, and so the smallest amplitudes are left out.
    logs = logs[:, logs[0].real >= np.median(logs[0].real)]
    with np.errstate(all="ignore"):
        ratios = np.exp(logs - logs[0])
        apart = abs(ratios - np.sign(ratios.mean(axis=1, keepdims=True))) ** 2
    return np.where(ratios.any(axis=1), np.nan_to_num(apart.mean(axis=1), nan=np.inf), np.inf)


def coherent_amplitudes(directions: np.ndarray, space: SpinSpace, tilt: float) -> np.ndarray:
    """⟨m|n⟩ for each site and level. A spin is kept at least the angle 2·`tilt` from the poles."""
    x, y, z = directions.T[..., None]
    up, down = (np.maximum(np.sqrt((1 + sign * z) / 2), tilt) for sign in (1, -1))
    twice_spin = space.values[:, -1:]
    raised = (space.values + twice_spin) // 2
    ways = np.vectorize(math.comb)(twice_spin, raised)
    amplitudes = (
        np.sqrt(ways) * up**raised * (down * np.exp(1j * np.arctan2(y, x))) ** (twice_spin - raised)
    )
    return np.where(own_levels(space.spin, space.n_sites), amplitudes, 1)


def product_state(amplitudes: np.ndarray, space: SpinSpace) -> Bound:
    sites = [(site,) for site in range(space.n_sites)]
    model = Correlator(Layout(sites, [], Images.identity(space.n_sites), space.levels))
    return Bound(model, {"params": {"pairs": np.zeros(0, complex), "tables": amplitudes.ravel()}})


def _flat(variables: PyTree, configs: Array) -> Array:
    return jnp.zeros(len(configs), complex)


def _elements(operator: Operator, space: SpinSpace) -> MatrixElements:
    is_own = space.has_particles  # Their operators keep to the space.
    free = space if is_own else SpinSpace(space.n_sites, space.spin, None)
    return tabulate(Expansion(operator, space), free, conserves_sz=False)


class Applied(Model):
    """(Aψ)(s) + filler · ‖A‖ · f(s), where ψ is the model f within `own_sz`, and zero outside it.

    Far from that sector f means nothing, and so each further step of Sᶻ takes the filler again.
    """

    def __init__(
        self, model: Any, operator: Operator, space: SpinSpace, own_sz: float | None, filler: float
    ) -> None:
        super().__init__(model)
        self._network, self._own_sz, self._filler = unwrap(model).network, own_sz, filler
        self.elements = _elements(operator, space)
        self._norm = math.hypot(*(abs(term.coupling) for term in operator.terms))
        self._identity = self._identity, operator.terms, space, own_sz, filler
        self.is_a_factor = not len(self.elements.moves) and own_sz in (None, space.total_sz)

    def apply(self, variables: PyTree, configs: Array) -> Array:
        rows, elements = self.elements.neighbours(configs)
        logs = log_psi_of(self.source, variables, jax.lax.collapse(rows, 0, 2))
        logs, totals = logs.reshape(elements.shape).astype(complex), rows.sum(axis=-1) / 2
        away = 0 * totals if self._own_sz is None else abs(totals - self._own_sz)
        filler = self._norm * self._filler ** jnp.maximum(away[:, :1], 1)
        factors = jnp.hstack([filler, jnp.where(away == 0, elements, 0)]).astype(complex)
        return log_sum_and_shares(jnp.log(factors) + jnp.hstack([logs[:, :1], logs]))[0]

    @property
    def is_built_in(self) -> bool:
        return self.source is _flat or self._network.is_built_in

    def row_bytes(self, variables: PyTree) -> int:
        return (1 + len(self.elements.moves)) * self._network.row_bytes(variables)

    def offering(self, protocol: type) -> None:
        return None
