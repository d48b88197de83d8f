"""Wannier90's _hr.dat, with the cell of its .win and the shifts of any _wsvec.dat.

H = Σ H_mn(R) c†(m, 0) c(n, R) / degeneracy(R), in eV.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vmc.conversion.converted import Converted, between, cluster, coupling_of, on_member, tidy
from vmc.conversion.reading import Line, cut_short, read_lines
from vmc.support.errors import InputError
from vmc.support.tables import Table

BOHR = 0.529177210903
# In eV. The file has six decimals.
NOT_HERMITIAN = 1e-4

# Two orbitals, from 0, and the cells from the first to the second.
Hop = tuple[int, int, tuple[int, ...]]


class _Settings(NamedTuple):
    """What the .win file says. others: the names of its remaining keys and blocks."""

    vectors: np.ndarray
    orbitals: int | None
    has_spinors: bool
    others: list[str]


def is_wannier(lines: list[Line]) -> bool:
    """Its counts of orbitals and of cells stand alone, after any heading."""
    return sum(line.text.isdecimal() for line in lines[:3]) > 1


def from_wannier(
    lines: list[Line],
    extent: Any,
    electrons: Any,
    U: float | None,
    cutoff: float | None,
    win: Path | None,
) -> Converted:
    path = lines[0].path
    seed = re.sub(r"(?i)(_hr)?(\.dat)?$", "", path.name, count=1)
    win, shifts = win or path.with_name(f"{seed}.win"), path.with_name(f"{seed}_wsvec.dat")
    if not win.is_file():
        raise InputError(f"{path} holds no cell, and {win} is missing. Name that file as win.")
    settings, (count, hops) = _settings(read_lines(win), win), _hops(lines)
    if settings.orbitals not in (None, count):
        raise InputError(
            f"{win} has num_wann = {settings.orbitals}, and {path} has {count} orbitals. Use the "
            "files of one calculation."
        )
    said = [
        "Read as Wannier90's _hr.dat: H = Σ H_mn(R) c†(m, 0) c(n, R) / degeneracy(R). Energies are "
        "in eV, and lengths in Å. Each orbital is a site of the cell.",
        f"The cell is from {win.name}. Left out of it: {', '.join(settings.others) or 'nothing'}.",
    ]
    if shifts.is_file():
        hops = _spread(hops, read_lines(shifts), shifts)
        said.append(f"Each hop is spread over the cells that {shifts.name} gives it.")
    centres = path.with_name(f"{seed}_centres.xyz")
    basis = (
        _centres(read_lines(centres), centres, count) if centres.is_file() else np.zeros((count, 3))
    )
    said.append(f"The orbitals lie at {centres.name if centres.is_file() else 'the origin'}.")
    lattice, axes, of_cluster = cluster(settings.vectors, basis, extent)

    hops = _hermitian(hops, path)
    lengths = {
        (m, n, r): np.linalg.norm(r @ settings.vectors + basis[n] - basis[m]) for m, n, r in hops
    }
    near = [hop for hop in hops if cutoff is None or lengths[hop] <= cutoff * (1 + 1e-6)]
    kept = [hop for hop in near if not any(hop[2][axes:])]
    terms = [_term(m, n, cells[:axes], hops[m, n, cells], count) for m, n, cells in kept]
    said.append(
        f"Of {len(hops):,} hops and levels, {len(hops) - len(near):,} lie past the cutoff, and "
        f"{len(near) - len(kept):,} more reach along an axis that extent does not have."
    )
    hamiltonian = _particles(electrons, U, settings.has_spinors, said)
    terms += [{"operators": "n_up*n_down", "coupling": "U", "sites": "all"}] * ("U" in hamiltonian)
    hamiltonian["terms"] = terms
    return Converted({"lattice": lattice, "hamiltonian": hamiltonian}, said + of_cluster)


def _particles(electrons: Any, U: float | None, has_spinors: bool, said: list[str]) -> Table:
    if electrons is None:
        raise InputError(
            "The file holds no filling. Give electrons: their number on the whole cluster, or "
            "those with spin up and down."
        )
    if not has_spinors:
        said.append("Each orbital holds both spins" + (", which repel by U." if U else "."))
        return {"electrons": np.array(electrons).tolist()} | ({} if U is None else {"U": U})
    if U or not isinstance(electrons, int | str):
        raise InputError(
            "With spinors, the file does not say which orbitals are partners, or what their spin "
            "is. Give electrons as one number, and add U to the config as terms n n."
        )
    said.append("With spinors each orbital holds one fermion, so these are particles.")
    return {"particles": electrons}


def _term(m: int, n: int, cells: tuple[int, ...], value: complex, count: int) -> Table:
    if m == n and not any(cells):
        return {"operators": "n", "coupling": tidy(value.real), **on_member(m, count)}
    where = between(m, n, cells, count)
    return {"operators": "cdag c", "coupling": coupling_of(value), **where, "add_conjugate": True}


def _hops(lines: list[Line]) -> tuple[int, dict[Hop, complex]]:
    """With the number of orbitals."""
    path = lines[0].path
    lines = lines if lines[0].text.isdecimal() else lines[1:]  # Its heading is free text.
    if len(lines) < 3:
        raise cut_short(path, "its hops")
    (count,), (cells,) = lines[0].integers(1), lines[1].integers(1)
    degeneracies, rest = list[int](), iter(lines[2:])
    while len(degeneracies) < cells and (line := next(rest, None)):
        degeneracies += line.integers()
        if min(degeneracies) < 1 or len(degeneracies) > cells:
            raise line.error(f"expected {cells} degeneracies in all, each from 1. Correct them.")
    rows = list(rest)
    if len(rows) < cells * count**2 or not rows:
        raise cut_short(path, f"{cells * count**2 - len(rows):,} of its {cells * count**2:,} hops")
    if len(rows) > cells * count**2:
        raise rows[cells * count**2].error("the counts allow no more hops. Correct the file.")
    hops: dict[Hop, complex] = {}
    numbers: dict[tuple[int, ...], int] = {}
    for line in rows:
        *_, real, imaginary = line.numbers(7)
        *cell, m, n = line.integers(5, " ".join(line.text.split()[:5]))
        hop, number = (m - 1, n - 1, tuple(cell)), numbers.setdefault(tuple(cell), len(numbers))
        if hop in hops or number >= cells or not (0 < m <= count and 0 < n <= count):
            raise line.error("this hop is repeated, or does not fit the counts. Correct the file.")
        hops[hop] = complex(real, imaginary) / degeneracies[number]
    return count, hops


def _spread(hops: dict[Hop, complex], lines: list[Line], path: Path) -> dict[Hop, complex]:
    """Each hop goes in equal parts to the images of its cell that bring its orbitals nearest."""
    spread: dict[Hop, complex] = defaultdict(complex)
    left, rest = dict(hops), iter(lines)

    def following() -> Line:
        if not (line := next(rest, None)):
            raise cut_short(path, "the shifts of its last hop")
        return line

    for line in rest:
        *cell, m, n = line.integers(5)
        (count,) = following().integers(1)
        if (value := left.pop((m - 1, n - 1, tuple(cell)), None)) is None or count < 1:
            raise line.error("the _hr.dat has no such hop. Use the files of one calculation.")
        for _ in range(count):
            image = np.add(cell, following().integers(3))
            spread[m - 1, n - 1, tuple(image.tolist())] += value / count
    if left:
        raise cut_short(path, f"the shifts of {len(left):,} hops")
    return spread


def _hermitian(hops: dict[Hop, complex], path: Path) -> dict[Hop, complex]:
    """One of each hop and its conjugate, unless it is zero."""
    found = {}
    for (m, n, cells), value in hops.items():
        back = n, m, tuple(-x for x in cells)
        other = hops.get(back, 0j).conjugate()
        if abs(value - other) > NOT_HERMITIAN:
            raise InputError(
                f"{path} is not Hermitian: the hop from orbital {n + 1} in the cell {list(cells)} "
                f"to orbital {m + 1} is {value:.6g}, and that back gives {other:.6g}. Correct it."
            )
        if (cells, n) >= (back[2], m) and value + other:
            found[m, n, cells] = (value + other) / 2
    return found


def _centres(lines: list[Line], path: Path, count: int) -> np.ndarray:
    """They are listed as atoms X, before the real ones."""
    own = [line for line in lines if line.text.split()[0].upper() == "X"]
    if len(own) != count:
        raise InputError(f"{path} lists {len(own)} centres for {count} orbitals. Correct it.")
    return np.array([line.numbers(3, line.text[1:]) for line in own])


def _settings(lines: list[Line], path: Path) -> _Settings:
    blocks: dict[str, list[Line]] = {}
    keys: dict[str, tuple[Line, str]] = {}
    inside = None
    for line in lines:
        name, rest = [*re.split(r"[\s=:]+", line.text.lower(), maxsplit=1), ""][:2]
        if name in ("begin", "end"):
            inside = rest if name == "begin" else None
            blocks.setdefault(rest, [])
        elif inside:
            blocks[inside].append(line)
        else:
            keys[name] = line, rest
    if inside or not (rows := blocks.pop("unit_cell_cart", [])):
        raise cut_short(path, f"the end of {inside}" if inside else "the block unit_cell_cart")
    unit = rows.pop(0).text.lower() if rows[0].text.isalpha() else "ang"
    vectors = np.array([line.numbers(3) for line in rows])
    if len(rows) != 3 or np.linalg.matrix_rank(vectors) < 3 or not unit.startswith(("ang", "bohr")):
        raise InputError(
            f"In {path}, unit_cell_cart needs three vectors in ang or bohr. Correct it."
        )
    orbitals = keys.pop("num_wann", None)
    return _Settings(
        vectors * (BOHR if unit.startswith("bohr") else 1),
        orbitals[0].integers(1, orbitals[1])[0] if orbitals else None,
        keys.pop("spinors", (None, "f"))[1].lstrip(".").startswith("t"),
        [*keys, *blocks],
    )
