import gc
import os
from pathlib import Path

import jax
import pytest
from commands import cli

# Compiling dominates these tiny problems. JAX 0.10 can still use its older code generator, which
# takes half the time.
QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)

# JAX's caches grow through the run, and each full collection walks all of them.
gc.set_threshold(200_000, 20, 100)

# Compiled programs hold memory mappings, and a process crashes once Linux's 65,530 run out.
MAPPINGS, MOST_MAPPINGS = Path("/proc/self/maps"), 35_000


def pytest_configure(config):
    """All tests, and the commands that they start, share compiled programs in pytest's cache."""
    shared = {
        "jax_compilation_cache_dir": str(config.cache.mkdir("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in shared.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_runtest_logreport(report):
    may_have_compiled = report.duration > 0.2 and MAPPINGS.exists()
    if may_have_compiled and MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run `vmc NAME c.toml ...` on a config's text, in this process and an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(name, config, *arguments):
        (tmp_path / "c.toml").write_bytes(config.encode() if isinstance(config, str) else config)
        return cli(name, "c.toml", *arguments)

    return invoke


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
