import gc
import os

import jax
import pytest

# Compiling dominates these tiny problems. JAX 0.10 can still use its older code generator, which
# takes half the time.
QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)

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
