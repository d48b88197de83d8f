"""A checkpoint: arrays by their path, such as `psi/params/params/weights`, and a JSON record."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jaxtyping import PyTree

from ansatz.core.wavefunction import Wavefunction
from vmc.storage.folder import FORMAT_VERSION, RESULT, RunFolder, check_format
from vmc.support.errors import InputError


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _checksum(arrays: dict[str, np.ndarray], record: str) -> str:
    digest = hashlib.sha256(record.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def encode(trees: dict[str, PyTree], record: dict[str, Any]) -> bytes:
    """The bytes of a checkpoint. `trees` are by the prefix of their arrays' names."""
    arrays = {
        prefix + _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for prefix, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    text = json.dumps(record)
    content = {"arrays": arrays, "record": text, "sha256": _checksum(arrays, text)}
    return serialization.msgpack_serialize({"format": FORMAT_VERSION, **content}, in_place=True)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    arrays: dict[str, np.ndarray]
    record: dict[str, Any]

    @classmethod
    def decode(cls, folder: Path, data: bytes) -> "Checkpoint | None":
        """The checkpoint that these bytes hold, or None if they are damaged."""
        try:
            content = serialization.msgpack_restore(data)
            check_format(content["format"], folder)
            if content["sha256"] != _checksum(content["arrays"], content["record"]):
                return None
        except InputError:
            raise
        except Exception:  # Damaged bytes can fail in any way inside msgpack and NumPy.
            return None
        return cls(folder, content["arrays"], json.loads(content["record"]))

    @property
    def step(self) -> int:
        return len(self.record["history"])

    @property
    def stage(self) -> int:
        return self.record["stage"]

    def as_start(self) -> "Checkpoint":
        """The same, for the first stage of another run."""
        return dataclasses.replace(self, record=self.record | {"stage": 0})

    def restored(self, like: PyTree, prefix: str = "") -> PyTree:
        """The stored arrays, in a tree with the shapes and dtypes of `like`."""

        def of_leaf(path: tuple, leaf: jax.Array) -> Any:
            if _is_key(leaf):
                return jax.random.wrap_key_data(jnp.asarray(self.arrays[prefix + _name(path)]))
            return self._fitting(prefix + _name(path), leaf)

        return jax.tree.map_with_path(of_leaf, like)

    def variables_for(self, psi: Wavefunction) -> PyTree:
        """The stored variables, if they fit.

        Precision may change, real may become complex, and new biases start at zero.
        """
        wanted = {"psi/" + _name(path): leaf for path, leaf in jax.tree.leaves_with_path(psi)}
        for name in self.arrays.keys() - wanted:
            if name.startswith("psi/"):
                raise self._misfit(name, None)
        zeros = {k: np.zeros(x.shape, x.dtype) for k, x in wanted.items() if k.endswith("bias")}
        return dataclasses.replace(self, arrays=zeros | self.arrays).restored(psi, "psi/").variables

    def _fitting(self, name: str, leaf: jax.Array) -> np.ndarray:
        old = self.arrays.get(name)
        if old is None or old.shape != leaf.shape:
            raise self._misfit(name, leaf)
        if not np.can_cast(old.dtype, leaf.dtype, "same_kind"):
            raise self._misfit(name, leaf)
        return old.astype(leaf.dtype)

    def _misfit(self, name: str, leaf: jax.Array | None) -> InputError:
        was, now = (
            "absent" if x is None else f"{x.dtype}{list(x.shape)}"
            for x in (self.arrays.get(name), leaf)
        )
        return InputError(
            f"{name} is {was} in the checkpoint of {self.folder}, and {now} in this model. Use the "
            "same lattice and model as that run."
        )


def newest_sound(folder: RunFolder) -> tuple[Checkpoint | None, list[str]]:
    """The newest checkpoint that is not damaged, and a warning for each newer one."""
    warnings: list[str] = []
    for path in folder.checkpoints():
        try:
            data = path.read_bytes()
        except FileNotFoundError:  # A live run has just replaced it.
            return newest_sound(folder)
        if checkpoint := Checkpoint.decode(folder.path, data):
            return checkpoint, warnings
        warnings.append(f"The checkpoint {path} is damaged, so an earlier state is used.")
    return None, warnings


def latest(folder: RunFolder) -> tuple[Checkpoint, list[str]]:
    """The newest sound checkpoint of a run that must have one, and any warnings about it."""
    checkpoint, warnings = newest_sound(folder)
    if checkpoint is None:
        sound = " that is not damaged" if warnings else ""
        afresh = f", without its {RESULT}" if (folder.path / RESULT).exists() else ""
        raise InputError(
            f"{folder.path} holds no checkpoint{sound}. Name the folder of a run that has "
            f"started, or run that one again{afresh}."
        )
    if lost := lost_end_warning(folder, checkpoint):
        warnings.append(lost)
    return checkpoint, warnings


def lost_end_warning(folder: RunFolder, checkpoint: Checkpoint) -> str | None:
    """A warning, if the run has finished and this is not its final state."""
    result = folder.sound_result()
    if result is None or result["steps"] == checkpoint.step:
        return None
    return (
        f"{folder.path} finished at step {result['steps']}, and its newest sound checkpoint is "
        f"of step {checkpoint.step}. Repeat the command that made it, which takes the lost steps "
        "again."
    )
