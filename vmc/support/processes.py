"""Several processes that take one run's steps in lockstep. The first one reads and writes."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils

from vmc.support.errors import InputError, RunError, Stopped
from vmc.support.signals import default_signals

LOOPBACK = ("localhost", "127.0.0.1")
FIRST_PORT, PORTS = 61_440, 4096


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Connect to the other processes, by these flags or as the tasks of one `srun`."""
    options: dict[str, Any]
    if count == 1:
        return
    if (coordinator, count, index) != (None, None, None):
        host, _, port = (coordinator or "").rpartition(":")
        if not (host and port.isdigit() and 0 < int(port) < 2**16 and index in range(count or 0)):
            raise InputError(
                "Several processes need all of --coordinator HOST:PORT, --processes N and "
                "--process-id, which runs from 0 to N − 1. Process 0 must be on that host."
            )
        options = {"cluster_detection_method": "deactivate", "num_processes": count}
        options["process_id"] = index
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        # Steps of one job may run side by side, so each needs its own port.
        number = 64 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
        host = LOOPBACK[1] if os.environ["SLURM_STEP_NUM_NODES"] == "1" else ""
        coordinator = f"{host}:{FIRST_PORT + number % PORTS}" if host else None
        options = {"cluster_detection_method": "slurm"}
    else:
        return
    if host in LOOPBACK:  # Otherwise JAX listens on every interface.
        options["coordinator_bind_address"] = coordinator
    # On JAX 0.12, processes that load their step from the cache wait for each other for ever.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    if options.get("process_id", os.environ.get("SLURM_PROCID")) in (0, "0"):
        print("waiting for the other processes", flush=True)
    with default_signals():  # The wait cannot be interrupted, and there is nothing to save yet.
        jax.distributed.initialize(coordinator, **options)


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """A process that ends in the usual way waits minutes for the others, which may be dead."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError | Stopped) or jax.process_count() == 1:
            raise
        print(f"error: {error!r}", file=sys.stderr)
        print("If another process has died, run the same command to resume.", file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)


def is_leader() -> bool:
    return jax.process_index() == 0


def largest(value: int) -> int:
    """Over the processes. Clocks and signals differ between them, and decisions must not."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int64(value)).max())


def by_leader(action: Callable[[], Any]) -> Any:
    """Let the first process act, and give every process its outcome: plain data, or an error."""
    if jax.process_count() == 1:
        return action()
    message = b""
    if is_leader():
        try:
            value = action()
            message = b"" if value is None else msgpack.packb([None, value])
        except (InputError, RunError) as error:
            message = msgpack.packb([isinstance(error, InputError), str(error)])
    if not (length := largest(len(message))):
        return None
    sent = np.frombuffer(message.ljust(length, b"\0"), np.uint8)
    received = multihost_utils.broadcast_one_to_all(sent)
    refused, value = msgpack.unpackb(np.asarray(received, np.uint8).tobytes())
    if refused is not None:
        raise (InputError if refused else RunError)(value)
    return value
