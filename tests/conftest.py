import gc
import os

# Compiling dominates these tiny problems, and LLVM's optimiser is most of that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import pytest

# JAX's caches grow through the run, and each full collection walks all of them.
gc.set_threshold(200_000, 20, 100)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def either_precision(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def netket(x64, monkeypatch):
    """Importing it would otherwise turn on x64 and set a global mesh, for good."""
    monkeypatch.setenv("NETKET_ENABLE_X64", "0")
    with jax.set_mesh(None):
        return pytest.importorskip("netket")
