"""A run's folder: config.toml, log.jsonl, checkpoints/ and result.json."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tomli_w
from flax import serialization

from vmc.config_file import Table
from vmc.errors import InputError
from vmc.result import Result
from vmc.step import State

FORMAT_VERSION = 1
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
        """Arrays by their path in the state, such as `psi/params/params/weights`."""
        arrays = {
            jax.tree_util.keystr(path, simple=True, separator="/"): _as_numpy(leaf)
            for path, leaf in jax.tree.leaves_with_path(state)
        }
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        _write_atomically(
            self.path / CHECKPOINTS / f"step_{int(state.step):08d}.msgpack",
            serialization.msgpack_serialize({"format": FORMAT_VERSION, "arrays": arrays}),
        )

    def save_result(self, result: Result) -> None:
        text = json.dumps(result.summary(), indent=2, allow_nan=False) + "\n"
        _write_atomically(self.path / RESULT, text.encode())


def _as_numpy(leaf: jax.Array) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def _write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
