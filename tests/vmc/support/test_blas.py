"""The limit on threads, with stand-ins for the libraries that this machine may lack."""

import concurrent.futures
import ctypes
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import threadpoolctl
from commands import cli

from vmc.support import blas
from vmc.support.devices import full_precision

# As in MKL, a thread's own limit overrides the common one.
MKL = """
static int common = 8;
static __thread int own;
int MKL_Get_Max_Threads(void) { return own ? own : common; }
void MKL_Set_Num_Threads(int count) { common = count; }
int MKL_Set_Num_Threads_Local(int count) { int before = own; own = count; return before; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_the_limit_reaches_mkl_on_every_thread_and_is_lifted(tmp_path, monkeypatch):
    library = tmp_path / "libmkl_rt.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=MKL, text=True, check=True)
    threads = ctypes.CDLL(str(library)).MKL_Get_Max_Threads
    found = threadpoolctl.ThreadpoolController().select(filepath=str(library))
    monkeypatch.setattr(blas, "_libraries", lambda: found)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with full_precision():
            assert (threads(), pool.submit(threads).result()) == (1, 1)
        assert (threads(), pool.submit(threads).result()) == (8, 8)


def test_accelerate_is_limited_by_its_function_and_in_commands_by_its_variable(monkeypatch):
    modes = [0]
    library = SimpleNamespace(BLASGetThreading=lambda: modes[-1], BLASSetThreading=modes.append)
    monkeypatch.setattr(blas, "_accelerate", lambda: library)
    with full_precision():
        assert modes[-1] == blas.SINGLE_THREADED
    assert modes[-1] == 0
    monkeypatch.delenv("VECLIB_MAXIMUM_THREADS", raising=False)
    cli("status", "nowhere")
    assert os.environ["VECLIB_MAXIMUM_THREADS"] == "1"
