"""A state as arrays by their path in it, such as `psi/params/params/weights`."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from flax import serialization
from jaxtyping import PyTree

from ansatz.wavefunction import Wavefunction
from vmc.errors import InputError

FORMAT_VERSION = 1


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def encode(state: PyTree) -> bytes:
    def as_numpy(leaf: jax.Array) -> np.ndarray:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    arrays = {_name(path): as_numpy(leaf) for path, leaf in jax.tree.leaves_with_path(state)}
    return serialization.msgpack_serialize({"format": FORMAT_VERSION, "arrays": arrays})


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            return cls(path, serialization.msgpack_restore(path.read_bytes())["arrays"])
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path} is damaged ({error}). Use another run.") from None

    def variables_for(self, psi: Wavefunction) -> PyTree:
        """The stored variables, if they fit. Precision may change, and real may become complex."""
        stored = {k.removeprefix("psi/"): v for k, v in self.arrays.items() if k.startswith("psi/")}
        wanted = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(psi)}
        for name in sorted(stored.keys() | wanted.keys()):
            old, new = stored.get(name), wanted.get(name)
            if (
                old is None
                or new is None
                or old.shape != new.shape
                or not np.can_cast(old.dtype, new.dtype, "same_kind")
            ):
                was, now = (
                    "absent" if x is None else f"{x.dtype}{list(x.shape)}" for x in (old, new)
                )
                raise InputError(
                    f"start_from: {name} is {was} in {self.path}, and {now} in this model. Use the "
                    "same lattice and model as that run."
                )
        leaves = [stored[name].astype(leaf.dtype) for name, leaf in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(psi), leaves).variables
