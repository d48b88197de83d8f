"""A term of a Hamiltonian or an observable: some operators, where they sit, and their coupling."""

import contextlib
import functools
import itertools
import operator as arithmetic
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from vmc.lattices.crystal import DISTANCE_TOLERANCE
from vmc.lattices.joinings import Places, copies
from vmc.lattices.lattice import JoinedTwice, Lattice
from vmc.lattices.places import bonds_by_kind, crystal_of, loops
from vmc.models.boundaries import (
    check_crossings,
    on_own_images,
    site_images,
    twist_phases,
    with_steps,
)
from vmc.operators.algebra import ADJOINTS, Operator, Term, X, Y, Z, check_term_count, times, total
from vmc.support import formulas
from vmc.support.checks import NUMBER, Count, Index, Positive, Real, Whole, checked, pick
from vmc.support.errors import InputError

Symbols = Annotated[str, "names separated by spaces, such as 'X Z'"]
Number = (
    Real
    | Annotated[tuple[Real, Real], "[real part, imaginary part]"]
    | Annotated[complex, Field(strict=True), NUMBER, "a complex number"]
)
Formula = Annotated[str, "a formula, such as 'J / r**3'"]
Numbers = Annotated[list[Number], "a list with a number for each place"]
Sites = (
    Literal["all", "pairs", "triangles", "plaquettes"]
    | Annotated[list[Index], "a site for each operator, such as [0, 1]"]
    | Annotated[list[list[Index]], Field(min_length=1), "a list of such lists"]
)
Displacement = (
    Annotated[list[Whole], Field(min_length=1), "whole cells along each axis, such as [1, 0]"]
    | Annotated[list[list[Whole]], Field(min_length=1), "one for each site after the first"]
)
Sublattice = (
    Index | Annotated[list[Index], Field(min_length=1), "one for each site, such as [0, 1]"]
)
Layer = Index | Annotated[list[Index], Field(min_length=1), "one for each site, such as [0, 1]"]
Direction = Real | Annotated[list[Real], Field(min_length=1), "a vector, such as [1, 0]"]
Kind = Count | Literal["x", "y", "z"]
Parameters = Annotated[dict[str, Real], "numbers by name"]

NAMED = {  # In lower case, as a name may be written in any.
    "s.s": "Sx Sx + Sy Sy + Sz Sz",
    "chirality": "Sx Sy Sz + Sy Sz Sx + Sz Sx Sy - Sy Sx Sz - Sz Sy Sx - Sx Sz Sy",
}
RING, LONGEST_RING, HIGHEST_POWER = "ring", 8, 20
GEOMETRY = ("r", "x", "y", "z")
SAME_DIRECTION = 1e-3


def placed(pattern: Operator, sites: np.ndarray, couplings: ArrayLike) -> Operator:
    """Σ coupling × an operator on the sites 0, 1, …, put on each row of `sites`."""
    check_term_count(len(sites) * len(pattern.terms))
    rows = list(zip(np.broadcast_to(couplings, len(sites)).tolist(), sites.tolist(), strict=True))
    return Operator(
        Term(times(c, weight), tuple((symbol, row[k]) for symbol, k in factors))
        for weight, factors in pattern.terms
        for c, row in rows
    )


def pattern_of(operators: str, width: int) -> Operator:
    """The operator that a text such as "Sx Sy - Sy Sx" stands for, on this many sites."""
    name = operators.strip().casefold()
    if name == RING:
        return _ring(width)
    text = NAMED.get(name, operators)
    signs_and_products, terms = ["+", *re.split(r"([+-])", text)], []
    if text.lstrip()[:1] in ("+", "-"):
        del signs_and_products[:2]
    for sign, product in zip(signs_and_products[::2], signs_and_products[1::2], strict=True):
        words = product.split()
        if len(words) != width:
            raise InputError(
                f"operators = {operators!r} has {len(words)} factors, but is put on {width} sites. "
                "Give one site for each factor; for several places, a list of such lists. Factors "
                "stand apart, as in 'Sp Sm', and on one site they are joined, as in 'n_up*n_down'. "
                "A number goes into the coupling of its own term."
            )
        factors = tuple(f for site, word in enumerate(words) for f in _factors(word, site))
        terms.append(Term(complex(f"{sign}1"), factors))
    return Operator(terms)


