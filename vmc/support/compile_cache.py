"""Compiled programs on disk, shared by every run of one user."""

import os

import jax
import platformdirs

from vmc.support.locks import has_locks

# JAX looks through the whole cache at each write, so keep it small.
MOST_BYTES = 2 * 10**8
SHORTEST_COMPILATION = 0.05


def keep_compiled_programs() -> None:
    """For the commands alone, as it changes JAX's settings. Those that the user has made stay."""
    settings: dict[str, object] = {
        "jax_persistent_cache_min_compile_time_secs": SHORTEST_COMPILATION
    }
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("psigrad")
        settings["jax_compilation_cache_dir"] = str(folder)
        if has_locks(folder):  # To limit the size, JAX takes a lock at each look-up.
            settings["jax_compilation_cache_max_size"] = MOST_BYTES
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
