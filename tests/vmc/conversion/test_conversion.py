"""Other programs' files, written here from known models, against those models' own energies."""

import itertools
import tomllib

import numpy as np
import pytest
from commands import cli
from oracles import embed

import vmc
from vmc.config.hamiltonian import build_hamiltonian
from vmc.conversion import reading

pytestmark = pytest.mark.usefixtures("x64")
CELL = np.array([[3.0, 0, 0], [0.5, 4, 0], [0, 0, 9]])
ATOMS = {"Fe1": [0, 0, 0], "Fe2": [1.2, 1.5, 0.3], "O1": [2, 2, 2]}
HUBBARD = 'model = "Hubbard"\nlattice = "chain"\nL = 2\nt = 1.0\nU = 4.0\nnelec = 2\n2Sz = 0\n'


def saved(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def hamiltonian_of(file, **options):
    """By way of the text of its config."""
    return build_hamiltonian(tomllib.loads(vmc.convert(file, **options).text())).hamiltonian


def lowest(file, **options):
    return vmc.diagonalize(hamiltonian_of(file, **options)).energy


def exchange_pairs():
    """(first, second, cells): J, D and the symmetric anisotropy, for both orders of each pair."""
    rng, pairs = np.random.default_rng(0), {}
    for i, j, cells in [
        ("Fe1", "Fe2", (0, 0, 0)),
        ("Fe2", "Fe1", (1, 0, 0)),
        ("Fe1", "Fe1", (1, 0, 0)),
        ("Fe2", "Fe2", (0, 1, 0)),
    ]:
        J, D, A = (rng.normal(size=shape).round(3) for shape in ((), 3, (3, 3)))
        pairs[i, j, cells] = J, D, A + A.T
        pairs[j, i, tuple(-x for x in cells)] = J, -D, A + A.T
    return pairs


def tb2j_text(pairs):
    rule, dashes = "=" * 40, "-" * 40
    lines = [rule, "Information: ", "Made for a test", rule, "Cell (Angstrom):"]
    lines += [" ".join(map(str, row)) for row in CELL]
    lines += [rule, "Atoms:  ", "Atom_number x y z w_charge w_magmom"]
    lines += [f"{name} {x} {y} {z} 6.0 3.0" for name, (x, y, z) in ATOMS.items()]
    lines += ["Total 18.0 9.0", rule, "Exchange: ", "i j R J_iso(meV) vector distance(A)"]
    for (i, j, cells), (J, D, A) in pairs.items():
        vector = (ATOMS[j] + cells @ CELL - ATOMS[i]).round(3)
        place = f"{tuple(vector.tolist())} {np.linalg.norm(vector):.3f}"
        lines += [dashes, f"{i} {j} {cells} {J} {place}", f"J_iso: {J}"]
        lines += [f"[Testing!] DMI: ({D[0]} {D[1]} {D[2]})", "[Testing!]J_ani:", str(A)]
    return "\n".join([*lines, ""])


def hops():
    """H(R) of two orbitals, and the degeneracy of R."""
    rng, found = np.random.default_rng(1), {}
    for cells, degeneracy in {(0, 0, 0): 1, (1, 0, 0): 1, (0, 1, 0): 2, (2, -1, 0): 3}.items():
        block = (rng.normal(size=(2, 2)) + 1j * rng.normal(size=(2, 2))).round(4)
        block = block if any(cells) else block + block.conj().T
        found[cells] = block, degeneracy
        found[tuple(-x for x in cells)] = block.conj().T, degeneracy
    return found


def wannier_text():
    lines = ["written for a test", "2", str(len(hops()))]
    lines.append(" ".join(str(degeneracy) for _, degeneracy in hops().values()))
    for (x, y, z), (block, _) in hops().items():
        for n, m in itertools.product(range(2), repeat=2):
            value = block[m, n]
            lines.append(f"{x} {y} {z} {m + 1} {n + 1} {value.real:.6f} {value.imag:.6f}")
    return "\n".join([*lines, ""])


ROWS = "\n".join(" ".join(map(str, row)) for row in CELL)
WIN = f"num_wann = 2\nnum_iter : 50\nbegin unit_cell_cart\nang\n{ROWS}\nend unit_cell_cart\n"
FORMATS = {
    "stan.in": (HUBBARD, {}),
    "exchange.out": (tb2j_text(exchange_pairs()), {"extent": [2, 1], "spin": 1}),
    "model_hr.dat": (wannier_text(), {"extent": [2, 2], "electrons": [2, 1]}),
}


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path, "model.win", WIN)
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "energy"),
    [
        # Both ways round a ring of two count, so its hop is 2t.
        (HUBBARD, 2 - np.sqrt(4 + 16)),
        ("model=Spin\nlattice=chain\nL=4\nJ=1\n2Sz=0", -2),
        ("model=Spin\nlattice=chain\nL=2\nJ=1\n2S=2\n2Sz=0", -4),
        ("model=Spin\nlattice=chain\nL=6\nJ=1\nJ'=0.5\n2Sz=0", -6 * 3 / 8),
        ("model=SpinGC\nlattice=square\nW=2\nL=3\nJ=-1\nh=0.5", -12 / 4 - 6 / 4),
        # A site meets its own image: S·S = 3/4 on each, beside a ring of 4.
        ("model=Spin\nlattice=square\nW=1\nL=4\nJ=1\n2Sz=0", -2 + 4 * 3 / 4),
        ("model=SpinlessFermion\nlattice=chain\nL=4\nt=1\nnelec=2\nphase0=180", -2 * np.sqrt(2)),
        ("model=Kondo\nlattice=chain\nL=3\nJ=2\nnelec=3\n2Sz=0", -3 * 2 * 3 / 4),
        ("model=Kondo\nlattice=chain\nL=2\nJ=2\n2S=2\nnelec=2\n2Sz=0", 2 * -2),
        ("model=Kondo\nlattice=chain\nL=1\nJ=-2\nh=1\n2S=3\nnelec=1", -2 * 3 / 4 - 2),
        ("model=HubbardGC\nlattice=chain\nL=4\nt=1\nmu=0.5", 2 * (-2.5 - 0.5 - 0.5)),
    ],
)
def test_standard_mode_gives_closed_forms(keys, energy, folder):
    assert lowest(saved(folder, "stan.in", keys)) == pytest.approx(energy, abs=1e-9)


