"""The built-in states of fermions by name. A function's keywords are its keys under [ansatz]."""

from typing import Annotated, Any, Literal, cast

import numpy as np
from pydantic import Field

from ansatz.networks.determinants.jastrow import TERMS, OccupationJastrow
from ansatz.networks.determinants.states import Determinant
from ansatz.networks.encoding import Table
from vmc.operators.particles.hamiltonian import ParticleHamiltonian, of_fermions
from vmc.operators.signs import Signs
from vmc.presets import cells
from vmc.presets.cells import Cell
from vmc.presets.fermions.rows import Rows
from vmc.presets.fermions.stencils import stencil_for
from vmc.support.checks import NUMBER, Count, DType, checked, pick
from vmc.support.errors import InputError

Start = Literal["mean_field", "random"]
Hidden = Annotated[int, Field(ge=0, le=1024), NUMBER, "a number of hidden units, from 0 to 1024"]
Terms = Annotated[list[str], Field(min_length=1), f"a list of any of {', '.join(TERMS)}"]
MOST_SITES, USUAL_REACH = 1024, 2


def check_size(hamiltonian: ParticleHamiltonian) -> None:
    if hamiltonian.n_sites > MOST_SITES:
        raise InputError(
            f"{hamiltonian.n_sites:,} sites are past the limit of {MOST_SITES:,} for a "
            "determinant. Use a smaller lattice."
        )


def _site_translations(hamiltonian: ParticleHamiltonian, cell: Any) -> Any:
    return Rows(cells.translations(hamiltonian.site_crystal, cell))


def antiperiodic_axes(hamiltonian: ParticleHamiltonian) -> np.ndarray | None:
    """Whether each axis is, or None if any has another twist."""
    twist = hamiltonian.lattice.twist if hamiltonian.lattice else None
    if twist is None:
        return np.zeros(1, bool)
    return None if abs(np.sin(twist)).max() > 1e-12 else np.cos(twist) < 0


def _determinant(
    hamiltonian: ParticleHamiltonian, cell: Any, dtype: Any, hidden: int, reach: int, **fields: Any
) -> Determinant:
    space, antiperiodic = hamiltonian.space, antiperiodic_axes(hamiltonian)
    if not space.numbers:
        raise InputError(
            "A determinant has a fixed number of particles. Fix it, or use kind = 'rbm'."
        )
    if reach != USUAL_REACH and not hidden:
        raise InputError("reach is that of the backflow, and there is none. Set backflow = 32.")
    check_size(hamiltonian)
    if len(_site_translations(hamiltonian, cell)) == 1:  # The cell is the whole cluster.
        cell = None
    if cell is not None and antiperiodic is None:
        raise InputError("cell needs periodic or antiperiodic boundaries. Remove it.")
    needs_phases = hamiltonian.is_complex or antiperiodic is None
    if needs_phases and dtype and not dtype.startswith("complex"):
        raise InputError(f"dtype = '{dtype}' cannot hold the phases of this H. Use 'complex64'.")
    is_signed = cell is not None and np.any(antiperiodic)
    signs = cells.boundary_signs(
        hamiltonian.site_crystal, cell, antiperiodic if is_signed else False
    )
    model = Determinant(
        hamiltonian.n_sites,
        space.modes_per_site,
        translations=_site_translations(hamiltonian, cell),
        boundary_signs=cast(Table, Rows(signs)),
        dtype=dtype or ("complex64" if needs_phases else "float32"),
        hidden=hidden,
        stencil=stencil_for(hamiltonian, reach) if hidden else None,
        **fields,
    )
    if not model.orbital_count:
        raise InputError(f"{space} leave a determinant no orbitals. Use kind = 'jastrow'.")
    return model


@checked
def slater(
    hamiltonian: ParticleHamiltonian,
    signs: Signs,
    *,
    cell: Cell | None = None,
    dtype: DType | None = None,
    mixes_spins: bool = False,
    backflow: Hidden = 0,
    reach: Count = USUAL_REACH,
    start: Start = "mean_field",
) -> Determinant:
    """A Slater determinant of the occupied modes' orbitals.

    cell: the state repeats over this many cells along each axis. By default it is chosen from the
        mean field. The whole cluster leaves every orbital free.
    dtype: of the parameters. By default they are complex only for a complex H.
    mixes_spins: whether an orbital may hold both spins.
    backflow: the hidden units of the backflow on each site. The default model has 32.
    reach: the distance shells that the backflow sees.
    start: "mean_field" for Hartree–Fock or BCS, or "random".
    """
    numbers = hamiltonian.space.numbers
    numbers = (sum(numbers),) if mixes_spins else numbers
    return _determinant(hamiltonian, cell, dtype, backflow, reach, numbers=numbers)


@checked
def bcs(
    hamiltonian: ParticleHamiltonian,
    signs: Signs,
    *,
    cell: Cell | None = None,
    dtype: DType | None = None,
    backflow: Hidden = 0,
    reach: Count = USUAL_REACH,
    start: Start = "mean_field",
) -> Determinant:
    """A product of pairs, each with one spin up and one down."""
    numbers = hamiltonian.space.numbers
    if len(numbers) != 2:
        raise InputError("kind = 'bcs' needs electrons = [up, down]. Use kind = 'slater'.")
    return _determinant(hamiltonian, cell, dtype, backflow, reach, numbers=numbers, is_paired=True)


@checked
def jastrow(
    hamiltonian: ParticleHamiltonian,
    signs: Signs,
    *,
    terms: Terms | None = None,
    cell: Cell | None = None,
    dtype: DType = "float32",
) -> OccupationJastrow:
    """A Jastrow factor of the occupations.

    terms: any of "gutzwiller", "density", "spin" and "doublon_holon". By default all that apply.
    cell: the weights repeat over this many cells along each axis.
    dtype: of the weights.
    """
    space = hamiltonian.space
    possible = ["density"]
    if space.modes_per_site == 2:
        possible = list(TERMS) if len(space.site_states) == 4 else ["density", "spin"]
    chosen = {pick("terms: the term", name, possible) for name in terms or possible}
    return OccupationJastrow(
        hamiltonian.n_sites,
        space.modes_per_site,
        tuple(name for name in possible if name in chosen),
        _site_translations(hamiltonian, cell),
        dtype,
    )


DETERMINANT_KINDS = ("slater", "bcs")


def has_determinants(hamiltonian: Any) -> bool:
    """Whether it is of fermions, in a fixed number that is not zero."""
    return of_fermions(hamiltonian) is not None and sum(hamiltonian.space.numbers) > 0
