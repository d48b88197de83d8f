"""Optimiser settings, and the update rule that each stands for."""

import dataclasses
import inspect
import math
from typing import Annotated, Any, Literal, Self

import jax
import optax as optax_library

from ansatz.core.updates import has_fast_updates
from ansatz.core.wavefunction import Wavefunction
from ansatz.geometry.natural import NaturalGradient
from ansatz.geometry.solve_space import choose_solve_space
from ansatz.numerics.pullback import is_inexact
from vmc.operators.protocol import AnyHamiltonian
from vmc.optimizers.pace import LONGEST_STEP, Adapted
from vmc.optimizers.update import Schedule, ScheduleShape, UpdateRule
from vmc.support.checks import Count, Decay, Fraction, Index, Limit, Positive, Settings, pick
from vmc.support.errors import InputError

Options = Annotated[dict[str, bool | int | float | str], "a table of arguments, such as {b1 = 0.9}"]

OPTAX_NAMES = [
    name
    for name, factory in vars(optax_library).items()
    if inspect.isfunction(factory)
    and not name.startswith(("scale_by", "_"))
    and name != "lbfgs"  # Its line search needs the energy as a function, with no noise.
    and next(iter(inspect.signature(factory).parameters), None) == "learning_rate"
]

BUILT_OPTIMIZERS = (optax_library.GradientTransformation, optax_library.MultiSteps)