def test_standard_mode_puts_each_component_on_its_own_bonds(folder):
    keys = (
        "model=SpinGC\nlattice=square\nW=2\nL=3\nJ0x=0.3\nJ0xy=0.7\nJ1z=-1.1\nJ1yz=0.2\nGamma=0.4"
    )
    matrix = 0
    for x, y in itertools.product(range(2), range(3)):
        here, along_w, along_l = (3 * (a % 2) + b % 3 for a, b in ((x, y), (x + 1, y), (x, y + 1)))
        for J, a, b, there in [
            (0.3, "Sx", "Sx", along_w),
            (0.7, "Sx", "Sy", along_w),
            (-1.1, "Sz", "Sz", along_l),
            (0.2, "Sy", "Sz", along_l),
        ]:
            matrix = matrix + J * embed(a, here, 6) @ embed(b, there, 6)
        matrix -= 0.4 * embed("Sx", here, 6)
    assert lowest(saved(folder, "stan.in", keys)) == pytest.approx(np.linalg.eigvalsh(matrix)[0])


def classical_energy(hamiltonian, directions, spins):
    """Of terms on two different sites, with each spin replaced by S times its direction."""
    moments = dict(zip(("Sx", "Sy", "Sz"), (directions * spins[:, None]).T, strict=True))
    moments |= {"Sp": moments["Sx"] + 1j * moments["Sy"], "Sm": moments["Sx"] - 1j * moments["Sy"]}
    terms = hamiltonian.operator.terms
    return sum(x * np.prod([moments[symbol][site] for symbol, site in own]) for x, own in terms)