def _factors(word: str, site: int) -> list[tuple[str, int]]:
    """Of a word such as "Sz^2" or "n_up*n_down", which is on one site."""
    factors = []
    for part in word.split("*"):
        name, caret, power = part.partition("^")
        name = pick("In operators, which are separated by spaces, the name", name, ADJOINTS)
        if caret and not (power.isdecimal() and len(power) < 3 and 0 < int(power) <= HIGHEST_POWER):
            raise InputError(f"{word} has no valid power. Use 1 to {HIGHEST_POWER}, as in Sz^2.")
        factors += [(name, site)] * int(power or 1)
    return factors


def _ring(width: int) -> Operator:
    """P + P⁻¹, where P moves each spin ½ one place round a loop."""
    if not 3 <= width <= LONGEST_RING:
        raise InputError(
            f"operators = 'ring' is put on {width} sites. Put it on loops of 3 to {LONGEST_RING}."
        )
    pairs = itertools.pairwise(range(width))
    swaps = ((1 + X(i) @ X(j) + Y(i) @ Y(j) + Z(i) @ Z(j)) / 2 for i, j in pairs)
    cycle = functools.reduce(arithmetic.matmul, swaps)

    def on_every_site(term: Term) -> Term:
        """By factors Z² = 1, so that disorder treats all parts of one loop alike."""
        missing = sorted({*range(width)} - {site for _, site in term.factors})
        return term._replace(factors=term.factors + tuple(("Z", site) for site in 2 * missing))

    return Operator(map(on_every_site, (cycle + cycle.dagger()).terms))


@checked
def places(
    lattice: Lattice,
    *,
    sites: Sites | None = None,
    shell: Count | None = None,
    displacement: Displacement | None = None,
    kind: Kind | None = None,
    direction: Direction | None = None,
    sublattice: Sublattice | None = None,
    within: Positive | None = None,
    layer: Layer | None = None,
) -> Places:
    """The rows of sites that these keys of a term choose.

    sites: "all", "pairs", "triangles" or "plaquettes"; or one place such as [0, 1], or a list of
        those. A plaquette is the shortest loop of over three bonds. In a plane, loops run
        anticlockwise.
    shell: every bond of this distance shell. Shell 1 holds the nearest neighbours.
    displacement: each site, and the same site so many cells away, as in [1, 0]. Give a list of
        those for more sites.
    kind: only the shell's bonds of this kind. A translation joins the bonds of a kind, and kinds
        are numbered from 1 by their angle from the x axis. "x", "y" and "z" stand for 1, 2 and 3.
    direction: only the shell's bonds along this vector or these degrees, turned to point that way.
    sublattice: the number in the cell, from 0, of all sites of the term or of each. With
        `displacement` it names the sites, and otherwise it keeps the places that fit.
    within: keeps the pairs up to this distance.
    layer: on a lattice with `layers`, that of all sites of the term or of each, from 0. By default
        the term goes into every layer. With a place of one site, [0, 1] joins its two copies.
    """
    if layer is not None or (lattice.flat and not isinstance(sites, list)):
        keys: Any = {"sites": sites, "shell": shell, "displacement": displacement, "kind": kind}
        keys |= {"direction": direction, "sublattice": sublattice, "within": within}
        if all(value is None for value in keys.values()):
            keys["sites"] = "all"
        return _in_layers(lattice, places(lattice.flat or lattice, **keys), layer)
    if kind is not None or direction is not None:
        shell = shell or 1
    if sublattice is not None and shell is None and displacement is None:
        sites = "all" if sites is None else sites
    if [sites, shell, displacement].count(None) != 2:
        raise InputError(
            "Give either sites ([0, 1], a list of such lists, 'all', 'pairs', 'triangles' or "
            "'plaquettes'), shell (1 for every nearest bond, or those of a kind or direction), or "
            "displacement."
        )

    def on(lattice: Lattice) -> Places:
        if displacement is not None:
            found = _displaced(lattice, displacement, sublattice)
        else:
            found = _bonds(lattice, shell, kind, direction) if shell else _listed(lattice, sites)
            found = found if sublattice is None else _on_sublattices(lattice, found, sublattice)
        if not len(found.sites):
            raise InputError(
                "No place on this lattice fits the term. See its bonds with vmc check."
            )
        return _within(lattice, found, within) if within else found

    try:
        return on(lattice)
    except JoinedTwice:
        # The term may keep none of the places that are in doubt.
        with contextlib.suppress(InputError):
            once, every = on(lattice.counting(False)), on(lattice.counting(True))
            if np.array_equal(once.sites, every.sites) and np.allclose(
                _distances(lattice, once), _distances(lattice, every)
            ):
                return once
        raise


