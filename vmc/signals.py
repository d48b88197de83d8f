"""Signals that ask a run to save and stop."""

import contextlib
import dataclasses
import signal
from collections.abc import Iterator
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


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
def catching_signals() -> Iterator[StopRequest]:
    """Note signals, to be acted on between steps. A second Ctrl-C ends the process at once."""
    request = StopRequest()

    def note(number: int, frame: Any) -> None:
        request.number = request.number or number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    with _handled_by(note):
        yield request
