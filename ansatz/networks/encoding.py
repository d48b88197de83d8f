"""How the built-in models read a configuration, and the checks on their shared fields."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Int

from samplers.mcmc.moves import level_values

Table = tuple[tuple[int, ...], ...]  # Hashable, so that equal models share compiled programs.

PARAMETER_DTYPES = ("float32", "float64", "complex64", "complex128")


def level_count(spin: float) -> int:
    if not (spin >= 0.5 and float(2 * spin).is_integer()):
        raise ValueError(f"spin={spin!r} is not a spin. Use 0.5, 1, 1.5 and so on.")
    return int(2 * spin) + 1


def sector_quanta(total_sz: float, sites: int, spin: float) -> int:
    """Σ (m + S) in a sector."""
    quanta = total_sz + sites * spin
    if not (0 <= quanta <= 2 * sites * spin and quanta == round(quanta)):
        raise ValueError(
            f"total_sz={total_sz} is impossible for {sites} sites of spin {spin}. "
            f"Use {sites * spin % 1:g}, or another that differs from it by a whole number."
        )
    return round(quanta)


def check_parameter_dtype(dtype: Any) -> None:
    if jnp.dtype(dtype).name not in PARAMETER_DTYPES:
        raise ValueError(f"dtype={dtype!r} is not supported. Use one of {PARAMETER_DTYPES}.")


def check_configs(configs: Any, levels: int) -> None:
    """Refuse values that are not 2m. Traced values cannot be looked at, and pass."""
    if isinstance(configs, Tracer):
        return
    allowed = level_values(levels)
    strays = np.setdiff1d(np.asarray(configs), allowed)
    if strays.size:
        raise ValueError(
            f"The configurations hold {strays[0]}, but a site of spin {(levels - 1) / 2:g} holds "
            f"2m, one of {allowed.tolist()}. For 0/1 bits pass 2 * bits - 1; for another spin, "
            "give that spin to the model and the Hamiltonian."
        )


def check_site_table(name: str, table: Table, sites: int, configs: Any) -> None:
    """Refuse a table of sites that was made for another lattice."""
    if sites != configs.shape[-1] or set(np.ravel(table).tolist()) != set(range(sites)):
        raise ValueError(
            f"The model's {name}, of shape {np.shape(table)}, do not cover the "
            f"{configs.shape[-1]} sites of a configuration. Build the model for this lattice."
        )


def site_features(values: Int[Array, "*shape"], levels: int, dtype: Any) -> Array:
    """Chebyshev polynomials T₁ … T₂ₛ of m/S along a new last axis: for spin ½, just ±1.

    With a constant they span every function of one site, so a linear layer on them can tell
    m = 0 from the average of m = ±1.
    """
    x = values.astype(jnp.finfo(dtype).dtype) / (levels - 1)
    polynomials = [jnp.ones_like(x), x]
    while len(polynomials) < levels:
        polynomials.append(2 * x * polynomials[-1] - polynomials[-2])
    return jnp.stack(polynomials[1:], axis=-1)


def config_features(configs: Int[Array, "*batch sites"], levels: int, dtype: Any) -> Array:
    """The features of all sites in one vector, site by site."""
    features = site_features(configs, levels, dtype)
    return features.reshape(*configs.shape[:-1], configs.shape[-1] * (levels - 1))


def fields_for(log_amplitudes: np.ndarray) -> np.ndarray:
    """The a for which a·x is Σᵢ `log_amplitudes[i, level of site i]`, up to a constant."""
    levels = log_amplitudes.shape[1]
    values = level_values(levels) / (levels - 1)
    return np.polynomial.chebyshev.chebfit(values, log_amplitudes.T, levels - 1)[1:].T.ravel()