@pytest.mark.parametrize("extent", [[3, 3], [2, 2]])
def test_the_classical_energy_of_an_exchange_file_is_the_sum_over_its_list(extent, folder):
    file = saved(folder, "exchange.out", FORMATS["exchange.out"][0])
    hamiltonian = hamiltonian_of(file, extent=extent, spin=[1.5, 1])
    e = np.random.default_rng(2).normal(size=(*extent, 2, 3))
    e /= np.linalg.norm(e, axis=-1, keepdims=True)
    listed = 0
    for (i, j, cells), (J, D, A) in exchange_pairs().items():
        first = e[:, :, int(i[-1]) - 1]
        second = np.roll(e[:, :, int(j[-1]) - 1], (-cells[0], -cells[1]), (0, 1))
        listed -= (J * first * second + D * np.cross(first, second) + first @ A * second).sum()
    spins = np.resize([1.5, 1], hamiltonian.n_sites)
    assert classical_energy(hamiltonian, e.reshape(-1, 3), spins) == pytest.approx(listed)


def test_a_ferromagnet_stays_one(folder):
    pairs = dict.fromkeys(exchange_pairs(), (1.0, np.zeros(3), np.zeros((3, 3))))
    file = saved(folder, "exchange.out", tb2j_text(pairs))
    assert lowest(file, extent=[2, 2], spin=0.5) == pytest.approx(-4 * len(pairs))
    near = hamiltonian_of(file, extent=[2, 2], spin=0.5, cutoff=2.5)
    assert vmc.diagonalize(near).energy == pytest.approx(-4 * 4)


@pytest.mark.parametrize(
    "section",
    [
        "Atom number k1 k1dir\nFe1 0.3 (0.0, 0.0, 1.0)",
        "Atom_number A_xx A_xy A_xz\nA_yx A_yy A_yz\nA_zx A_zy A_zz\nFe1 0 0 0\n0 0 0\n0 0 0.3",
    ],
)
def test_a_positive_anisotropy_is_an_easy_axis(section, folder):
    pairs = dict.fromkeys(exchange_pairs(), (1.0, np.zeros(3), np.zeros((3, 3))))
    added = f"Single Ion Anisotropy:\n{section}\n====\nExchange: "
    file = saved(folder, "exchange.out", tb2j_text(pairs).replace("Exchange: ", added))
    assert lowest(file, extent=2, spin=1) == pytest.approx(-2 * 6 - 2 * 0.3)


def band_energy(extent, numbers, shifted=lambda cells, m, n: [cells]):
    levels = []
    for k in itertools.product(*(2 * np.pi * np.arange(n) / n for n in extent)):
        matrix = np.zeros((2, 2), complex)
        for (cells, (block, degeneracy)), m, n in itertools.product(hops().items(), *[(0, 1)] * 2):
            phases = [np.exp(1j * np.dot(k, each[:2])) for each in shifted(cells, m, n)]
            matrix[m, n] += block[m, n] * np.mean(phases) / degeneracy
        levels += [*np.linalg.eigvalsh(matrix)]
    return sum(np.sort(levels)[:number].sum() for number in numbers)


@pytest.mark.parametrize("extent", [[4, 3], [2, 1]])
def test_free_wannier_orbitals_fill_their_bands(extent, folder):
    file, numbers = saved(folder, "model_hr.dat", wannier_text()), [np.prod(extent), 1]
    hamiltonian = hamiltonian_of(file, extent=extent, electrons=[int(x) for x in numbers])
    assert hamiltonian.exact_energy == pytest.approx(band_energy(extent, numbers))


