"""Sharing a long run among the cores of a CPU."""

import contextlib
import os
from pathlib import Path

import jax

from samplers.support.limits import core_count
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.request import leaves_model_open
from vmc.families.catalogue import FAMILIES, suggestion_for
from vmc.support.checks import validate
from vmc.support.efforts import Effort, level
from vmc.support.tables import Table, flattened

MOST_DEVICES = 8


def share_among_cores(config: Table, modules: Path) -> None:
    """Make each core a device for a pair state at high effort, unless the user has chosen devices.

    Its last stage makes many short calls, which threads cannot share. This is for the commands
    alone, as it changes JAX's settings, and it must come before JAX has done any work.
    """
    keys = {key: str(value).casefold() for key, value in flattened(config).items()}
    has_chosen = "JAX_NUM_CPU_DEVICES" in os.environ or jax.distributed.is_initialized()
    has_chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
    if (
        has_chosen
        or level(validate("effort", flattened(config).get("effort", 1), Effort)) != "high"
    ):
        return
    if leaves_model_open(config) and not keys.keys() & {"ansatz.start_from", "ansatz.sign_rule"}:
        hamiltonian = build_hamiltonian(config, modules).hamiltonian
        keys["ansatz.kind"] = suggestion_for(hamiltonian).family.kind
    if any(each.wants_devices for each in FAMILIES if each.kind == keys.get("ansatz.kind")):
        with contextlib.suppress(RuntimeError):  # JAX is at work already, for a caller in Python.
            jax.config.update("jax_num_cpu_devices", min(core_count(), MOST_DEVICES))
