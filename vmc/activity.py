"""Saying what a command is doing, whenever it has been silent for a while."""

import contextlib
import dataclasses
import datetime
import sys
import threading
import time
from collections.abc import Iterator
from typing import Literal

LONGEST_SILENCE = 20.0


@dataclasses.dataclass
class _Activity:
    text: str = "starting"
    since: float = 0.0
    last_word: float = 0.0


# One for the process, like the stream that it writes to. It changes no result.
_current = _Activity()


def doing(text: str) -> None:
    """text: as in "compiling the step"."""
    if text != _current.text:
        _current.text, _current.since = text, time.monotonic()


def spoke() -> None:
    """Note that progress has just been shown."""
    _current.last_word = time.monotonic()


@contextlib.contextmanager
def breaking_silence(
    text: str, stream: Literal["stdout", "stderr"] | None = "stdout"
) -> Iterator[None]:
    """Write from a thread of its own, as compiling or a single step can take minutes."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(max(_current.last_word + LONGEST_SILENCE - time.monotonic(), 0)):
            if time.monotonic() >= _current.last_word + LONGEST_SILENCE:
                elapsed = datetime.timedelta(seconds=round(time.monotonic() - _current.since))
                print(f"{_current.text}… {elapsed}", file=getattr(sys, str(stream)), flush=True)
                spoke()

    _current.text, _current.since = text, time.monotonic()
    spoke()
    if stream is not None:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
