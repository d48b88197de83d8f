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
