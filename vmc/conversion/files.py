"""`vmc.convert`: tell which program wrote a file, convert it, and check the result."""

import os
from pathlib import Path
from typing import Annotated

from vmc.config.hamiltonian import build_hamiltonian
from vmc.conversion.converted import Converted
from vmc.conversion.reading import read_lines
from vmc.conversion.stdface import from_stdface
from vmc.conversion.tb2j import from_tb2j, is_tb2j
from vmc.conversion.wannier import from_wannier, is_wannier
from vmc.lattices.lattice import Extent
from vmc.operators.hamiltonian import SiteSpins
from vmc.operators.particles.hamiltonian import Electrons
from vmc.storage.folder import write_atomically
from vmc.support.checks import Positive, Real, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, without_none

File = Annotated[str | os.PathLike[str], "a path"]


def convert(
    file: File,
    out: File | None = None,
    *,
    extent: Extent | None = None,
    spin: SiteSpins | None = None,
    cutoff: float | None = None,
    electrons: Electrons | None = None,
    U: float | None = None,
    win: File | None = None,
) -> Converted:
    """Write a config from another program's input.

    It returns the `config` as tables, and the `conventions` that were applied.

    file: a Standard-mode input of mVMC or HPhi, TB2J's exchange.out, or Wannier90's _hr.dat.
    out: the config to write. Nothing is written over.
    extent: for TB2J and Wannier90, the cells of the cluster along the first one, two or three axes.
    spin: for TB2J, that of all magnetic atoms, or of each in the cell.
    cutoff: for those two, the longest distance to keep, in Å. By default all are kept.
    electrons: for Wannier90, their number on the cluster, or [up, down], or "any".
    U: for Wannier90, the repulsion within each orbital, in eV.
    win: for Wannier90, the file that holds the cell. By default it lies beside `file`.
    """
    options: Table = {
        "extent": validate("extent", extent, Extent | None),
        "spin": validate("spin", spin, SiteSpins | None),
        "cutoff": validate("cutoff", cutoff, Positive | None),
        "electrons": validate("electrons", electrons, Electrons | None),
        "U": validate("U", U, Real | None),
        "win": win and Path(win),
    }
    if not (lines := read_lines(path := Path(file))):
        raise InputError(f"{path} is empty. Name a file that holds a model.")
    read, names = from_stdface, list[str]()
    if is_tb2j(lines):
        read, names = from_tb2j, ["extent", "spin", "cutoff"]  # type: ignore[assignment]
    elif is_wannier(lines) or path.name.lower().endswith("_hr.dat"):
        read, names = from_wannier, ["extent", "electrons", "U", "cutoff", "win"]  # type: ignore[assignment]
    if strays := without_none(options).keys() - names:
        raise InputError(f"{min(strays)} has no meaning for the format of {path}. Leave it out.")
    converted = read(lines, **{name: options[name] for name in names})
    try:
        build_hamiltonian(converted.config)
    except InputError as error:
        raise InputError(f"The model of {path} is refused: {error}") from None
    if out is not None:
        _write(Path(out), converted.text().encode())
    return converted


def _write(path: Path, text: bytes) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes() == text):
        raise InputError(f"{path} exists, and nothing is written over. Choose another name.")
    write_atomically(path, text)