def test_a_hop_is_spread_over_the_cells_of_its_shifts(folder):
    def shifted(cells, m, n):
        return [cells, (cells[0] + 3 * (m - n), *cells[1:])] if m != n else [cells]

    lines = ["## written for a test"]
    for cells, m, n in itertools.product(hops(), (0, 1), (0, 1)):
        shifts = np.subtract(shifted(cells, m, n), cells)
        lines += [" ".join(map(str, (*cells, m + 1, n + 1))), str(len(shifts))]
        lines += [" ".join(map(str, shift)) for shift in shifts]
    saved(folder, "model_wsvec.dat", "\n".join(lines))
    file = saved(folder, "model_hr.dat", wannier_text())
    found = hamiltonian_of(file, extent=[4, 2], electrons=[5, 4]).exact_energy
    assert found == pytest.approx(band_energy([4, 2], [5, 4], shifted))
    assert found != pytest.approx(band_energy([4, 2], [5, 4]))


def test_the_repulsion_acts_within_each_orbital(folder):
    file, full = saved(folder, "model_hr.dat", wannier_text()), {"extent": 2, "electrons": [4, 4]}
    assert lowest(file, U=1.5, **full) - lowest(file, **full) == pytest.approx(4 * 1.5)


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_is_read_alike_however_it_was_saved(name, folder):
    text, options = FORMATS[name]
    clean = vmc.convert(saved(folder, name, text), **options).config
    first, rest = text.split("\n", 1)
    for variant in [
        text.replace("\n", "\r\n"),
        "\ufeff" + text,
        text.upper(),
        text.lower(),
        text.replace("\n", "\n\n  \t"),
        f"{first}\n// a remark\n# another\n" + rest.replace("\n", " ! and a third\n"),
        text.rstrip(),
        f"{first}\n# für später\n{rest}".encode("latin-1"),
    ]:
        assert vmc.convert(saved(folder, name, variant), **options).config == clean


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_or_oversized_file_is_refused(name, folder, monkeypatch):
    text, options = FORMATS[name]
    for share in (0, 0.1, 0.3, 0.5, 0.7, 0.83):
        with pytest.raises(vmc.InputError, match=r"whole file|is empty|lattice = "):
            vmc.convert(saved(folder, name, text[: int(share * len(text))]), **options)
    monkeypatch.setattr(reading, "MOST_BYTES", len(text) - 1)
    with pytest.raises(vmc.InputError, match="past the limit"):
        vmc.convert(saved(folder, name, text), **options)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("stan.in", "U =", "Uprime =", "line 5.*uprime is unknown"),
        ("stan.in", "U = 4.0", "U = 4.0\nJ = 1", "no meaning for the model hubbard"),
        ("stan.in", "U = 4.0", "U = 4.0\nu = 5", "given twice"),
        ("stan.in", "4.0", "4,5", "expected a number"),
        ("stan.in", "L = 2", "L = 99999999", "limit"),
        ("exchange.out", "J_iso:", "J_biquadratic:", "j_biquadratic is unknown"),
        ("exchange.out", "Fe2 1.2", "Fe2 1.4", "does not fit the cell"),
        ("model_hr.dat", "\n1 0 0 1 2 ", "\n1 0 0 1 3 ", "does not fit the counts"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(name, old, new, words, folder):
    text, options = FORMATS[name]
    with pytest.raises(vmc.InputError, match=words):
        vmc.convert(saved(folder, name, text.replace(old, new, 1)), **options)


def test_the_command_writes_a_config_and_says_what_it_did(folder):
    file = saved(folder, "stan.in", HUBBARD + "NSROptItrStep = 300\nmethod = Lanczos")
    done = cli("convert", file, "--out", folder / "model.toml")
    assert done.exit_code == 0 and "solvers: NSROptItrStep, method" in done.output
    assert "-2.47213" in cli("exact", folder / "model.toml").output
    saved(folder, "model.toml", "mine")
    assert cli("convert", file, "--out", folder / "model.toml").exit_code == 2
    assert (folder / "model.toml").read_text() == "mine"

    file = saved(folder, "exchange.out", FORMATS["exchange.out"][0])
    options = "--extent", "2x2", "--spin", "3/2,1", "--out", folder / "iron.toml"
    assert cli("convert", file, *options).exit_code == 0
    assert tomllib.loads((folder / "iron.toml").read_text())["hamiltonian"]["spin"] == [1.5, 1]
