"""Saying what a command is doing, whenever it has been silent for a while."""

import contextlib
import dataclasses
import datetime
import sys
import threading
import time
from collections.abc import Iterator
from typing import Literal

LONGEST_SILENCE = 15.0


@dataclasses.dataclass
class _Activity:
    text: str = "starting"
    last_word: float = 0.0


# One for the process, like the stream that it writes to. It changes no result.
_current = _Activity()


def doing(text: str) -> None:
    """text: as in "compiling the step"."""
    _current.text = text


def spoke() -> None:
    """Note that progress has just been shown."""
    _current.last_word = time.monotonic()


@contextlib.contextmanager
def breaking_silence(
    text: str, stream: Literal["stdout", "stderr"] | None = "stdout"
) -> Iterator[None]:
    """Write from a thread of its own, as compiling or a single step can take minutes."""
    done, started = threading.Event(), time.monotonic()

    def watch() -> None:
        while not done.wait(max(_current.last_word + LONGEST_SILENCE - time.monotonic(), 0)):
            if time.monotonic() >= _current.last_word + LONGEST_SILENCE:
                elapsed = datetime.timedelta(seconds=round(time.monotonic() - started))
                print(f"[{elapsed}] {_current.text}", file=getattr(sys, str(stream)), flush=True)
                spoke()

    doing(text)
    spoke()
    if stream is not None:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
