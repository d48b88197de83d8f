"""Neither the kernels' files on disk nor another jaxlib can change a number or stop a run."""

import ctypes
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numba
import numpy as np
import pytest
from oracles import ROOT

import ansatz
from ansatz.numerics.kernels import cache, call_frame, foreign


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "package").mkdir()
    (tmp_path / "package/called.py").write_text("SHIFT = 1")
    monkeypatch.setattr(cache, "PACKAGE", tmp_path / "package")
    return tmp_path / "cache/psigrad"


def outcome(shift=1, name="shifted"):
    """What a kernel makes of 10, and whether it came from the disk."""
    compiled = foreign._entry_point(name, lambda x: x + shift)
    call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiled.address)
    return call(10), bool(compiled.cache_hits)


def test_a_kernel_is_kept_until_any_file_of_the_package_changes(folder):
    assert [outcome(), outcome()] == [(11, False), (11, True)]
    (cache.PACKAGE / "called.py").write_text("SHIFT = 2")
    assert [outcome(2), outcome(2)] == [(12, False), (12, True)]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "damaged",
    [lambda x: b"", lambda x: x[:-9], lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_file_is_made_again(damaged, folder):
    outcome()
    (file,) = folder.iterdir()
    file.write_bytes(damaged(file.read_bytes()))
    assert [outcome(), outcome()] == [(11, False), (11, True)]


def test_one_kernels_file_never_passes_for_anothers(folder):
    outcome(1, "first"), outcome(2, "second")
    shutil.copy(*sorted(folder.iterdir()))
    assert outcome(2, "second") == (12, False)


@pytest.mark.parametrize("code", [errno.EDQUOT, errno.EROFS])
def test_a_folder_that_cannot_be_written_is_done_without(code, folder, monkeypatch):
    def refuse(path, data):
        path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert outcome() == (11, False)
    assert list(folder.iterdir()) == []


@pytest.fixture
def unchecked():
    call_frame._kernels_fit.cache_clear()
    yield
    call_frame._kernels_fit.cache_clear()


@pytest.mark.filterwarnings("error")
def test_the_kernels_fit_the_installed_jaxlib_even_within_a_trace(unchecked, x64):
    assert jax.jit(lambda x: x * call_frame.can_call_kernels())(1) == 1


@pytest.mark.parametrize("change", [-1, 1])
@pytest.mark.parametrize(
    "offset",
    ["EXTENSION", "OPERAND_COUNT", "OPERANDS", "RESULTS", "METADATA", "DATA", "DIMENSIONS"],
)
def test_any_other_layout_is_noticed(offset, change, unchecked, x64, monkeypatch):
    monkeypatch.setattr(call_frame, offset, getattr(call_frame, offset) + change)
    with pytest.warns(RuntimeWarning, match="do not fit"):
        assert not call_frame.can_call_kernels()


PAIRS = """
import jax, numpy as np, vmc
from vmc.families.catalogue import built

hamiltonian = vmc.models.j1j2(vmc.lattices.chain(6), J2=0.3)
model = built(hamiltonian, {"kind": "pairs", "start": "random"})[0]
configs = hamiltonian.space.random_configs(jax.random.key(0), 4)
params = model.init(jax.random.key(1), configs)
log_psi = lambda: jax.jit(lambda: model.apply(params, configs))
"""


def test_the_plain_path_takes_over_from_kernels_that_do_not_fit(unchecked, x64, monkeypatch):
    names = {}
    exec(PAIRS, names)
    assert "psigrad" in names["log_psi"]().lower().as_text()
    expected = np.exp(names["log_psi"]()())
    call_frame._kernels_fit.cache_clear()
    monkeypatch.setattr(call_frame, "DATA", call_frame.DATA + 1)
    with pytest.warns(RuntimeWarning, match="do not fit"):
        assert "psigrad" not in names["log_psi"]().lower().as_text()
    np.testing.assert_allclose(np.exp(names["log_psi"]()()), expected, rtol=1e-5)


@pytest.mark.slow
def test_processes_share_a_cache_and_an_upgrade_of_a_called_file_reaches_it(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(ansatz.__file__).parent, tmp_path / "ansatz", ignore=ignored)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "JAX_ENABLE_X64": "1"}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-c", PAIRS + "print(log_psi()())"]

    def printed(count):
        options = {"env": environment, "cwd": tmp_path, "stdout": subprocess.PIPE}
        processes = [subprocess.Popen(command, **options) for _ in range(count)]
        return [process.communicate(timeout=600)[0] for process in processes]

    def stamps():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.kernel")}

    first, second = printed(2)
    kept = stamps()
    assert [first] == [second] == printed(1) != [b""]
    assert len(kept) == 2
    assert stamps() == kept
    with open(tmp_path / "ansatz/numerics/kernels/lanes.py", "a") as file:
        file.write("# An upgrade.\n")
    assert printed(1) == [first]
    assert all(stamp > kept[file] for file, stamp in stamps().items())
