"""How the built-in models read a configuration, and the checks on their shared fields."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Int

from samplers.mcmc.moves import level_index, level_values

Table = tuple[tuple[int, ...], ...]  # Hashable, so that equal models share compiled programs.

Spins = float | tuple[float, ...]  # Of all sites, or of each.

PARAMETER_DTYPES = ("float32", "float64", "complex64", "complex128")


def level_count(spin: Spins) -> int:
    """Of the largest spin."""
    spins = spin if isinstance(spin, tuple) else (spin,)
    if not all(np.ndim(s) == 0 and s >= 0.5 and float(2 * s).is_integer() for s in spins):
        raise ValueError(
            f"spin={spin!r} is not a spin. Use 0.5, 1, 1.5 and so on, or a tuple with one for "
            "each site."
        )
    return int(2 * max(spins)) + 1


def site_values(spin: Spins, sites: int) -> Int[np.ndarray, "sites levels"]:
    """The 2m at each level of each site. A smaller spin repeats its ends in those left over."""
    levels = level_count(spin)
    if isinstance(spin, tuple) and len(spin) != sites:
        raise ValueError(f"spin has {len(spin)} values. Give one for each of {sites} sites.")
    highest = np.broadcast_to(np.multiply(2, spin), sites).astype(np.int32)[:, None]
    return np.clip(level_values(levels) + (levels - 1 - highest) % 2, -highest, highest)


def own_levels(spin: Spins, sites: int) -> np.ndarray:
    """Whether each site has each level of the largest spin."""
    levels = level_count(spin)
    return level_index(site_values(spin, sites), levels) == np.arange(levels)


def sector_quanta(total_sz: float, sites: int, spin: Spins) -> int:
    """Σ (m + S) in a sector."""
    highest = float(np.broadcast_to(spin, sites).sum())
    quanta = total_sz + highest
    if not (0 <= quanta <= 2 * highest and quanta == round(quanta)):
        raise ValueError(
            f"total_sz={total_sz} is impossible for {sites} sites of spin {spin}. "
            f"Use {highest % 1:g}, or another that differs from it by a whole number."
        )
    return round(quanta)


def check_parameter_dtype(dtype: Any) -> None:
    if jnp.dtype(dtype).name not in PARAMETER_DTYPES:
        raise ValueError(f"dtype={dtype!r} is not supported. Use one of {PARAMETER_DTYPES}.")


def check_configs(configs: Any, spin: Spins) -> None:
    """Refuse values that are not 2m. Traced values cannot be looked at, and pass."""
    if isinstance(configs, Tracer):
        return
    configs = np.asarray(configs)
    highest = site_values(spin, configs.shape[-1])[:, -1]
    for levels in (np.unique(highest) + 1).tolist():
        allowed = level_values(levels)
        strays = np.setdiff1d(configs[..., highest == levels - 1], allowed)
        if strays.size:
            raise ValueError(
                f"The configurations hold {strays[0]}, but a site of spin {(levels - 1) / 2:g} "
                f"holds 2m, one of {allowed.tolist()}. For 0/1 bits pass 2 * bits - 1; for another "
                "spin, give that spin to the model and the Hamiltonian."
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
    if levels > 2:  # A smaller spin is read by its level, whether or not 2m has the same parity.
        values = values - (values + levels - 1) % 2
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
