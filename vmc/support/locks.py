"""Keeping a second process out of a folder, on file systems with locks and without."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from vmc.support.errors import InputError, RunError

LOCK, LEASE = ".lock", ".lease"
# `vmc status` holds a lock for an instant to see whether it is free.
LOCK_PATIENCE = 1.0
# A lease is a file that its holder keeps touching. Left alone for this long, it is free again.
LEASE_SECONDS = 30.0
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_lost: set[Path] = set()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and keep other processes out, until this one leaves it or dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if has_locks(folder):
            lock = _lock(folder, LOCK_PATIENCE)
        else:
            patience = LEASE_SECONDS + LOCK_PATIENCE
            lock = filelock.SoftFileLease(
                folder / LEASE,
                lease_duration=LEASE_SECONDS,
                timeout=patience,
                on_compromise=lambda _: _lost.add(folder),
            )
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{folder} is in use by another process. Nothing was changed. Wait for that one to "
            "end, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(
            f"--out {folder} cannot be used as a folder: {error.strerror}. Choose another."
        ) from None
    try:
        yield
    finally:
        lock.release()
        _lost.discard(folder)


def check_still_held(path: Path) -> None:
    """Call this before writing. A process that stood still for too long loses its lease."""
    for folder in _lost.intersection(path.parents):
        raise RunError(
            f"Another process has taken over {folder} while this one stood still. Let that one "
            "go on, or run the same command again once it has ended."
        )


def is_locked(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if time.time() - (folder / LEASE).stat().st_mtime < LEASE_SECONDS:
            return True
    return (folder / LOCK).exists() and isinstance(_refusal(folder), filelock.Timeout)


def has_locks(folder: Path) -> bool:
    """Whether the system can lock a file there. Lustre, unless mounted with `flock`, cannot."""
    refusal = _refusal(folder)
    return refusal is None or refusal.errno not in NO_LOCKS


def _refusal(folder: Path) -> OSError | None:
    """Why the folder cannot be locked at this instant, if it cannot."""
    try:
        with _lock(folder, 0):
            return None
    except OSError as error:
        return error


def _lock(folder: Path, patience: float) -> filelock.BaseFileLock:
    # filelock's own fallback is a marker, which stays for ever if its holder is killed.
    return filelock.FileLock(folder / LOCK, patience, fallback_to_soft=False)
