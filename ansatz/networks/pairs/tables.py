"""The table from which a pair state's ratios and derivatives are read, in plain JAX.

The pair matrix F is a linear relation y = F x, between a variable xₒ and a variable yₒ for each
orbital. A configuration picks rows R and columns C of F. Its table is the same relation, solved for
x on C in terms of y on R. The derivative of log ψ is the block (F[R, C])⁻¹ of the table, and the
ratio for a move is a minor of a few entries. Accepting the move exchanges a few dependent variables
with independent ones, one pair at a time.

A determinant has an orbital for each site, with R the spins that are up and C those that are down.
A Pfaffian has orbitals 2i and 2i + 1 for up and down, with R = C the occupied ones. Of n orbitals,
variable o is xₒ and variable n + o is yₒ. `places` gives each variable's row or column.

Every function here takes one configuration, and every loop has a known length.
"""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact, Int

from ansatz.numerics.products import dot


class Operation(enum.IntEnum):
    """What a kernel is asked to do."""

    AMPLITUDES, DERIVATIVES, TABLES, RATIOS, EXCHANGE, SWEEP, HOP = range(7)


class Table(NamedTuple):
    entries: Inexact[Array, "*batch orbitals orbitals"]
    places: Int[Array, "*batch variables"]


def _exchanged(table: Table, dependent: Array, independent: Array) -> Table:
    """The table with two variables exchanged."""
    entries, places = table
    row, column = places[dependent], places[independent]
    in_row, in_column = (jnp.arange(len(entries)) == place for place in (row, column))
    left = jnp.where(in_row, 1, entries[:, column])
    right = jnp.where(in_column, -1, entries[row]) / entries[row, column]
    rest = jnp.where(in_row[:, None] | in_column, 0, entries)
    return Table(rest - left[:, None] * right, _swapped(places, dependent, independent))


def _largest(table: Table, dependent: Array, independent: Array, is_open: Array) -> Array:
    """Which of the open dependent variables makes the largest pivot."""
    sizes = abs(table.entries[table.places[dependent], table.places[independent]])
    return jnp.where(is_open, sizes, -1).argmax()


def _swapped(values: Array, first: Array, second: Array) -> Array:
    """By selects, which a GPU fuses with their neighbours, unlike a scatter."""
    index = jnp.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(
        index == first, values[second], jnp.where(index == second, values[first], values)
    )


def occupied(config: Array, is_skew: bool) -> tuple[Array, Array]:
    """The rows and the columns of F that a configuration picks."""
    if is_skew:
        return (2 * jnp.arange(len(config), dtype=jnp.int32) + (config < 0),) * 2
    ups, downs = jnp.split(jnp.argsort(-config, stable=True).astype(jnp.int32), 2)
    return ups, downs


def _pfaffian_pivots(matrix: Array) -> Array:
    """Numbers whose product is the Pfaffian, by Parlett and Reid's elimination."""
    index = jnp.arange(len(matrix))

    def eliminate(matrix: Array, step: Array) -> tuple[Array, Array]:
        best = jnp.where(index > step, abs(matrix[step]), -1).argmax()
        matrix = _swapped(_swapped(matrix, step + 1, best).T, step + 1, best).T
        pivot = matrix[step, step + 1]
        outer = matrix[step + 1, :, None] * (matrix[step] / pivot)
        return matrix + outer - outer.T, jnp.where(best == step + 1, pivot, -pivot)

    return jax.lax.scan(eliminate, matrix, index[::2])[1]


def inverted(pairs: Array, config: Array) -> tuple[Array, Array]:
    """log ψ, and (F[R, C])⁻¹."""
    is_skew = len(pairs) > len(config)
    rows, columns = occupied(config, is_skew)
    block = pairs[jnp.ix_(rows, columns)]
    factors, swaps, order = jax.lax.linalg.lu(block)
    inverse = jnp.eye(len(block), dtype=block.dtype)[order]
    for is_lower in (True, False):
        inverse = solve_triangular(factors, inverse, lower=is_lower, unit_diagonal=is_lower)
    pivots = _pfaffian_pivots(block) if is_skew else jnp.diagonal(factors)
    log_modulus, phase = jnp.log(abs(pivots)).sum(), jnp.sign(pivots).prod()
    if not is_skew:  # The second sign puts the pairs (up, down) in the order of the sites.
        is_odd = ((swaps != jnp.arange(len(block))).sum() + rows.sum()) % 2
        log_modulus = jnp.where(config.sum() == 0, log_modulus, -jnp.inf)
        phase = jnp.where(config.sum() == 0, jnp.where(is_odd, -phase, phase), 1)
    return jax.lax.complex(log_modulus, jnp.angle(phase)), inverse


def solved(pairs: Array, config: Array) -> tuple[Array, Table]:
    """log ψ and the table, from scratch. The orbitals that are picked come first in it."""
    is_skew = len(pairs) > len(config)
    rows, columns = occupied(config, is_skew)
    other_rows, other_columns = (rows ^ 1, columns ^ 1) if is_skew else (columns, rows)
    log_psi, inverse = inverted(pairs, config)
    beside, below = pairs[jnp.ix_(rows, other_columns)], pairs[jnp.ix_(other_rows, columns)]
    lower = dot(below, inverse)
    rest = pairs[jnp.ix_(other_rows, other_columns)] - dot(lower, beside)
    entries = jnp.block([[inverse, -dot(inverse, beside)], [lower, rest]])
    variables = [columns, other_columns, len(pairs) + rows, len(pairs) + other_rows]
    places = jnp.tile(jnp.arange(len(pairs), dtype=jnp.int32), 2)
    return log_psi, Table(entries, places.at[jnp.concatenate(variables)].set(places))


