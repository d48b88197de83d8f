"""How the processes of one run find each other, and share out the cards of a host."""

import contextlib
import importlib.metadata
import json
import os
import re
import socket
import time
from typing import Any, NamedTuple

import jax
import psutil

from samplers.support import limits
from vmc.support.errors import InputError, RunError
from vmc.support.signals import default_signals

LOOPBACK = ("localhost", "127.0.0.1")
# Linux hands out no port of this range by itself.
FIRST_PORT, PORTS = 61_440, 4096
# Odd, so that the steps of a job get different ports, and large, so that the next jobs do too.
PORTS_BETWEEN_STEPS = 1021
# In seconds: for all processes to arrive, and for one that has connected to speak.
PATIENCE, GREETING_PATIENCE = 300.0, 5.0
LONGEST_MESSAGE = 2**24


class Meeting(NamedTuple):
    """host: of process 0. own: this one's number. step: of Slurm, or empty if started by hand."""

    host: str
    port: int
    processes: int
    own: int
    step: str = ""

    def misdirected(self, what: str) -> InputError:
        setting = "JAX_COORDINATOR_PORT" if self.step else "--coordinator"
        return InputError(f"{what}. Choose another port with {setting}.")


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Connect to the other processes, by these flags or as the tasks of one `srun`."""
    if count == 1:
        return
    has_flags = (coordinator, count, index) != (None, None, None)
    meeting = _from_flags(coordinator, count, index) if has_flags else _from_slurm()
    if meeting is None:
        return
    # On JAX 0.12, processes that load their step from the cache wait for each other for ever.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    address = f"{meeting.host}:{meeting.port}"
    with default_signals():  # JAX's wait cannot be interrupted, and there is nothing to save yet.
        cards = _own_cards(_roll_call(meeting, _cards_in_view()), meeting.own)
        jax.distributed.initialize(
            address,
            meeting.processes,
            meeting.own,
            local_device_ids=cards,
            cluster_detection_method="slurm" if meeting.step else "deactivate",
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
    is_local = os.environ["SLURM_STEP_NUM_NODES"] == "1"
    host = LOOPBACK[1] if is_local else _first_node(os.environ["SLURM_STEP_NODELIST"])
    return Meeting(host, int(port), tasks, int(os.environ["SLURM_PROCID"]), f"{job}.{step}")


def _first_node(nodes: str) -> str:
    """Of a list such as gpu[007-009,012],fat1."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]


def _is_typed_into_one_task() -> bool:
    """Whether this was started from the shell of `srun --pty`, where no other task will join."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    # Jobs and steps that are started from that shell inherit the variable, but not the terminal.
    return "SLURM_PTY_PORT" in os.environ and not is_the_task and bool(psutil.Process().terminal())


def _is_port(text: str) -> bool:
    return text.isdecimal() and 0 < int(text) < 2**16


def _roll_call(meeting: Meeting, view: list[Any]) -> list[Any]:
    """Every process's `view`, in order, exchanged on the port that JAX will use next.

    JAX would let a process join another run on that port, and that ends the other run.
    """
    try:
        return (_answer if meeting.own else _call_roll)(meeting, view)
    except TimeoutError:
        raise RunError(
            f"Not all {meeting.processes} processes came to {meeting.host}:{meeting.port} within "
            f"{PATIENCE:g} s. Start each of them, with its own number and the same coordinator."
        ) from None


def _call_roll(meeting: Meeting, view: list[Any]) -> list[Any]:
    is_local, is_dual = meeting.host in LOOPBACK, socket.has_dualstack_ipv6()
    both: Any = {"family": socket.AF_INET6, "dualstack_ipv6": True}
    try:
        address = meeting.host if is_local else "", meeting.port
        server = socket.create_server(address, **both if is_dual and not is_local else {})
    except OSError as error:
        cause = f"Process 0 cannot listen on port {meeting.port}: {os.strerror(error.errno or 0)}"
        raise meeting.misdirected(cause) from None
    print("waiting for the other processes", flush=True)
    views, lines, deadline = {0: view}, [], time.monotonic() + PATIENCE
    with server:
        while len(views) < meeting.processes:
            server.settimeout(max(deadline - time.monotonic(), 0.01))
            line = server.accept()[0]
            line.settimeout(GREETING_PATIENCE)
            match _received(line):
                case [meeting.step, meeting.processes, int(number), theirs] if number not in views:
                    views[number] = theirs
                    lines.append(line)
                case _:
                    line.close()
    in_order = [views[number] for number in sorted(views)]
    for line in lines:
        with line:
            _send(line, in_order)
    return in_order


def _answer(meeting: Meeting, view: list[Any]) -> list[Any]:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            line = socket.create_connection((meeting.host.strip("[]"), meeting.port), PATIENCE)
        except socket.gaierror:
            raise InputError(f"The host {meeting.host} is unknown. Name process 0's.") from None
        except OSError:  # Process 0 is not there yet.
            time.sleep(0.1)
            continue
        with line:
            _send(line, [meeting.step, meeting.processes, meeting.own, view])
            if views := _received(line):
                return views
        raise meeting.misdirected(
            f"What listens on port {meeting.port} is another run, or has given up waiting"
        )
    raise TimeoutError


def _send(line: socket.socket, message: Any) -> None:
    with contextlib.suppress(OSError):  # Whoever has hung up gives no answer either.
        line.sendall(json.dumps(message).encode() + b"\n")


def _received(line: socket.socket) -> Any:
    """A message, or None from anything that does not speak this way."""
    with contextlib.suppress(OSError, ValueError), line.makefile("rb") as stream:
        return json.loads(stream.readline(LONGEST_MESSAGE))
    return None


def _own_cards(views: list[Any], own: int) -> list[int] | None:
    """An even share of the cards that several processes see alike, or None to leave it to JAX."""
    for host, names, count in views:
        if 0 < count < (sharing := views.count([host, names, count])):
            raise InputError(
                f"{sharing} processes on {host} have only {count} GPUs between them. Start at "
                "most one for each GPU, or set JAX_PLATFORMS=cpu."
            )
    if not (count := views[own][-1]):
        return None
    peers = [number for number, view in enumerate(views) if view == views[own]]
    share, place = count // len(peers), peers.index(own)
    if count % len(peers) and place == 0:
        print(f"{count} GPUs do not divide among {len(peers)} processes, so each takes {share}")
    return list(range(place * share, (place + 1) * share))


def _cards_in_view() -> list[Any]:
    """The host, names that tell which cards this process sees there, and their number."""
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    uses_cuda = any("cuda" in name for name in plugins) and jax.config.jax_platforms != "cpu"  # type: ignore[attr-defined]
    if not uses_cuda or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return [socket.gethostname(), [], 0]
    names = [card.name for card in limits.cards()]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [socket.gethostname(), names, len(names)]
    count = len([name for name in chosen.split(",") if name not in ("", "-1")])
    return [socket.gethostname(), [*names, chosen], count]
