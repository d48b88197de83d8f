"""Built-in models, with defaults that follow from the structure of the Hamiltonian."""

from typing import Any, Literal

from ansatz.autoregressive import Autoregressive
from ansatz.jastrow import Jastrow
from ansatz.rbm import RBM
from vmc.checks import Count, Positive, Real, checked
from vmc.hamiltonian import Hamiltonian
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
