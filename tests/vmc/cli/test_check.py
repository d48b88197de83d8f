"""What `vmc check` shows, and what it refuses before any costly work."""

import pytest

import vmc
from vmc.families.fermions import orbitals

SQUARE = '[lattice]\nkind = "square"\nextent = [{0}, {0}]\n[hamiltonian]\n'


def test_a_coupling_in_time_is_shown_at_stated_times(command):
    config = """
        lattice = {kind = "chain", extent = 4}
        hamiltonian = {model = "ising", h = "1.5 + 0.1 * t"}
        evolution = {start = "+x", time = 1}
    """
    lines = command("check", config).stdout.splitlines()
    assert "terms at t = 0: 8" in lines
    assert "  4 × X, with couplings -1.5" in lines
    drive = lines.index("h is 1.5 at t = 0 and 1.6 at t = 1. It multiplies:")
    assert lines[drive + 1] == "  4 × X, with couplings -1"


def test_a_shell_that_no_term_uses_may_be_joined_twice(command):
    config = 'lattice = {kind = "chain", extent = 4}\nhamiltonian = {model = "ising", h = 1}'
    run = command("check", config)
    assert "shell 2: 2 bonds of length 2, or others with double_bonds = true" in run.stdout
    assert "warning" not in run.stderr


@pytest.mark.parametrize("ansatz", ["", '[ansatz]\nkind = "slater"'])
def test_too_many_sites_for_a_determinant_are_refused_before_any_mean_field(
    ansatz, command, monkeypatch
):
    monkeypatch.delattr(orbitals, "hartree_fock")
    config = SQUARE.format(34) + f'model = "hubbard"\nU = 4\nelectrons = [578, 578]\n{ansatz}'
    run = command("check", config)
    assert run.exit_code == 2
    assert "1,156 sites are past the limit of 1,024" in run.stderr


def test_the_translations_of_h_are_found_from_a_few(monkeypatch):
    hamiltonian, asked = vmc.models.shastry_sutherland(vmc.lattices.square(12), J=1), []
    changed_by = hamiltonian.changed_by

    def counting(*arguments, **keys):
        asked.append(found := changed_by(*arguments, **keys))
        return found

    monkeypatch.setattr(hamiltonian, "changed_by", counting)
    assert hamiltonian.repeat.tolist() == [[2, 0], [0, 2]]
    assert asked.count(None) == 2
