"""Centring over samples: the one matrix C = 1 − 1wᵀ, in each form that the engine needs.

The weights w sum to 1. The norm of ψ is unknown, and centring is what takes it out of the gradient
and of the geometric tensor.
"""

from collections.abc import Callable

from jaxtyping import Array, Float, Inexact

from ansatz.numerics.products import weighted_sum


def centred(
    values: Inexact[Array, " samples"], weights: Float[Array, " samples"]
) -> Inexact[Array, " samples"]:
    """C v = v − ⟨v⟩."""
    return values - weights @ values


def centred_cotangent(
    cotangent: Inexact[Array, " samples"], weights: Float[Array, " samples"]
) -> Inexact[Array, " samples"]:
    """Cᵀ u = u − w Σu, so that O† Cᵀ u = (O − ⟨O⟩)† u."""
    return cotangent - weights * cotangent.sum()


def centred_rows(
    rows: Inexact[Array, "samples parts columns"],
    weights: Float[Array, " samples"],
    over_devices: Callable[[Array], Array],
) -> Inexact[Array, "samples parts columns"]:
    """C O = O − ⟨O⟩, for one device's rows. `over_devices` sums an array over all of them."""
    return rows - over_devices(weighted_sum("s,spi->pi", weights, rows))


def centred_products(
    products: Inexact[Array, "parts own parts samples"],
    weights: Float[Array, " samples"],
    over_devices: Callable[[Array], Array],
) -> Inexact[Array, "parts own parts samples"]:
    """C G Cᵀ, which turns G = O O† into (O − ⟨O⟩)(O − ⟨O⟩)†, for one device's rows.

    over_devices: joins the rows of all of them, along the first axis.
    """
    row_means = (products * weights).sum(axis=-1)
    column_means = over_devices(row_means.swapaxes(0, 1)).conj().transpose(2, 1, 0)
    overall = (column_means * weights).sum(axis=-1)
    return products - row_means[..., None] - column_means[:, None] + overall[:, None, :, None]
