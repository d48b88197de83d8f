"""TB2J's exchange.out.

Its energy is −Σ [J eᵢ·eⱼ + D·(eᵢ × eⱼ) + eᵢ·J_ani·eⱼ] in meV, over both orders of each pair, for
unit vectors e. A spin S stands for S·e.
"""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from vmc.conversion.converted import (
    AXES,
    Converted,
    between,
    cluster,
    exchange_terms,
    on_member,
    tidy,
)
from vmc.conversion.reading import Line, cut_short
from vmc.support.errors import InputError

# By the words that their headings start with, in lower case.
SECTIONS = ("information", "cell", "atoms", "single ion", "orbitals used", "exchange:")
PAIR = re.compile(r"(\S+)\s+(\S+)\s*\(([^)]*)\)\s*(\S+)\s*\(([^)]*)\)\s*(\S+)")
ENTRY = re.compile(r"(?:\[\w+!\]\s*)?([^:\[\]]+)(?:\[.*\])?:(.*)")
ISOTROPIC, DM, ANISOTROPIC = "j_iso", "dmi", "j_ani"
# Entries that repeat those in other forms, or that are no bilinear exchange.
LEFT_OUT = re.compile(
    r"j_iso\(bruno\)|jprime|d2?j/dx2?|dmi2.*|dmi_njt|jani_njt|combined j tensor.*"
    r"|orbital contributions.*|isotropic j|dmi [xyz]|jani [xyz]{2}"
)
# In ångström. The file rounds its lengths to three decimals.
SLACK = 2e-3


@dataclasses.dataclass
class _Pair:
    """entries: the numbers under each label."""

    line: Line
    first: str
    second: str
    cells: tuple[int, ...]
    vector: list[float]
    distance: float
    entries: dict[str, list[float]]

    @property
    def tensor(self) -> np.ndarray:
        x, y, z = self.entries.get(DM, [0, 0, 0])
        rest = np.reshape(self.entries.get(ANISOTROPIC, np.zeros(9)), (3, 3))
        return self.entries[ISOTROPIC][0] * np.eye(3) + [[0, z, -y], [-z, 0, x], [y, -x, 0]] + rest


def is_tb2j(lines: list[Line]) -> bool:
    return any(re.match(r"(?i)cell \(angstrom|information:", line.text) for line in lines)


def from_tb2j(lines: list[Line], extent: Any, spin: Any, cutoff: float | None) -> Converted:
    path, sections = lines[0].path, _sections(lines)
    if missing := [name for name in ("cell", "atoms", "exchange:") if not sections[name]]:
        raise cut_short(path, f"the section {missing[0].title()}")
    if len(sections["cell"]) != 3:
        raise sections["cell"][-1].error("expected three cell vectors. Correct the section.")
    vectors = np.array([line.numbers(3) for line in sections["cell"]])
    if np.linalg.matrix_rank(vectors) < 3:
        raise sections["cell"][0].error("these vectors span no cell. Correct them.")
    atoms, (pairs, left_out) = _atoms(sections["atoms"]), _pairs(sections["exchange:"])
    _check_whole(path, pairs, atoms, vectors)
    names = [name for name in atoms if any(pair.first == name for pair in pairs)]
    spins = _spins(spin, names)
    lattice, axes, said = cluster(vectors, np.array([atoms[name] for name in names]), extent)

    near = [pair for pair in pairs if cutoff is None or pair.distance <= cutoff + SLACK / 2]
    kept = [pair for pair in near if not any(pair.cells[axes:])]
    tensors: dict[tuple, np.ndarray] = defaultdict(lambda: np.zeros((3, 3)))
    for pair in kept:
        i, j, cells = names.index(pair.first), names.index(pair.second), pair.cells[:axes]
        tensor, back = -pair.tensor / (spins[i] * spins[j]), tuple(-x for x in cells)
        is_forward = (j, cells) > (i, back)
        tensors[(i, j, cells) if is_forward else (j, i, back)] += tensor if is_forward else tensor.T
    terms = [
        {"operators": operators, "coupling": coupling, **between(i, j, cells, len(names))}
        for (i, j, cells), tensor in tensors.items()
        for operators, coupling in exchange_terms(tensor)
    ]
    if not terms:
        nearest = min(pair.distance for pair in pairs)
        raise InputError(f"No exchange is kept. The nearest pair is {nearest:g} Å apart.")
    terms += _single_ion_terms(sections["single ion"], names, spins)

    listed = ", ".join(
        f"{name.title()} with S = {x:g}" for name, x in zip(names, spins, strict=True)
    )
    said = [
        "Read as TB2J's exchange.out, with E = −Σ [J eᵢ·eⱼ + D·(eᵢ × eⱼ) + eᵢ·J_ani·eⱼ] over "
        "both orders of each pair, for unit vectors e. Positive J is ferromagnetic.",
        "So each coupling here is minus the sum of both orders, over SᵢSⱼ. Energies are in meV, "
        "and lengths in Å.",
        *["A single-ion anisotropy is −k1 (e·k1dir)², or −e·A·e."] * bool(sections["single ion"]),
        f"The sites of a cell are {listed}.",
        f"Of {len(pairs):,} listed pairs, {len(pairs) - len(near):,} lie past the cutoff, and "
        f"{len(near) - len(kept):,} more reach along an axis that extent does not have.",
        *said,
        *([f"Left out of each pair: {', '.join(left_out)}."] if left_out else []),
    ]
    hamiltonian = {"spin": spins[0] if len(set(spins)) == 1 else spins, "terms": terms}
    return Converted({"lattice": lattice, "hamiltonian": hamiltonian}, said)


