"""Kinds of Hamiltonian that several families must agree on, to share them out among themselves."""

from vmc.exact.diagonalization import is_quick
from vmc.exact.product_states import is_near_classical
from vmc.families import cells
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.signs import choose_signs


def why_an_rbm_is_enough(hamiltonian: LatticeHamiltonian, or_classical: bool = True) -> str | None:
    """The other families of spins and bosons leave these cases to it."""
    if is_quick(hamiltonian):
        return "the system is small"
    if not len(hamiltonian.elements.moves):
        return "H moves no spins"
    is_classical = or_classical and is_near_classical(hamiltonian)
    return "the state is nearly classical" if is_classical else None


def is_for_a_local_network(hamiltonian: LatticeHamiltonian) -> bool:
    """With no sign problem and a conserved number, that ends lower than any RBM.

    Spins ½ whose cells are all alike are the exception: an RBM's filters do better there.
    """
    space, crystal = hamiltonian.space, hamiltonian.crystal
    is_conserved = space.numbers if space.has_particles else hamiltonian.conserves_sz
    has_kernel = not (space.is_constrained or isinstance(space.spin, tuple))
    if not (is_conserved and has_kernel) or why_an_rbm_is_enough(hamiltonian):
        return False
    is_torus = crystal and crystal.periodic.all() and cells.own_cell(hamiltonian)
    is_spin_half = space.levels == 2 and not space.has_particles
    is_exception = is_spin_half and (is_torus or cells.is_uniform(hamiltonian))
    return not is_exception and choose_signs(hamiltonian, "auto").positive