def derivatives(inverse: Array, config: Array, numbers: Array, signs: Array, count: int) -> Array:
    """∂ log det F[R, C] / ∂θ, where F = θ[`numbers`] · `signs`."""
    block = jnp.ix_(*occupied(config, len(numbers) > len(config)))
    return jax.ops.segment_sum((inverse.T * signs[block]).ravel(), numbers[block].ravel(), count)


def _variables(config: Array, sites: Array, size: int) -> Int[Array, "2 count"]:
    """The dependent and the independent variables that reversing two spins exchanges.

    For a Pfaffian, the first half of each belongs to the first site.
    """
    old = config[sites]
    if size == len(config):
        up, down = jnp.where(old[0] > 0, sites, sites[::-1])
        return jnp.array([[down, size + down], [up, size + up]])
    i, j = 2 * sites + (old < 0)
    return jnp.array(
        [[size + (i ^ 1), i, size + (j ^ 1), j], [size + i, i ^ 1, size + j, j ^ 1]], jnp.int32
    )


def ratio(table: Table, config: Array, sites: Int[Array, " 2"]) -> Array:
    """ψ(s′)/ψ(s) for reversing the spins on two sites, or on one that is named twice."""
    dependent, independent = table.places[_variables(config, sites, len(table.entries))]
    block = table.entries[dependent[:, None], independent]
    if len(block) == 2:
        return block[0, 0] * block[1, 1] - block[0, 1] * block[1, 0]
    both = block[0, 0] * block[2, 2] - block[0, 2] * block[2, 0] - block[1, 2] * block[0, 3]
    return jnp.where(sites[0] == sites[1], block[0, 0], both)


def wide_ratio(table: Table, config: Array, sites: Array, is_flipped: Array) -> Array:
    """ψ(s′)/ψ(s) for reversing up to four spins, which a Pfaffian or a determinant gives.

    Each pair of rows and columns that the move does not need is that of the unit.
    """
    size, is_up = len(table.entries), config[sites] > 0

    def block(dependent: Array, independent: Array, is_used: Array, unit: Array) -> Array:
        rows, columns = (table.places[x.T.ravel()] for x in (dependent, independent))
        is_used = jnp.repeat(is_used, 2)
        return jnp.where(is_used[:, None] & is_used, table.entries[rows[:, None], columns], unit)

    if size > len(config):  # Each variable meets its conjugate, so the block is antisymmetric.
        i = 2 * sites + ~is_up
        unit = jnp.kron(jnp.eye(len(sites), dtype=int), jnp.array([[0, 1], [-1, 0]]))
        return _pfaffian(
            block(jnp.stack([size + (i ^ 1), i]), jnp.stack([i ^ 1, size + i]), is_flipped, unit)
        )
    ranks = jnp.arange(1, len(sites) // 2 + 1)[:, None]
    kinds = is_flipped & is_up, is_flipped & ~is_up
    ups, downs = ((sites * (x & (jnp.cumsum(x) == ranks))).sum(axis=1) for x in kinds)
    variables = (jnp.stack([x, size + x]) for x in (downs, ups))
    minor = block(*variables, ranks[:, 0] <= kinds[0].sum(), jnp.eye(2 * len(ranks), dtype=int))  # type: ignore[call-arg]
    # At any other Sᶻ a determinant is zero.
    return jnp.where(kinds[0].sum() == kinds[1].sum(), _determinant(minor), 0)


def _pfaffian(matrix: Array) -> Array:
    """Of a small matrix, by expansion along its first row."""

    @functools.cache
    def of(kept: tuple[int, ...]) -> Array | int:
        rest = kept[1:]
        terms = [
            (-1) ** k * matrix[kept[0], other] * of(rest[:k] + rest[k + 1 :])
            for k, other in enumerate(rest)
        ]
        return sum(terms) if terms else 1

    return jnp.asarray(of(tuple(range(len(matrix)))))


def _determinant(matrix: Array) -> Array:
    """Of a small matrix, by expansion along its rows."""

    @functools.cache
    def of(columns: tuple[int, ...]) -> Array | int:
        terms = [
            (-1) ** k * matrix[-len(columns), column] * of(columns[:k] + columns[k + 1 :])
            for k, column in enumerate(columns)
        ]
        return sum(terms) if terms else 1

    return jnp.asarray(of(tuple(range(len(matrix)))))


def updated(table: Table, config: Array, sites: Int[Array, " 2"]) -> Table:
    """The table after that move, or as it is if the sites are −1."""
    dependent, independent = _variables(config, sites, len(table.entries))
    count = jnp.where(sites[0] < 0, 0, jnp.where(sites[0] == sites[1], 2, len(dependent)))
    steps = jnp.arange(len(dependent))
    for step in range(len(dependent)):
        best = _largest(table, dependent, independent[step], (steps >= step) & (steps < count))
        dependent = _swapped(dependent, steps[step], best)
        after = _exchanged(table, dependent[step], independent[step])
        table = Table(*(jnp.where(step < count, *both) for both in zip(after, table, strict=True)))
    return table
