"""Work on a batch, shared among the devices of a mesh's sample axis."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ansatz.numerics.chunking import batch_length

SAMPLES = "samples"


@dataclasses.dataclass(frozen=True)
class Shards:
    """The devices of a `jax.shard_map` over `SAMPLES`, each of which holds the whole batch.

    A device works on its own run of rows. Where `count` does not divide the batch, the last row is
    repeated as padding, so any count gives the same result. One device needs no mesh.
    """

    count: int = 1

    @property
    def index(self) -> Array | int:
        """Of this device."""
        return 0 if self.count == 1 else jax.lax.axis_index(SAMPLES)

    def share(self, length: int) -> int:
        return -(-length // self.count)

    def own(self, batch: PyTree) -> tuple[PyTree, Bool[Array, " share"]]:
        """This device's rows, and which of them are not padding."""
        length = batch_length(batch)
        if self.count == 1:
            return batch, jnp.ones(length, bool)
        share = self.share(length)
        rows = self.index * share + jnp.arange(share, dtype=jnp.int32)
        return jax.tree.map(lambda x: x[jnp.minimum(rows, length - 1)], batch), rows < length

    def own_terms(self, values: Array) -> Array:
        """This device's entries of a vector to be summed over, with zeros as padding."""
        own, is_real_row = self.own(values)
        return jnp.where(is_real_row, own, 0)

    def joined(self, own: PyTree, length: int) -> PyTree:
        """Every device's rows, as one batch."""
        if self.count == 1:
            return own
        return jax.tree.map(lambda x: jax.lax.all_gather(x, SAMPLES, tiled=True)[:length], own)

    def map(self, fun: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
        """`fun(batch)`, for a `fun` that treats rows independently."""
        return self.joined(fun(self.own(batch)[0]), batch_length(batch))

    def total(self, tree: PyTree) -> PyTree:
        """The sum over the devices."""
        return tree if self.count == 1 else jax.lax.psum(tree, SAMPLES)

    def own_total(self, array: Array, axis: int) -> Array:
        """This device's part of the sum over the devices, cut evenly along an axis."""
        if self.count == 1:
            return array
        return jax.lax.psum_scatter(array, SAMPLES, scatter_dimension=axis, tiled=True)

    def padded(self, array: Array, mode: str) -> Array:
        """With rows added, as `jnp.pad` makes them, until the devices' shares are equal."""
        return jnp.pad(array, [(0, -len(array) % self.count)] + [(0, 0)] * (array.ndim - 1), mode)

    def by_columns(self, own: Array, length: int) -> Array:
        """Trade some rows of every column for every row of some columns, padded with zeros."""
        if self.count == 1:
            return own
        padding = [(0, 0)] * (own.ndim - 1) + [(0, -own.shape[-1] % self.count)]
        traded = jax.lax.all_to_all(jnp.pad(own, padding), SAMPLES, own.ndim - 1, 0, tiled=True)
        return traded[:length]


ONE_DEVICE = Shards()
