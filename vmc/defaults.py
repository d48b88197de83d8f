"""Built-in models, with defaults that follow from the structure of the Hamiltonian."""

from typing import Any, Literal

from ansatz.autoregressive import Autoregressive
from ansatz.flows import CircleFlow, CouplingFlow, GaussianFlow, RingFlow
from ansatz.jastrow import Jastrow
from ansatz.rbm import RBM
from vmc.checks import Count, Index, Positive, Real, checked
from vmc.continuum import ContinuousHamiltonian
from vmc.hamiltonian import AnyHamiltonian, Hamiltonian
from vmc.signs import Signs

DType = Literal["float32", "float64", "complex64", "complex128"]

DEFAULT_STEPS = 1000


def _fitted(
    hamiltonian: Hamiltonian, signs: Signs, dtype: str | None, bias: bool | None
) -> dict[str, Any]:
    """A positive ground state needs no phases, and is even if H is, so then it needs no biases."""
    space = hamiltonian.space
    even = signs.positive and hamiltonian.is_even and not space.total_sz and space.spin == 0.5
    return {
        "dtype": dtype or ("float32" if signs.positive else "complex64"),
        "bias": not even if bias is None else bias,
        "spin": space.spin,
    }


@checked
def rbm(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    alpha: Positive | None = None,
    dtype: DType | None = None,
    bias: bool | None = None,
    init_scale: Positive = RBM.init_scale,
    anchor: Real = RBM.anchor,
) -> RBM:
    """By default, 2 to 8 hidden units for each feature of a site: more where they cost little."""
    per_feature = min(max(160 // hamiltonian.n_sites, 2), 8)
    alpha = alpha or float(per_feature * (hamiltonian.space.levels - 1))
    fitted = _fitted(hamiltonian, signs, dtype, bias)
    return RBM(alpha=alpha, init_scale=init_scale, anchor=anchor, **fitted)


@checked
def jastrow(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    dtype: DType | None = None,
    bias: bool | None = None,
    init_scale: Positive = Jastrow.init_scale,
) -> Jastrow:
    return Jastrow(init_scale=init_scale, **_fitted(hamiltonian, signs, dtype, bias))


@checked
def autoregressive(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    hidden: Count = Autoregressive.hidden,
    phase: bool | None = None,
    dtype: Literal["float32", "float64"] = "float32",
    bias: bool | None = None,
) -> Autoregressive:
    return Autoregressive(
        hidden=hidden,
        phase=not signs.positive if phase is None else phase,
        total_sz=hamiltonian.space.total_sz,
        **_fitted(hamiltonian, signs, dtype, bias),
    )


@checked
def gaussian(hamiltonian: ContinuousHamiltonian, signs: Signs) -> GaussianFlow:
    return GaussianFlow()


@checked
def coupling_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    layers: Index = CouplingFlow.layers,
    hidden: Count = CouplingFlow.hidden,
    bumps: Count = CouplingFlow.bumps,
) -> CouplingFlow:
    return CouplingFlow(layers, hidden, bumps)


@checked
def circle_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    layers: Count = CircleFlow.layers,
    hidden: Count = CircleFlow.hidden,
    harmonics: Count = CircleFlow.harmonics,
) -> CircleFlow:
    return CircleFlow(layers, hidden, harmonics, hamiltonian.space.period or CircleFlow.period)


@checked
def ring_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    exponent: Positive | None = None,
    layers: Count = RingFlow.layers,
    hidden: Count = RingFlow.hidden,
    bumps: Count = RingFlow.bumps,
) -> RingFlow:
    exponent = exponent or hamiltonian.contact_exponent or RingFlow.exponent
    return RingFlow(hamiltonian.space.period or RingFlow.period, exponent, layers, hidden, bumps)


_FOR_SPINS: list[Any] = [rbm, jastrow, autoregressive]
_FOR_COORDINATES: list[Any] = [gaussian, coupling_flow, circle_flow, ring_flow]
ANSATZE = {factory.__name__: factory for factory in _FOR_SPINS + _FOR_COORDINATES}


def kinds(hamiltonian: AnyHamiltonian) -> list[str]:
    """The names of the built-in models for this kind of Hamiltonian."""
    spins = isinstance(hamiltonian, Hamiltonian)
    return [factory.__name__ for factory in (_FOR_SPINS if spins else _FOR_COORDINATES)]


def kind(hamiltonian: AnyHamiltonian) -> str:
    if isinstance(hamiltonian, Hamiltonian):
        return "rbm"
    if hamiltonian.contact_exponent:
        return "ring_flow"
    return "circle_flow" if hamiltonian.space.period else "coupling_flow"
