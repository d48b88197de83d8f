"""The files of a run's folder. Nothing here needs JAX."""

import contextlib
import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from vmc.config_file import Table
from vmc.errors import InputError, RunError

FORMAT_VERSION = 1
CONFIG, LOG, CHECKPOINTS, RESULT = "config.toml", "log.jsonl", "checkpoints", "result.json"
INFO, OBSERVABLES, LOCK = "run.json", "observables.json", ".lock"
CHECKPOINTS_KEPT = 2
# `vmc status` holds a lock for an instant to see whether it is free.
LOCK_PATIENCE = 1.0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def holds_run(self) -> bool:
        return (self.path / INFO).is_file()

    def required(self) -> "RunFolder":
        if not self.holds_run:
            raise InputError(
                f"{self.path} is not a run: it has no {INFO}. Name the folder that "
                "vmc run got as --out, or one of a sweep's runs/."
            )
        return self

    def config(self) -> Table:
        """As the run has it. config.toml is a copy, which its user may have edited."""
        return tomllib.loads(self.info()["config"])

    def info(self) -> Table:
        info = read_json(self.path / INFO)
        check_format(info["format"], self.path)
        return info

    def result(self) -> Table | None:
        return read_json(self.path / RESULT) if (self.path / RESULT).exists() else None

    def observables(self) -> Table | None:
        return read_json(self.path / OBSERVABLES) if (self.path / OBSERVABLES).exists() else None

    def log(self) -> list[Table]:
        """Without a last line that is still being written."""
        path = self.path / LOG
        return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []

    def steps_logged(self) -> int:
        return (self.path / LOG).read_bytes().count(b"\n") if (self.path / LOG).exists() else 0

    def checkpoints(self) -> list[Path]:
        """The newest first."""
        return sorted((self.path / CHECKPOINTS).glob("step_*.msgpack"), reverse=True)

    def create(self, config: Table, info: Table) -> None:
        found = [name for name in (CONFIG, LOG, CHECKPOINTS, RESULT) if (self.path / name).exists()]
        if found:
            raise InputError(
                f"--out {self.path} already holds a {found[0]}, which a new run would overwrite. "
                "Nothing was changed. Choose another folder."
            )
        self.save(config, {"format": FORMAT_VERSION, **info})

    def save(self, config: Table, info: Table) -> None:
        """A stored result no longer describes a run that goes on."""
        (self.path / RESULT).unlink(missing_ok=True)
        text = tomli_w.dumps(config)
        write_json(self.path / INFO, info | {"config": text})
        write_atomically(self.path / CONFIG, text.encode())

    def write_log(self, rows: list[Table], append: bool) -> None:
        lines = "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()
        if not append:
            return write_atomically(self.path / LOG, lines)
        with _writing(self.path / LOG), open(self.path / LOG, "ab") as file:
            file.write(lines)

    def save_checkpoint(self, step: int, data: bytes) -> None:
        """Later ones are damaged, or belong to steps that were rolled back."""
        path = self.path / CHECKPOINTS / f"step_{step:010d}.msgpack"
        write_atomically(path, data)
        kept = [other for other in self.checkpoints() if other <= path][:CHECKPOINTS_KEPT]
        for stale in {*self.checkpoints(), *path.parent.glob("*.partial")} - {*kept}:
            stale.unlink()


def check_format(version: int, folder: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this psigrad reads up to "
            f"{FORMAT_VERSION}. Upgrade psigrad."
        )


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and keep other processes out. The system unlocks it if this one dies."""
    lock = filelock.FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(LOCK_PATIENCE)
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


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / LOCK, blocking=False):
            return False
    except OSError as error:  # Someone else's folder cannot be locked at all.
        return isinstance(error, filelock.Timeout)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        cure = "Restore it" if path.name == INFO else "Delete it, and it will be made again"
        raise InputError(f"{path} is not valid JSON ({error}). {cure}.") from None


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact. Make room "
            "or grant access, and run the same command again."
        ) from None
