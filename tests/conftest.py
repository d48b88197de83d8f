import os

# Compiling dominates these tiny problems, and LLVM's optimiser is most of that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def either_precision(request):
    with jax.enable_x64(request.param):
        yield request.param
