"""A determinant and the Green's function from which its ratios are read, in plain JAX.

Φ has a row for each mode, and A is the rows that a configuration picks: its occupied modes, or
where a mode counts as a hole, its empty ones. The Green's function is G = Φ A⁻¹. Moving k rows to
other modes multiplies det A by a k × k minor of G. Every function here takes one configuration.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact, Int

from ansatz.core.particle_signs import flipping_sign, strings
from ansatz.numerics.products import dot

# Of the modes that a move changes.
WIDEST_MOVE = 4


class Operation(enum.IntEnum):
    """What a kernel is asked to do."""

    AMPLITUDES, DERIVATIVES, RATIOS, SWEEP, HOP = range(5)


class GreensFunction(NamedTuple):
    """G = Φ A⁻¹. columns: the one that belongs to each mode's row of A, or −1."""

    entries: Inexact[Array, "*batch modes orbitals"]
    columns: Int[Array, "*batch modes"]


def _picked(config: Array, holes: Array, count: int) -> tuple[Array, Array]:
    """The modes of A's rows, and log(ψ / det A), which is −∞ if there are not this many."""
    is_picked = (config > 0) != holes
    swaps = (is_picked * (jnp.cumsum(holes) - holes)).sum()
    modes = jnp.argsort(~is_picked, stable=True)[:count].astype(jnp.int32)
    return modes, jnp.where(is_picked.sum() == count, 0, -jnp.inf) + 1j * jnp.pi * (swaps % 2)


def log_determinant(matrix: Array) -> Array:
    sign, log_modulus = jnp.linalg.slogdet(matrix)
    return log_modulus + 1j * jnp.angle(sign)


def log_amplitude(
    orbitals: Array, holes: Array, sources: Array, weights: Array, config: Array
) -> Array:
    """log ψ, where the row of a mode is Σₖ weights[mode, k] · Φ[sources[mode, k]]."""
    modes, log_sign = _picked(config, holes, orbitals.shape[1])
    return log_sign + log_determinant(mixed_rows(orbitals, sources[modes], weights[modes]))


def mixed_rows(matrix: Array, sources: Array, weights: Array) -> Array:
    """Σₖ weights[r, k] · matrix[sources[r, k]]. As a plain sum, it joins the gather's kernel."""
    return (weights[..., None] * matrix[sources]).sum(axis=-2)


def solved(
    orbitals: Array, holes: Array, sources: Array, weights: Array, config: Array
) -> tuple[Array, GreensFunction]:
    """log ψ, and the Green's function."""
    modes, log_sign = _picked(config, holes, orbitals.shape[1])
    columns = jnp.full(len(config), -1, jnp.int32)
    columns = columns.at[modes].set(jnp.arange(len(modes), dtype=jnp.int32))
    matrix = mixed_rows(orbitals, sources[modes], weights[modes])
    entries = dot(orbitals, jnp.linalg.inv(matrix))
    return log_sign + log_determinant(matrix), GreensFunction(entries, columns)


class Exchange(NamedTuple):
    """Up to two rows of A, each of which goes from one mode to another."""

    lost: Int[Array, " 2"]
    gained: Int[Array, " 2"]
    is_made: Bool[Array, " 2"]
    keeps_count: Bool[Array, ""]

    @classmethod
    def of(cls, green: GreensFunction, modes: Array, is_flipped: Array) -> "Exchange":
        has_row, ranks = green.columns[modes] >= 0, jnp.arange(1, 3)[:, None]
        kinds = is_flipped & has_row, is_flipped & ~has_row
        lost, gained = ((modes * (x & (jnp.cumsum(x) == ranks))).sum(axis=1) for x in kinds)
        return cls(lost, gained, ranks[:, 0] <= kinds[0].sum(), kinds[0].sum() == kinds[1].sum())

    def block(self, green: GreensFunction) -> Array:
        entries = green.entries[self.gained[:, None], green.columns[self.lost]]
        return jnp.where(
            self.is_made[:, None] & self.is_made, entries, jnp.eye(2, dtype=entries.dtype)
        )

    def minor(self, green: GreensFunction) -> Array:
        (a, b), (c, d) = self.block(green)
        return jnp.where(self.keeps_count, a * d - b * c, 0)

    def sign(self, config: Array) -> Array:
        modes = jnp.stack([self.lost, self.gained], axis=1).ravel()
        return flipping_sign(strings(config)[modes], modes, jnp.repeat(self.is_made, 2))

    def columns_after(self, columns: Array) -> Array:
        own, modes = columns[self.lost], jnp.arange(len(columns))
        for k in range(2):
            after = jnp.where(
                modes == self.gained[k], own[k], jnp.where(modes == self.lost[k], -1, columns)
            )
            columns = jnp.where(self.is_made[k], after, columns)
        return columns

    def applied(self, green: GreensFunction) -> GreensFunction:
        entries, columns = green
        (a, b), (c, d) = self.block(green)
        own = columns[self.lost]
        rows = entries[self.gained] - (jnp.arange(entries.shape[1]) == own[:, None])
        rows = jnp.where(self.is_made[:, None], rows, 0) / (a * d - b * c)
        for k, row in enumerate([d * rows[0] - b * rows[1], a * rows[1] - c * rows[0]]):
            entries = entries - green.entries[:, own[k], None] * row
        return GreensFunction(entries, self.columns_after(columns))


class NewRows(NamedTuple):
    """Rows that take the place of some of A's, each a weighted sum of rows of Φ.

    With R their product with A⁻¹, and M the part of R in their own columns, det A is multiplied
    by det M. G becomes G − G[:, columns] M⁻¹ (R − 1). A column of −1 pads the list.
    """

    sources: Int[Array, "rows width"]
    weights: Inexact[Array, "rows width"]
    columns: Int[Array, " rows"]

    def block(self, entries: Array) -> Array:
        is_used = self.columns >= 0
        read = entries[self.sources[..., None], self.columns]
        block = (self.weights[..., None] * read).sum(axis=1)
        return jnp.where(is_used[:, None] & is_used, block, jnp.eye(len(block), dtype=block.dtype))

    def applied(self, entries: Array) -> Array:
        own = jnp.arange(entries.shape[1]) == self.columns[:, None]
        rows = mixed_rows(entries, self.sources, self.weights) - own
        rows = jnp.where(self.columns[:, None] >= 0, rows, 0)
        return entries - dot(entries[:, self.columns], jnp.linalg.solve(self.block(entries), rows))
