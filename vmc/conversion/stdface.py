"""The Standard-mode input of mVMC and HPhi."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vmc.conversion.converted import AXES, Converted, between, coupling_of, tidy
from vmc.conversion.reading import Line
from vmc.conversion.stdface_keys import Keys
from vmc.conversion.stdface_lattices import FCC, GEOMETRIES, LADDER, Geometry, ladder
from vmc.lattices.lattice import check_site_count
from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.support.tables import Table, without_none

SPIN, HUBBARD, KONDO, SPINLESS = "spin", "hubbard", "kondo", "spinlessfermion"
MODELS = {name: name for name in (SPIN, HUBBARD, KONDO, SPINLESS)}
MODELS |= {"fermionhubbard": HUBBARD, "kondolattice": KONDO}
# Each also has a grand-canonical form, which fixes no number.
OPEN_MODELS = {name + "gc": model for name, model in MODELS.items()}
OPEN_MODELS |= {"spingccma": SPIN, "spingcboost": SPIN}
MOST_LOCAL_LAYERS = 7
FIELDS = {"Gamma": "Sx", "Gamma_y": "Sy", "h": "Sz"}
# The ending of a key of the exchange, and the operators that it multiplies.
COMPONENTS = {"": "S.S"} | {a + b * (a != b): f"S{a} S{b}" for a in AXES for b in AXES}
FORMULAS = {
    SPIN: "H = Σ Sᵢ·J·Sⱼ + D Σ (Sᶻ)² − Σ (h Sᶻ + Γ Sˣ + Γy Sʸ), with spin matrices.",
    HUBBARD: "H = −Σ (t c†ⱼcᵢ + h.c.) + U Σ n↑n↓ + Σ V nᵢnⱼ − Σ (μ n + h Sᶻ + Γ Sˣ + Γy Sʸ).",
    SPINLESS: "H = −Σ (t c†ⱼcᵢ + h.c.) + Σ V nᵢnⱼ − μ Σ n.",
}
FORMULAS[KONDO] = FORMULAS[HUBBARD][:-1] + " + Σ sᵢ·J·Sᵢ. The local spins are in layer 1."


def from_stdface(lines: list[Line]) -> Converted:
    keys = Keys(lines)
    known = MODELS | OPEN_MODELS
    name, shape = pick("model =", keys.text("model"), known), keys.text("lattice")
    if shape == "wannier90":
        raise InputError(
            'lattice = "wannier90" takes its model from further files, which are not read here. '
            "Convert its _hr.dat instead."
        )
    shape = pick("lattice =", shape.removesuffix("lattice"), [*GEOMETRIES, LADDER])
    model = _Model(keys, known[name], shape)
    hamiltonian = model.numbers(is_open=name in OPEN_MODELS)
    terms = [*model.on_sites(), *model.on_bonds()]
    terms += model.joining_local_spins()
    keys.check_all_are_used(f"the model {name} on the lattice {shape}")
    if not terms:
        raise InputError("The file gives no coupling. Add one, or get the whole file.")
    hamiltonian |= model.parameters | {"terms": terms}
    if model.kind == KONDO:
        hamiltonian["constraints"] = [
            {"operators": "n", "layer": layer, "equals": 1} for layer in model.local_layers
        ]
    said = [
        f"Read as the Standard mode of mVMC and HPhi. {FORMULAS[model.kind]}",
        "Every joining of two sites counts, and so does that of a site to its own image.",
        *model.said,
    ]
    if keys.of_solvers:
        said.append(f"Left out, as keys of their solvers: {', '.join(keys.of_solvers)}.")
    return Converted({"lattice": model.lattice, "hamiltonian": hamiltonian}, said)


class _Model:
    """parameters: the file's couplings, under names that a formula can use."""

    def __init__(self, keys: Keys, kind: str, shape: str) -> None:
        self.keys, self.kind, self.said, self.parameters = keys, kind, list[str](), Table()
        if shape == LADDER:
            self.geometry = ladder(self._size("W"))
        else:
            self.geometry = GEOMETRIES[shape]
        self._axes = 1 if shape in (LADDER, "chain") else len(self.geometry.vectors)
        periods = self._periods()
        self._sites = round(abs(np.linalg.det(periods))) * len(self.geometry.basis)
        is_straight = (periods == abs(np.diag(np.diag(periods)))).all()
        extent = np.diag(periods) if is_straight else periods
        self.lattice = self._cell(self.geometry) | {"extent": extent.tolist(), "double_bonds": True}
        twice_spin = keys.whole("2S") if kind in (SPIN, KONDO) else None
        self._twice_spin = 1 if twice_spin is None else twice_spin
        if kind == KONDO and not 0 < self._twice_spin <= MOST_LOCAL_LAYERS:
            raise InputError(f"2S = {twice_spin} is not valid. Use 1 to {MOST_LOCAL_LAYERS}.")
        self.local_layers = range(1, 1 + self._twice_spin * (kind == KONDO))
        self.lattice |= self._twist() | ({"layers": 1 + self._twice_spin} if kind == KONDO else {})
        self._layer: Table = {"layer": 0} if kind == KONDO else {}

    def _size(self, name: str) -> int:
        if (size := self.keys.whole(name)) is None or size < 1:
            raise InputError(f"This lattice needs {name}, from 1. Add it, or get the whole file.")
        check_site_count(name, size, size)
        return size

    def _periods(self) -> np.ndarray:
        if self._axes == 1:
            return np.array([[self._size("L")]])
        names, letters = ["W", "L", "Height"][: self._axes], "WLH"[: self._axes]
        rows = [[f"a{k}{letter}" for letter in letters] for k in range(self._axes)]
        is_tilted = any(name in self.keys for row in rows for name in row)
        if is_tilted == any(name in self.keys for name in names):
            raise InputError(f"Give the size either by {' and '.join(names)}, or by a0W, a0L, ….")
        if not is_tilted:
            return np.diag([self._size(name) if name in self.keys else 1 for name in names])
        given = np.array([[self.keys.whole(name) for name in row] for row in rows], float)
        return np.where(np.isnan(given), np.eye(self._axes), given).astype(int)

    def _cell(self, geometry: Geometry) -> Table:
        """Its lengths change no energy, but they do change the wave vectors."""
        keys, usual = self.keys, np.array(geometry.vectors, float)
        letters = "WLH"[: max(len(usual), 2)]
        constant = keys.real("a") or 1.0
        lengths = np.array([keys.real(f"{letter}length") or constant for letter in letters])
        given = [[keys.real(letter + a) for a in AXES[: len(letters)]] for letter in letters]
        if self._axes == 1:
            vectors = usual
        else:
            scaled = usual * (lengths if len(usual) == 3 else lengths[:, None])
            vectors = np.where(np.isnan(np.array(given, float)), scaled, np.array(given, float))
        if geometry.kind and np.allclose(vectors, usual):
            return {"kind": geometry.kind}
        cell = {"kind": "unit_cell", "vectors": tidy(vectors[: self._axes])}
        return cell | ({"basis": tidy(geometry.basis @ vectors)} if geometry.basis[1:] else {})

    def _twist(self) -> Table:
        degrees = [self.keys.real(f"phase{axis}") or 0 for axis in range(self._axes)]
        if not any(degrees):
            return {}
        if self.kind == SPIN:
            self.said.append("The phases are left out, as those programs put none on spins.")
            return {}
        self.said.append("A phase is on the hop out across the boundary, so the twist is minus it.")
        return {"twist": [tidy(-math.radians(angle)) for angle in degrees]}

    def numbers(self, is_open: bool) -> Table:
        """The keys of [hamiltonian] that say what the sites hold."""
        keys = self.keys
        twice_sz = None if is_open or self.kind == SPINLESS else keys.whole("2Sz")
        if self.kind == SPIN:
            total_sz = None if twice_sz is None else twice_sz / 2
            return without_none({"spin": self._twice_spin / 2, "total_sz": total_sz})
        count = keys.whole("nelec" if "nelec" in keys else "ncond")
        key = "particles" if self.kind == SPINLESS else "electrons"
        if count is None:
            if not is_open:
                raise InputError("The key nelec is missing. Add it, or get the whole file.")
            self.said.append("No number is fixed, so the ground state is the lowest of all.")
            return {key: "any"}
        if self.kind == KONDO:
            self.said.append("Under [hamiltonian], electrons counts 2S for each local spin too.")
            count += self._sites * self._twice_spin
        if twice_sz is None:
            return {key: count}
        if (count + twice_sz) % 2 or abs(twice_sz) > count:
            raise InputError(f"2Sz = {twice_sz} is impossible for {count} spins ½. Correct it.")
        return {key: [(count + twice_sz) // 2, (count - twice_sz) // 2]}

    def _term(self, name: str, operators: str, sign: str = "", **where: Any) -> Iterator[Table]:
        """One, if the file has that key. A zero stays too, so that it can be swept."""
        parameter = name.replace("'", "p")
        if (value := self.keys.real(name)) is not None:  # Only the first bond finds it there.
            self.parameters[parameter] = value
        if parameter in self.parameters:
            yield {"operators": operators, "coupling": sign + parameter, **where}

    def on_sites(self) -> Iterator[Table]:
        everywhere: Table = {"sites": "all"}
        conducting = everywhere | self._layer
        if self.kind == KONDO and self.geometry is FCC:
            everywhere = conducting
            self.said.append("On this lattice those programs put no field on the local spins.")
        for name, symbol in FIELDS.items() if self.kind != SPINLESS else []:
            yield from self._term(name, symbol, "-", **everywhere)
        if self.kind == SPIN:
            yield from self._term("D", "Sz^2", **everywhere)
            return
        yield from self._term("mu", "n", "-", **conducting)
        if self.kind != SPINLESS:
            yield from self._term("U", "n_up*n_down", **conducting)
        for ending in self._components("J") if self.kind == KONDO else []:
            for layer in self.local_layers:
                yield from self._term(
                    "J" + ending, COMPONENTS[ending], sites="all", layer=[0, layer]
                )

    def joining_local_spins(self) -> Iterator[Table]:
        """A local spin is 2S spins ½. No other term changes their sum, which this makes largest.

        It adds nothing to that sum's energy, and more to a smaller one's than H could gain there.
        """
        if len(self.local_layers) < 2:
            return
        own = (abs(x) * (3 if k == "J" else 1) for k, x in self.parameters.items() if k[0] in "JGh")
        self.parameters["hund"] = tidy(self._twice_spin / 2 * sum(own)) or 1.0
        self.said.append(
            "Each local spin is 2S spins ½, in layers from 1, which the coupling hund joins. That "
            "changes no energy of theirs. Raise it with J or the fields, or for excited states."
        )
        for pair in itertools.combinations(self.local_layers, 2):
            for operators, coupling in (("S.S", "-hund"), ("n n", "hund / 4")):
                yield {"operators": operators, "coupling": coupling, "layer": list(pair)}

    def _components(self, name: str) -> list[str]:
        """The endings with which the file has this exchange."""
        found = [ending for ending in COMPONENTS if name + ending in self.keys]
        if "" in found and len(found) > 1:
            raise InputError(f"{name} and {name}{found[1]} are both given. Keep one.")
        return found

    def on_bonds(self) -> Iterator[Table]:
        geometry, members = self.geometry, len(self.geometry.basis)
        labels = [*geometry.bonds, *geometry.common.values()]
        if self.kind == SPIN:
            given: Table = {"J" + x: self._components("J" + x) for x in labels}
        else:
            given = {"V" + x: "V" + x in self.keys for x in labels}
            hops = {"t" + x: self.keys.complex("t" + x) for x in dict.fromkeys(labels)}
            given |= {name: value is not None for name, value in hops.items()}

        def named(letter: str, label: str) -> str:
            own, common = letter + label, letter + geometry.common[label]
            if own != common and given[own] and given[common]:
                raise InputError(f"{common} and {own} are both given. Keep one.")
            return own if given[own] else common

        for label, bonds in geometry.bonds.items():
            for where in (between(*bond, members) | self._layer for bond in bonds):
                if self.kind == SPIN:
                    for ending in given[name := named("J", label)]:
                        yield from self._term(name + ending, COMPONENTS[ending], **where)
                    continue
                if (hop := hops[name := named("t", label)]) is not None:
                    coupling = self._hop(name.replace("'", "p"), hop)
                    yield {
                        "operators": "cdag c",
                        "coupling": coupling,
                        **where,
                        "add_conjugate": True,
                    }
                yield from self._term(named("V", label), "n n", **where)

    def _hop(self, name: str, value: complex) -> Any:
        """The coupling of c†ᵢcⱼ, which is the conjugate of that of c†ⱼcᵢ."""
        if value.imag:
            return coupling_of(-value.conjugate())
        self.parameters[name] = value.real
        return "-" + name