ADAPTIVE_RATE = 0.003
# The root mean square of a step's changes. At 0.005 a group CNN diverged.
STEP_PER_WEIGHT = 0.003
# The penalty's noise and the nodes make an excited state unstable at the smaller shift.
SHIFT, EXCITED_SHIFT = 1e-3, 1e-2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gradient(Settings):
    """An Optax optimiser that gets the plain gradient of the energy, ∂E/∂θ.

    optax: the Optax optimiser that applies the gradient, by name. In Python it may be an optimiser
        itself, with its own learning rate.
    options: further arguments of that optimiser, such as {b1 = 0.8}.
    learning_rate: by default 0.1/ε for natural gradients, 0.05/ε for plain "sgd", and otherwise
        0.003. Here ε is the largest summed norm of the terms on one site.
    schedule: how the rate falls over a stage. A "plateau" holds it for the first half.
    final_rate_fraction: the share of the rate that is left at the end.
    warmup_steps: the first steps, over which the rate rises from zero.
    max_step_norm: a longer change of the parameters is shortened to this length.
    clip_energies: in the gradient alone, local energies are limited to this many mean deviations.
    terms: each sample evaluates only this many off-diagonal terms, drawn by their strength.
    all_terms_steps: with `terms`, the last steps, which use every term. By default 2% of all steps.
    minibatch: the gradient takes only this many of the samples.
    """

    optax: Any = "adam"
    options: Options = dataclasses.field(default_factory=dict)
    learning_rate: Positive | None = None
    schedule: ScheduleShape = "cosine"
    final_rate_fraction: Fraction = 0.02
    warmup_steps: Index = 0
    max_step_norm: Limit = math.inf
    clip_energies: Limit = math.inf
    terms: Count | None = None
    all_terms_steps: Index | None = None
    minibatch: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.optax, BUILT_OPTIMIZERS):
            object.__setattr__(self, "optax", pick("optax =", self.optax, OPTAX_NAMES))
        elif self.learning_rate or self.options:
            raise InputError(
                "learning_rate and options apply to an optimiser given by name, and optax is one "
                "already built. Give them to the Optax call instead."
            )

    def resolve(
        self, hamiltonian: AnyHamiltonian, psi: Wavefunction, configs: jax.ShapeDtypeStruct
    ) -> Self:
        """These settings with every default worked out, for a step's `configs`."""
        if self.learning_rate or not isinstance(self.optax, str):
            return self
        parameters = sum(leaf.size for leaf in jax.tree.leaves(psi.params))
        rate = self._relative_rate(configs.shape[0] / parameters) / hamiltonian.energy_scale
        return dataclasses.replace(
            self, learning_rate=rate if self.optax == "sgd" else ADAPTIVE_RATE
        )

    def rule(self, steps: int, start: int = 0) -> UpdateRule:
        schedule = Schedule(
            rate=self.learning_rate or 0.0,
            final_fraction=self.final_rate_fraction,
            warmup=float(self.warmup_steps),
            horizon=float(steps),
            start=float(start),
            shape=self.schedule,
        )
        options = tuple(self.options.items())
        return UpdateRule(self._natural(), schedule, self.max_step_norm, self.optax, options)

    def _relative_rate(self, samples_per_parameter: float) -> float:
        """The default rate of "sgd", times the energy scale."""
        return 0.05

    def _natural(self) -> NaturalGradient | None:
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SR(Gradient):
    """Stochastic reconfiguration, which steps along the natural gradient (S + diag_shift)⁻¹ ∂E/∂θ.

    diag_shift: is added to the geometric tensor S. By default 1e-3, or 1e-2 for an excited state.
    solver: whether to solve with a matrix over the "parameters", with one over the "samples", or by
        conjugate gradients. "auto" takes the cheapest.
    gram_precision: of the products that make up that matrix. The solve is always in float64.
    adapts: which of "learning_rate" and "diag_shift" only begin at their values, and then follow
        what the steps measure. Most built-in models adapt those that you leave out. A large
        network adapts its rate, if you leave that out.
    max_step_norm: a longer change of the parameters is shortened to this length. By default it is
        0.3, and more for a network of over 10,000 parameters: 0.003 times the root of their number.
    """

    optax: Any = "sgd"
    max_step_norm: Limit | None = None  # type: ignore[assignment]
    diag_shift: Positive | None = None
    solver: Literal["auto", "parameters", "samples", "cg"] = "auto"
    gram_precision: Literal["float32", "float64"] = "float32"
    adapts: list[Adapted] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapts and self.optax != "sgd":
            raise InputError('adapts needs optax = "sgd". Leave one of them out.')

    def resolve(
        self, hamiltonian: AnyHamiltonian, psi: Wavefunction, configs: jax.ShapeDtypeStruct
    ) -> Self:
        try:
            space = choose_solve_space(self.solver, psi, configs, isinstance(self, MARCH))
        except ValueError as error:
            raise InputError(str(error)) from None
        resolved = super().resolve(hamiltonian, psi, configs)
        longest, adapts = _longest_step(psi, configs), self.adapts
        is_open = adapts is None and not self.learning_rate and self.schedule != "constant"
        if longest > LONGEST_STEP and is_open and self.optax == "sgd":
            adapts = ["learning_rate"]  # A shift that may fall can make such a network unstable.
        return dataclasses.replace(
            resolved,
            solver=space,
            diag_shift=self.diag_shift or SHIFT,
            max_step_norm=self.max_step_norm or longest,
            adapts=adapts,
        )

    def _relative_rate(self, samples_per_parameter: float) -> float:
        """Momentum μ amplifies noise by 1/(1 − μu), where u is the share of directions unseen."""
        momentum, _ = self._memory()
        unseen = max(1 - samples_per_parameter, 0)
        return min(0.1, 0.4 * (1 - (momentum or 0) * unseen))

    def _memory(self) -> tuple[float | None, float | None]:
        """The momentum, and the decay of the second moment. Plain SR has neither."""
        return None, None

    def _natural(self) -> NaturalGradient:
        assert self.solver != "auto" and self.diag_shift
        momentum, beta = self._memory()
        return NaturalGradient(self.diag_shift, momentum, beta, self.solver, self.gram_precision)

    def rule(self, steps: int, start: int = 0) -> UpdateRule:
        return dataclasses.replace(super().rule(steps, start), adapts=tuple(self.adapts or ()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SPRING(SR):
    """Stochastic reconfiguration that keeps its last direction where the samples say nothing new.

    momentum: the share of that direction that is kept.
    """

    momentum: Decay = 0.9

    def _memory(self) -> tuple[float | None, float | None]:
        return self.momentum, None


@dataclasses.dataclass(frozen=True, kw_only=True)
class MARCH(SPRING):
    """SPRING that holds back the parameters whose direction fluctuates.

    beta: how much of its estimate of those fluctuations is kept from step to step.
    """

    beta: Decay = 0.995

    def _memory(self) -> tuple[float | None, float | None]:
        return self.momentum, self.beta


def _longest_step(psi: Wavefunction, configs: jax.ShapeDtypeStruct) -> float:
    """A network stays nearly linear while each weight moves little, however many of them move."""
    if has_fast_updates(psi) or is_inexact(configs):
        return LONGEST_STEP
    parameters = sum(leaf.size for leaf in jax.tree.leaves(psi.params))
    return max(round(STEP_PER_WEIGHT * math.sqrt(parameters), 2), LONGEST_STEP)


def for_excited_state(optimizer: Any) -> Gradient:
    settings = as_settings(optimizer)
    if isinstance(settings, SR):
        return dataclasses.replace(settings, diag_shift=settings.diag_shift or EXCITED_SHIFT)
    return settings


def as_settings(optimizer: Any) -> Gradient:
    if optimizer is None:
        return SPRING()
    if isinstance(optimizer, BUILT_OPTIMIZERS):
        return Gradient(optax=optimizer)
    if not isinstance(optimizer, Gradient):
        raise InputError(
            f"optimizer = {optimizer!r} is not valid. Use vmc.SR(), vmc.SPRING(), vmc.MARCH(), "
            "vmc.Gradient() or an Optax optimiser such as optax.adam(1e-3)."
        )
    return optimizer