def _in_layers(lattice: Lattice, found: Places, layer: Any) -> Places:
    """found: the places within one layer."""
    count, width = lattice.layers, found.sites.shape[1]
    chosen = np.arange(count)[:, None] if layer is None else np.reshape(layer, (1, -1))
    if chosen.max() >= count or (1 not in (width, chosen.shape[1]) and width != chosen.shape[1]):
        raise InputError(
            f"layer = {layer} does not fit a lattice with layers = {count}. Give one number from 0 "
            f"to {count - 1}, or one for each site of the term."
        )
    sites = count * found.sites[:, None] + chosen
    sites = sites.reshape(-1, sites.shape[-1])
    if lattice.positions is None or not lattice.flat or (found.steps is None and width > 1):
        return Places(sites, found.steps, found.further_steps)
    steps = np.zeros((*sites.shape, lattice.positions.shape[1]))
    if found.steps is not None:
        parts: list[Any] = [found.steps[:, None], *([found.further_steps] if width > 2 else [])]
        known = np.concatenate(parts, axis=1).repeat(len(chosen), axis=0)
        steps[:, 1:width, : known.shape[-1]] = known[:, : width - 1]
    heights = lattice.positions[sites % count]
    steps += heights - heights[:, :1]
    return Places(sites, steps[:, min(1, sites.shape[1] - 1)], steps[:, 2:])


def _within(lattice: Lattice, found: Places, radius: float) -> Places:
    distances = _distances(lattice, found)
    is_near = distances <= radius * (1 + DISTANCE_TOLERANCE)
    if not is_near.any():
        raise InputError(
            f"within = {radius:g} keeps no place, as the nearest pair is {distances.min():.6g} "
            "apart. Raise within, or remove the term."
        )
    return found.where(is_near)


def _listed(lattice: Lattice, sites: Any) -> Places:
    if sites == "all":
        return Places(np.arange(lattice.n_sites)[:, None])
    if sites == "pairs":
        return Places(lattice.pairs()[0])
    if isinstance(sites, str):
        return loops(lattice, sites)
    rows = sites if sites and isinstance(sites[0], list) else [sites]
    if misfits := [row for row in rows if len(row) != len(rows[0])]:
        raise InputError(
            f"sites lists {rows[0]} and {misfits[0]}, of different lengths. Give one site for each "
            "factor."
        )
    if (highest := max(map(max, rows)) if rows[0] else 0) >= lattice.n_sites:
        raise InputError(
            f"The term acts on site {highest}, but the sites are 0 to {lattice.n_sites - 1}. "
            "Correct the site, or use a larger lattice."
        )
    return Places(np.array(rows, int))


def _bonds(lattice: Lattice, shell: int, kind: Any, direction: Any) -> Places:
    if kind is None and direction is None and lattice.twist is None:
        rows = lattice.bonds(shell)
        if lattice.double_bonds is not True:
            return Places(rows)
        # Only a step's length matters here, and it need not be that to the nearest image.
        return Places(rows, np.full((len(rows), 1), lattice.bond_length(shell)))
    sites, kinds, vectors = bonds_by_kind(lattice, shell)
    found = Places(sites, vectors[kinds])
    if kind is not None:
        number = "xyz".index(kind) + 1 if isinstance(kind, str) else kind
        if number > len(vectors):
            raise InputError(
                f"kind = {kind!r} does not exist: shell {shell} has {len(vectors)} kinds of bond. "
                "See them with vmc check."
            )
        found = found.where(kinds == number - 1)
    return found if direction is None else _along(found, direction)


