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
def catching_signals() -> Iterator[StopRequest]:
    """Note signals, to be acted on between steps. A second Ctrl-C ends the process at once."""
    request = StopRequest()

    def note(number: int, frame: Any) -> None:
        request.number = request.number or number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    before = {known: signal.signal(known, note) for known in signal.Signals if known.name in NAMES}
    try:
        yield request
    finally:
        for known, handler in before.items():
            signal.signal(known, handler)
