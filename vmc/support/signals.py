"""Signals that ask a run to save and stop."""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from vmc.support.errors import Stopped

NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
# Seconds. Slurm kills a job 30 s after its SIGTERM.
GRACE = 12.0
OVERDUE = "The work in hand was dropped, and what was saved stands. Run the same command to go on."


@dataclasses.dataclass
class StopRequest:
    """number: of the first signal received, or 0."""

    number: int = 0


@contextlib.contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    before = {each: signal.signal(each, handler) for each in signal.Signals if each.name in NAMES}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier)


def default_signals() -> contextlib.AbstractContextManager[None]:
    return _handled_by(signal.SIG_DFL)


@contextlib.contextmanager
def catching_signals(
    grace: float = GRACE,
    before_leaving: Callable[[int], None] = lambda number: None,
    is_guest: bool = False,
) -> Iterator[StopRequest]:
    """Note signals, to be acted on between steps. A second Ctrl-C ends the process at once.

    A process that has not stopped `grace` seconds later ends with status 75 wherever it is, after
    `before_leaving` has had the signal's number. Every file is written whole or not at all.

    is_guest: whether the process is the user's, such as a notebook's. Ctrl-C then never ends it,
        and a second one goes to the handler that it had before.
    """
    request, done = StopRequest(), threading.Event()
    on_second_interrupt = signal.getsignal(signal.SIGINT) if is_guest else signal.SIG_DFL

    def note(number: int, frame: Any) -> None:
        request.number = request.number or number
        if number == signal.SIGINT:
            signal.signal(number, on_second_interrupt)

    # Python's handlers wait for compiled code to return, and its wake-up socket does not.
    theirs, ours = socket.socketpair()
    theirs.setblocking(False)

    def watch() -> None:
        with ours:
            numbers = (byte[0] for byte in iter(lambda: ours.recv(1), b""))
            fatal = {each for each in signal.Signals if each.name in NAMES}
            fatal -= {signal.SIGINT} if is_guest else set()
            number = next((each for each in numbers if each in fatal), 0)
            if not done.wait(grace):
                print(f"stopped: {OVERDUE}", file=sys.stderr, flush=True)
                try:
                    before_leaving(number)
                finally:
                    os._exit(75)

    threading.Thread(target=watch, daemon=True).start()
    earlier = signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False)
    try:
        with _handled_by(note):
            yield request
    finally:
        signal.set_wakeup_fd(earlier)
        done.set()
        theirs.close()


# What tells a run or a sweep's worker to stop, for the runs that it makes within.
OUTER_STOP: ContextVar[Callable[[], bool] | None] = ContextVar("outer_stop", default=None)


@contextlib.contextmanager
def stopping_like_python(grace: float = GRACE) -> Iterator[StopRequest]:
    """`catching_signals` for a call from Python that saves its work.

    Once that has stopped, Ctrl-C raises `KeyboardInterrupt`, and any other signal exits with 75.
    """
    if OUTER_STOP.get() or threading.current_thread() is not threading.main_thread():
        yield StopRequest()  # The signals go to the worker, or to the main thread.
        return
    with catching_signals(grace, is_guest=True) as stop:
        try:
            yield stop
        except Stopped as stopped:
            print(f"stopped: {stopped}", file=sys.stderr)
    if stop.number:
        raise KeyboardInterrupt if stop.number == signal.SIGINT else SystemExit(75)