def _along(bonds: Places, direction: Any) -> Places:
    """The bonds that are parallel to a direction, turned to point along it."""
    assert bonds.steps is not None
    angle = np.radians(direction)
    vector = np.array(direction if isinstance(direction, list) else [np.cos(angle), np.sin(angle)])
    if len(vector) > 3 or not vector.any():
        raise InputError(f"direction = {direction} points nowhere. Give degrees, or a vector.")
    size = bonds.steps.shape[1]
    along = bonds.steps @ np.pad(vector, (0, 3))[:size] / np.linalg.norm(vector)
    cosines = along / np.linalg.norm(bonds.steps, axis=1)
    return _turned(bonds, cosines < 0).where(abs(cosines) > 1 - SAME_DIRECTION)


def _turned(bonds: Places, chosen: np.ndarray) -> Places:
    sites = np.where(chosen[:, None], bonds.sites[:, ::-1], bonds.sites)
    steps = None if bonds.steps is None else np.where(chosen[:, None], -1, 1) * bonds.steps
    return Places(sites, steps)


def _members(lattice: Lattice, sublattice: Any, width: int) -> np.ndarray:
    count = len(crystal_of(lattice, "sublattice").basis)
    if np.size(sublattice) not in (1, width) or np.max(sublattice) >= count:
        raise InputError(
            f"sublattice = {sublattice} does not fit. Give one number from 0 to {count - 1}, or "
            f"one for each of the term's {width} sites."
        )
    return np.broadcast_to(sublattice, width)


def _on_sublattices(lattice: Lattice, found: Places, sublattice: Any) -> Places:
    width = found.sites.shape[1]
    wanted, count = _members(lattice, sublattice, width), len(crystal_of(lattice, "").basis)
    if width == 2:
        found = _turned(found, found.sites[:, 0] % count != wanted[0])
    return found.where((found.sites % count == wanted).all(axis=1))


def _displaced(lattice: Lattice, displacement: Any, sublattice: Any) -> Places:
    crystal = crystal_of(lattice, "displacement")
    axes, steps = len(crystal.periods), displacement
    steps = steps if isinstance(steps[0], list) else [steps]
    if any(len(step) != axes for step in steps):
        raise InputError(
            f"displacement = {displacement} does not fit a lattice of {axes} axes. Give a whole "
            "number for each axis, and a list of those for a term on more than two sites."
        )
    cells, found = [[0] * axes, *steps], []
    for chosen in range(len(crystal.basis)) if sublattice is None else [sublattice]:
        members = _members(lattice, chosen, len(cells))
        nodes = [(*cell, member) for cell, member in zip(cells, members, strict=True)]
        if len(set(nodes)) < len(nodes):
            raise InputError(
                f"displacement = {displacement} leads from a site to itself. Join factors on one "
                "site with *, or name the sites of the cell, as in sublattice = [0, 1]."
            )
        found.append(copies(crystal, nodes))
    places = Places(*map(np.concatenate, zip(*found, strict=True)))
    if places.is_folded.any():
        if lattice.double_bonds is True:
            return places
        raise InputError(
            f"displacement = {displacement} leads from a site to itself, round a periodic axis. "
            "Give the lattice double_bonds = true to make that a term on the site, or use a larger "
            "lattice."
        )
    if places.sites.shape[1] != 2:
        return places
    _, firsts = np.unique(np.sort(places.sites), axis=0, return_index=True)
    repeated = np.delete(places.sites, firsts, axis=0)
    counts_twice = lattice.counts_repeats(f"With displacement = {displacement}", repeated)
    return places if counts_twice else places.where(np.sort(firsts))


def _distances(lattice: Lattice, found: Places) -> np.ndarray:
    """Between the first two sites of each place."""
    if found.sites.shape[1] < 2:
        raise InputError("A distance needs two sites, and the term has one. Use x, y and z.")
    if found.steps is not None:
        return np.linalg.norm(found.steps, axis=1)
    pairs, lengths = lattice.pairs()
    first, second = pairs.T
    table = np.where(np.eye(lattice.n_sites, dtype=bool), 0, np.inf)
    table[first, second] = table[second, first] = lengths
    return table[found.sites[:, 0], found.sites[:, 1]]