def _sections(lines: list[Line]) -> dict[str, list[Line]]:
    """A heading follows a rule of = signs, or of dashes for the anisotropy."""
    found, name, rule = defaultdict(list), None, "="
    for line in lines:
        text = line.text.lower()
        if set(text) in ({"="}, {"-"}):
            rule = text[0]
            continue
        if rule == "=" or text.startswith("single ion"):
            if not (name := next(filter(text.startswith, SECTIONS), None)):
                raise line.error("this section is unknown. Remove it, if it is no part of H.")
        else:
            found[name].append(line)
        rule = ""
    return found  # type: ignore[return-value]


def _atoms(lines: list[Line]) -> dict[str, np.ndarray]:
    found = {}
    for line in lines:
        if not re.match(r"(?i)\(note|atom[ _]number|total", line.text):
            name, rest = [*line.text.split(None, 1), ""][:2]
            if len(numbers := line.numbers(None, rest)) < 3:
                raise line.error("expected an atom and its position. Correct the line.")
            found[name.lower()] = np.array(numbers[:3])
    return found


def _pairs(lines: list[Line]) -> tuple[list[_Pair], list[str]]:
    """With the labels that are left out."""
    pairs, left_out, values = list[_Pair](), dict[str, None](), None
    for line in lines:
        text = line.text.lower()
        if re.match(r"i\s+j\s+r\b", text):
            continue
        if parts := PAIR.fullmatch(text):
            first, second, cells, isotropic, vector, distance = parts.groups()
            place = tuple(line.integers(3, cells)), line.numbers(3, vector)
            entries = {ISOTROPIC: line.numbers(1, isotropic)}
            pairs.append(_Pair(line, first, second, *place, line.numbers(1, distance)[0], entries))
            values = None
        elif pairs and (parts := ENTRY.fullmatch(text)):
            label, rest = parts[1].strip(), parts[2]
            if label in (ISOTROPIC, DM, ANISOTROPIC):
                values = pairs[-1].entries[label] = line.numbers(None, rest) if rest else []
                # J_iso is in the pair's own line too, so this alone shows that its entry is there.
                pairs[-1].entries["has " + label] = []
            elif LEFT_OUT.fullmatch(label):
                values, left_out[label + " and the biquadratic B" * (label == "jprime")] = [], None
            else:
                raise line.error(f"the entry {label} is unknown. Remove it, if it is no part of H.")
        elif values is not None and re.fullmatch(r"[\d\s.e+\-\[\]]+", text):
            values += line.numbers()
        else:
            raise line.error("this is no pair and none of its entries. Get the whole file.")
    return pairs, list(left_out)


def _check_whole(
    path: Path, pairs: list[_Pair], atoms: dict[str, np.ndarray], vectors: np.ndarray
) -> None:
    if not pairs:
        raise cut_short(path, "the pairs of its exchange")
    sizes = {label: len(values) for label, values in pairs[0].entries.items()}
    sizes |= {k: n for k, n in {ISOTROPIC: 1, DM: 3, ANISOTROPIC: 9}.items() if k in sizes}
    seen: set[tuple] = set()
    for pair in pairs:
        if {label: len(values) for label, values in pair.entries.items()} != sizes:
            raise pair.line.error("its entries are not whole. Get the whole file.")
        if not {pair.first, pair.second} <= atoms.keys():
            raise pair.line.error("it names an atom that is not listed. Correct the line.")
        vector = atoms[pair.second] + pair.cells @ vectors - atoms[pair.first]
        if abs(vector - pair.vector).max() > SLACK * (2 + np.abs(pair.cells).sum()):
            raise pair.line.error("its vector does not fit the cell and the atoms. Correct those.")
        if (key := (pair.first, pair.second, pair.cells)) in seen:
            raise pair.line.error("this pair is listed twice. Keep one.")
        seen.add(key)
    for pair in pairs:
        if (pair.second, pair.first, tuple(-x for x in pair.cells)) not in seen:
            raise cut_short(path, f"the other order of the pair in line {pair.line.number}")


def _spins(spin: Any, names: list[str]) -> list[float]:
    spins = np.atleast_1d(spin if spin is not None else []).tolist()
    if len(spins) not in (1, len(names)):
        raise InputError(
            "The file is for unit vectors, and holds no spin. Give spin, such as 1.5, or one for "
            f"each of {', '.join(map(str.title, names))}."
        )
    return spins * (len(names) // len(spins))


def _single_ion_terms(lines: list[Line], names: list[str], spins: list[float]) -> list[dict]:
    """The energy of each atom is −k1 (e·k1dir)², or −e·A·e with a row of A on each line."""
    terms, rest_of = [], iter(lines)
    for line in rest_of:
        if re.match(r"(?i)\(k1|atom[ _]number|a_[yz]x", line.text):
            continue
        name, rest = [*line.text.lower().split(None, 1), ""][:2]
        if len(first := line.numbers(None, rest)) == 3:
            tensor = np.array([first, *(next(rest_of, line).numbers(3) for _ in range(2))])
        else:
            strength, *axis = line.numbers(4, rest)
            tensor = strength * np.outer(axis, axis)
        if name not in names:
            raise line.error("this atom has no exchange. Remove the line.")
        member = names.index(name)
        tensor = -(tensor + tensor.T) / 2 / spins[member] ** 2
        for j, k in np.argwhere(np.triu(tensor)).tolist():
            a, b = AXES[j], AXES[k]
            operators = f"S{a}^2" if j == k else f"S{a}*S{b} + S{b}*S{a}"
            where = on_member(member, len(names))
            terms.append({"operators": operators, "coupling": tidy(tensor[j, k]), **where})
    return terms
