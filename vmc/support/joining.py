"""How the processes of one run find each other, and share out the cards of a host."""

import contextlib
import importlib.metadata
import json
import os
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from samplers.support import limits
from vmc.support.errors import InputError
from vmc.support.signals import default_signals

LOOPBACK = ("localhost", "127.0.0.1")
# Linux hands out no port of this range by itself.
FIRST_PORT, PORTS = 61_440, 4096
# Odd, so that the steps of a job get different ports, and large, so that the next jobs do too.
PORTS_BETWEEN_STEPS = 1021


class Meeting(NamedTuple):
    """host: of process 0, or empty for the first node of a Slurm step. own: this one's number."""

    host: str
    port: int
    processes: int
    own: int


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Connect to the other processes, by these flags or as the tasks of one `srun`."""
    if count == 1:
        return
    has_flags = (coordinator, count, index) != (None, None, None)
    meeting = _from_flags(coordinator, count, index) if has_flags else _from_slurm()
    if meeting is None:
        return
    if meeting.own == 0:
        _check_port(meeting, "--coordinator" if has_flags else "JAX_COORDINATOR_PORT")
        print("waiting for the other processes", flush=True)
    # On JAX 0.12, processes that load their step from the cache wait for each other for ever.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    address = f"{meeting.host}:{meeting.port}" if meeting.host else None
    os.environ["JAX_COORDINATOR_PORT"] = str(meeting.port)
    # The wait cannot be interrupted, and there is nothing to save yet.
    with _sharing_cards(meeting), default_signals():
        jax.distributed.initialize(
            address,
            meeting.processes,
            meeting.own,
            cluster_detection_method="deactivate" if meeting.host else "slurm",
            # Otherwise JAX listens on every interface.
            coordinator_bind_address=address if meeting.host in LOOPBACK else None,
        )


def _from_flags(coordinator: str | None, count: int | None, index: int | None) -> Meeting:
    host, _, port = (coordinator or "").rpartition(":")
    if not (host and _is_port(port)) or count is None or index is None or index not in range(count):
        raise InputError(
            "Several processes need all of --coordinator HOST:PORT, --processes N and "
            "--process-id, which runs from 0 to N − 1. Process 0 must be on that host."
        )
    return Meeting(host, int(port), count, index)


def _from_slurm() -> Meeting | None:
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or _is_typed_into_one_task():
        return None
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    usual = FIRST_PORT + (job + PORTS_BETWEEN_STEPS * step) % PORTS
    if not _is_port(port := os.environ.get("JAX_COORDINATOR_PORT", str(usual))):
        raise InputError(f"JAX_COORDINATOR_PORT={port!r} is no port. Use a number below 65536.")
    host = LOOPBACK[1] if os.environ["SLURM_STEP_NUM_NODES"] == "1" else ""
    return Meeting(host, int(port), tasks, int(os.environ["SLURM_PROCID"]))


def _is_typed_into_one_task() -> bool:
    """Whether this was started from the shell of `srun --pty`, where no other task will join."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    # Jobs and steps that are started from that shell inherit the variable, but not the terminal.
    return "SLURM_PTY_PORT" in os.environ and not is_the_task and bool(psutil.Process().terminal())


def _is_port(text: str) -> bool:
    return text.isdecimal() and 0 < int(text) < 2**16


def _check_port(meeting: Meeting, setting: str) -> None:
    """JAX would share a port with another run, and each would get some of the other's processes."""
    try:
        socket.create_server(
            (meeting.host if meeting.host in LOOPBACK else "", meeting.port)
        ).close()
    except OSError as error:
        raise InputError(
            f"Process 0 cannot listen on port {meeting.port}: {os.strerror(error.errno or 0)}. "
            f"Choose another with {setting}."
        ) from None


@contextlib.contextmanager
def _sharing_cards(meeting: Meeting) -> Iterator[None]:
    """Divide cards among the processes that see them. Inside this, all must wait for each other.

    That has to be settled before JAX claims a card, and so before it can pass a message. Each
    process leaves a note on its host, and reads the others' once all have arrived.
    """
    names, count = _cards_in_view()
    if not count or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        yield
        return
    run = json.dumps([socket.gethostname(), meeting.host, meeting.port, names])
    prefix = f"psigrad_{os.getuid()}_{zlib.crc32(run.encode())}_"
    note = tempfile.NamedTemporaryFile(prefix=f"{prefix}{os.getpid()}_")  # noqa: SIM115
    _NOTES.append(note)
    yield
    authors = {int(path.name.split("_")[3]) for path in Path(note.name).parent.glob(prefix + "*")}
    peers = sorted(filter(psutil.pid_exists, authors))  # A killed run's notes stay behind.
    if count < len(peers):
        raise InputError(
            f"{len(peers)} processes on {socket.gethostname()} have only {count} GPUs between "
            "them. Start at most one for each GPU, or set JAX_PLATFORMS=cpu."
        )
    share, place = count // len(peers), peers.index(os.getpid())
    if count % len(peers) and place == 0:
        print(f"{count} GPUs do not divide among {len(peers)} processes, so each takes {share}")
    own = range(place * share, (place + 1) * share)
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


# A slower process may still be looking for them, so they are deleted only at exit.
_NOTES: list[object] = []


def _cards_in_view() -> tuple[list[str], int]:
    """Names that are the same for processes that see the same cards, and the number of those."""
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    has_cuda = any("cuda" in name for name in plugins)
    if not has_cuda or jax.config.jax_platforms == "cpu":  # type: ignore[attr-defined]
        return [], 0
    names = [card.name for card in limits.cards()]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return names, len(names)
    return [*names, chosen], len([name for name in chosen.split(",") if name not in ("", "-1")])