def formula_on(lattice: Lattice, found: Places, text: str, parameters: Mapping[str, float]) -> Any:
    """A formula's value at each place, with r its length and (x, y, z) its first site."""
    if taken := parameters.keys() & {*GEOMETRY, *formulas.MATHEMATICS}:
        raise InputError(f"The name {min(taken)} has a meaning in a formula. Rename the parameter.")
    names: dict[str, Any] = dict(parameters)
    used = formulas.names_in(text)
    if "r" in used:
        names["r"] = _distances(lattice, found)
    if used & {*"xyz"}:
        if lattice.positions is None:
            raise InputError(f"The formula {text!r} needs positions, and a graph has none.")
        positions = np.pad(lattice.positions[found.sites[:, 0]], ((0, 0), (0, 2)))
        names |= dict(zip("xyz", positions.T, strict=False))
    values = formulas.evaluated(text, names)
    if np.isnan(values).any():
        raise InputError(
            f"The formula {text!r} is not a number at every place. A root or a power of a negative "
            "number can cause that, as in (-1)**x where x is not whole. Use cos(pi * x) for that."
        )
    return values


@checked
def term(
    lattice: Lattice,
    operators: Symbols,
    coupling: Number | Formula = 1.0,
    *,
    couplings: Numbers | None = None,
    add_conjugate: bool = False,
    parameters: Parameters | None = None,
    **where: Any,
) -> Operator:
    """Σ coupling × operators, over the places that the further keys choose.

    operators: a factor for each site, as in "Sx Sy", "Sz^2", "cdag c" or "n_up*n_down", or a sum of
        such products. "S.S", "chirality" and "ring" are short for longer ones.
    coupling: a number, [real part, imaginary part], or a formula in the distance r, the position x,
        y, z and your own parameters.
    couplings: a further factor for each place. Places come as you list them, or else by their first
        site and then their second.
    add_conjugate: whether to add the Hermitian conjugate.
    parameters: the numbers that a formula names.
    where: the keys that choose the places, as under [[hamiltonian.terms]].
    """
    found = places(lattice, **where)
    is_listed = isinstance(where.get("sites"), list)
    if couplings is not None and not is_listed:
        found = found.where(np.lexsort(found.sites.T[::-1]))
    pattern = pattern_of(operators, found.sites.shape[1])
    check_term_count(len(found.sites) * len(pattern.terms))
    if isinstance(coupling, str):
        values = formula_on(lattice, found, coupling, parameters or {})
    else:
        values = _number(coupling)
    if couplings is not None:
        if len(couplings) != len(found.sites):
            raise InputError(
                f"couplings has {len(couplings)} numbers, and the term has {len(found.sites)} "
                "places. Give one for each, in the order of their first sites, then their second."
            )
        values = values * np.array([_number(each) for each in couplings])
    if is_listed or not found.is_folded.any():
        parts = [(pattern, np.arange(len(found.sites)))]
    else:
        parts = on_own_images(pattern, found, operators, lattice.twist is not None)
    values = np.broadcast_to(values, len(found.sites))
    if lattice.twist is None or (is_listed and lattice.own_phases):
        operator = total(placed(own, found.sites[rows], values[rows]) for own, rows in parts)
    else:
        sites = site_images(lattice, found)
        if found.steps is None:
            found = with_steps(lattice, found, pattern, values if is_listed else None)
        elif lattice.double_bonds in (False, "nearest") and not lattice.own_phases:
            check_crossings(lattice, pattern, found, _with_every_joining(lattice, where) or found)
        operator = total(
            placed(
                Operator([each]),
                sites[rows],
                (values * twist_phases(lattice, found, each))[rows],
            )
            for own, rows in parts
            for each in own.terms
        )
    return operator + operator.dagger() if add_conjugate else operator


def _with_every_joining(lattice: Lattice, where: Mapping[str, Any]) -> Places | None:
    """The places under double_bonds = true, where the shells can differ and so may have none."""
    with contextlib.suppress(InputError):
        return places(lattice.counting(True), **where)
    return None


def _number(number: Any) -> complex:
    return complex(*number) if isinstance(number, tuple) else number
