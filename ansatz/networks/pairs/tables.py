"""The table from which a pair state's ratios and derivatives are read, in plain JAX.

The pair matrix F is a linear relation y = F x, between a variable xₒ and a variable yₒ for each
orbital. A configuration picks rows R and columns C of F. Its table is the same relation, solved for
x on C in terms of y on R, by exchanging one dependent variable with an independent one at a time.
Then ψ is the product of the pivots, its derivative is the block (F[R, C])⁻¹ of the table, and the
ratio for a move is a minor of a few entries. Accepting the move exchanges those few variables.

A determinant has an orbital for each site, with R the spins that are up and C those that are down.
A Pfaffian has orbitals 2i and 2i + 1 for up and down, with R = C the occupied ones. Of n orbitals,
variable o is xₒ and variable n + o is yₒ. `places` gives each variable's row or column.

Every function here takes one configuration, and every loop has a known length.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int


class Operation(enum.IntEnum):
    """What a kernel is asked to do."""

    AMPLITUDES, DERIVATIVES, TABLES, RATIOS, EXCHANGE, SWEEP = range(6)


class Table(NamedTuple):
    entries: Inexact[Array, "*batch orbitals orbitals"]
    places: Int[Array, "*batch variables"]


def _exchanged(table: Table, dependent: Array, independent: Array) -> tuple[Table, Array]:
    """The table with two variables exchanged, and the pivot."""
    entries, places = table
    row, column = places[dependent], places[independent]
    in_row, in_column = (jnp.arange(len(entries)) == place for place in (row, column))
    pivot = entries[row, column]
    left = jnp.where(in_row, 1, entries[:, column])
    right = jnp.where(in_column, -1, entries[row]) / pivot
    rest = jnp.where(in_row[:, None] | in_column, 0, entries)
    places = places.at[dependent].set(column).at[independent].set(row)
    return Table(rest - left[:, None] * right, places), pivot


def _largest(table: Table, dependent: Array, independent: Array, is_open: Array) -> Array:
    """Which of the open dependent variables makes the largest pivot."""
    sizes = abs(table.entries[table.places[dependent], table.places[independent]])
    return jnp.where(is_open, sizes, -1).argmax()


def _swapped(values: Array, first: Array, second: Array) -> Array:
    return values.at[first].set(values[second]).at[second].set(values[first])


def occupied(config: Array, is_skew: bool) -> tuple[Array, Array]:
    """The rows and the columns of F that a configuration picks."""
    if is_skew:
        return (2 * jnp.arange(len(config), dtype=jnp.int32) + (config < 0),) * 2
    ups, downs = jnp.split(jnp.argsort(-config, stable=True).astype(jnp.int32), 2)
    return ups, downs


def solved(pairs: Array, config: Array) -> tuple[Array, Table]:
    """log ψ and the table, from scratch."""
    size, is_skew = len(pairs), len(pairs) > len(config)
    rows, columns = occupied(config, is_skew)
    steps = jnp.arange(len(rows))

    def eliminate(carry: tuple[Table, Array, Array], step: Array) -> tuple[tuple, Array]:
        table, rows, columns = carry
        partner = step + is_skew
        best = _largest(table, size + rows, columns[step], steps >= partner)
        rows = _swapped(rows, partner, best)
        table, pivot = _exchanged(table, size + rows[partner], columns[step])
        if is_skew:  # Exchanging the mirrored entry too keeps the rest antisymmetric.
            columns = rows
            table, _ = _exchanged(table, size + rows[step], columns[partner])
        return (table, rows, columns), jnp.where((best != partner) != is_skew, -pivot, pivot)

    start = Table(pairs, jnp.tile(jnp.arange(size, dtype=jnp.int32), 2)), rows, columns
    (table, _, _), pivots = jax.lax.scan(eliminate, start, steps[:: 1 + is_skew])
    log_modulus, phase = jnp.log(abs(pivots)).sum(), jnp.sign(pivots).prod()
    if not is_skew:  # The sign that puts the pairs (up, down) in the order of the sites.
        phase = jnp.where(rows.sum() % 2, -phase, phase)
        log_modulus = jnp.where(config.sum() == 0, log_modulus, -jnp.inf)
        phase = jnp.where(config.sum() == 0, phase, 1)
    return jax.lax.complex(log_modulus, jnp.angle(phase)), table


def derivatives(table: Table, config: Array, numbers: Array, signs: Array, count: int) -> Array:
    """∂ log det F[R, C] / ∂θ, where F = θ[`numbers`] · `signs`."""
    size = len(table.entries)
    rows, columns = occupied(config, size > len(config))
    inverse = table.entries[table.places[columns], table.places[size + rows, None]]
    block = jnp.ix_(rows, columns)
    return jax.ops.segment_sum((inverse * signs[block]).ravel(), numbers[block].ravel(), count)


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


def updated(table: Table, config: Array, sites: Int[Array, " 2"]) -> Table:
    """The table after that move, or as it is if the sites are −1."""
    dependent, independent = _variables(config, sites, len(table.entries))
    count = jnp.where(sites[0] < 0, 0, jnp.where(sites[0] == sites[1], 2, len(dependent)))
    steps = jnp.arange(len(dependent))
    for step in range(len(dependent)):
        best = _largest(table, dependent, independent[step], (steps >= step) & (steps < count))
        dependent = _swapped(dependent, steps[step], best)
        after, _ = _exchanged(table, dependent[step], independent[step])
        table = Table(*(jnp.where(step < count, *both) for both in zip(after, table, strict=True)))
    return table
