"""A run's folder: config.toml, log.jsonl, checkpoints/ and result.json."""

import json
import os
from pathlib import Path
from typing import Any

import tomli_w

from vmc.checkpoint import Checkpoint, encode
from vmc.config_file import Table, read_config
from vmc.errors import InputError
from vmc.result import Result
from vmc.step import State

CONFIG, LOG, CHECKPOINTS, RESULT = "config.toml", "log.jsonl", "checkpoints", "result.json"


class RunFolder:
    def __init__(self, path: Path, config: Table, fingerprint: str) -> None:
        self.path = path
        heading = f"# Fingerprint of your own code: {fingerprint}\n" if fingerprint else ""
        self._config = (heading + tomli_w.dumps(config)).encode()

    def finished_result(self) -> Result | None:
        """The stored result, if the folder holds a finished run of this very config."""
        config, result = self.path / CONFIG, self.path / RESULT
        if not (config.is_file() and result.is_file() and config.read_bytes() == self._config):
            return None
        return Result(**json.loads(result.read_bytes()))

    def claim(self) -> None:
        """Take the folder. Of two processes that try at once, only one creates config.toml."""
        taken = InputError(
            f"--out {self.path} already holds another run, or an unfinished one. Nothing was "
            "changed. Choose another folder, or delete this one."
        )
        try:
            if any((self.path / name).exists() for name in (LOG, CHECKPOINTS, RESULT)):
                raise taken
            self.path.mkdir(parents=True, exist_ok=True)
            with open(self.path / CONFIG, "xb") as file:
                file.write(self._config)
            (self.path / LOG).touch()
        except OSError as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                raise taken from None
            raise InputError(
                f"--out {self.path} cannot be used as a folder: {error.strerror}. Choose another."
            ) from None

    def append_log(self, rows: list[dict[str, Any]]) -> None:
        with open(self.path / LOG, "a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)

    def save_checkpoint(self, state: State) -> None:
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        name = f"step_{int(state.step):08d}.msgpack"
        _write_atomically(self.path / CHECKPOINTS / name, encode(state))

    def save_result(self, result: Result) -> None:
        text = json.dumps(result.summary(), indent=2, allow_nan=False) + "\n"
        _write_atomically(self.path / RESULT, text.encode())


def stored_run(path: Path) -> tuple[Table, Checkpoint]:
    """The config and the newest checkpoint of another run."""
    checkpoints = sorted((path / CHECKPOINTS).glob("step_*.msgpack"))
    if not checkpoints:
        raise InputError(
            f"start_from = {str(path)!r} holds no checkpoint. Name the folder of a finished run."
        )
    return read_config(path / CONFIG), Checkpoint.read(checkpoints[-1])


def _write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
