"""The quantum geometric tensor: as a matrix, as a sample-space Gram matrix, and as a product."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.derivatives.batched import (
    flatten_batch,
    for_each_part,
    normalised_weights,
    pull_back,
    push_forward,
    sample_gradients,
    without_nodes,
)
from ansatz.derivatives.coordinates import Coordinates
from ansatz.derivatives.factors import FactoredGradient
from ansatz.geometry.gram import Group, Outer, Summed, Written, held_products, jacobian_products
from ansatz.geometry.solve_space import CG_STEPS, CG_TOLERANCE, SolveSpace, choose_solve_space
from ansatz.numerics.centring import centred, centred_cotangent, centred_products, centred_rows
from ansatz.numerics.cholesky import rough_inverse
from ansatz.numerics.chunking import map_chunks, sum_chunks
from ansatz.numerics.conjugate_gradients import conjugate_gradients
from ansatz.numerics.inspection import tree_bytes
from ansatz.numerics.products import contract, dot
from ansatz.numerics.pullback import is_complex
from ansatz.numerics.sharding import ONE_DEVICE, Shards
from samplers.support.hardware import CPU_CACHE_BUDGET, hardware
from samplers.support.pytree import pytree, static

# A larger block recomputes fewer gradients.
CHUNKS_PER_BLOCK = 4
NARROW_GROUP = 2048
# Of memory for each entry of a tile of products, which then takes a sixteenth of it at most.
TILE_BYTES = 16 * 16


@pytree
class GeometricTensor:
    """S = A†A, where A = √p (O − ⟨O⟩) is the centred Jacobian of log ψ in `coordinates`.

    In real coordinates this is the real part of the quantum geometric tensor. Matrices come back in
    the precision of the weights or the model, whichever is higher.

    block_size: the samples whose Jacobian a device holds at once, beside that of one chunk.
    scale: a tree of positive factors that multiply the columns of A, or None.
    product_dtype: the real dtype in which Jacobians are multiplied, if above the model's.
    held: O − ⟨O⟩ of this device's samples in groups of columns, if `holding` has kept it.
    factors: their O as `FactoredGradient` gives it for each leaf, if `ready_for` has kept that.
    """

    psi: Wavefunction
    configs: Array
    weights: Float[Array, " samples"]
    scale: PyTree | None
    coordinates: Coordinates = static()
    block_size: int = static()
    shards: Shards = static(default=ONE_DEVICE)
    product_dtype: str = static(default="float32")
    held: list[Array] | None = None
    factors: list[list[Array]] | None = None

    @property
    def is_worth_holding(self) -> bool:
        """Once a Jacobian outgrows a CPU's caches, running the network again beats reading it."""
        rows = self.shards.share(len(self.configs)) * self.coordinates.rows_per_sample
        small = rows * tree_bytes(self.psi.params) <= CPU_CACHE_BUDGET
        return small or self.psi.model.has_costly_gradients or not hardware().is_cpu

    @property
    def is_factored(self) -> bool:
        """Whether `gram` does without the Jacobian, or without that of some dense layers."""
        return bool(self.psi.fast_gram) or any(self._gradient.layers)

    def ready_for(self, space: SolveSpace) -> "GeometricTensor":
        """The same tensor, with its Jacobian held if a solve there gains by that."""
        if space == "parameters" or (space == "samples" and not self.is_factored):
            return self.holding() if self.is_worth_holding else self
        own = self._own_samples()[0]
        is_real = not any(map(is_complex, jax.tree.leaves(self.psi.params)))
        if space == "cg" or self.psi.fast_gram or not is_real or len(own) > self.block_size:
            return self
        return dataclasses.replace(self, factors=self._factors_of(own))

    def holding(self) -> "GeometricTensor":
        """The same tensor. If the Jacobian fits one block, it is formed once for every use."""
        configs, weights = self._own_samples()
        if len(configs) > self.block_size or self.scale is not None:
            return self
        rows = map_chunks(self._rows, configs, self.psi.chunk_size)
        held = [centred_rows(group, weights, self.shards.total) for group in rows]
        return dataclasses.replace(self, held=held)

    def ravel(self, tangent: PyTree) -> Array:
        """A tree shaped like the parameters as a vector, in the order of `dense`."""
        return self.coordinates.to_columns(self._like_params(tangent))

    def unravel(self, vector: Array) -> PyTree:
        """The inverse of `ravel`."""
        return self.coordinates.from_columns(vector, self.psi.params)

    def __matmul__(self, tangent: PyTree) -> PyTree:
        """S·δ, for δ shaped like the parameters, without forming any matrix."""
        return self.vjp(self.weights * self.jvp(self._like_params(tangent)))

    def solve(
        self,
        vector: PyTree,
        shift: float | Array,
        tolerance: float = CG_TOLERANCE,
        max_steps: int = CG_STEPS,
    ) -> tuple[PyTree, Array]:
        """(S + shift)⁻¹ · vector, and the relative residual reached."""
        return _solved(self, self._like_params(vector), shift, tolerance, max_steps)

    def solve_in(
        self, space: SolveSpace, vector: PyTree, shift: Any, tolerance: Any, max_steps: Any
    ) -> tuple[PyTree, Array]:
        """By conjugate gradients, which need only a step or two after a matrix's inverse.

        Over the samples that is (S + λ)⁻¹ = (1 − A†(AA† + λ)⁻¹A)/λ. Alone, this difference would
        lose most digits in single precision.
        """

        def times(flat: Array) -> Array:
            return self.ravel(self @ self.unravel(flat))

        guess: Callable[[Array], Array] = jnp.asarray
        if space == "parameters":
            matrix = self.dense()
            times, guess = functools.partial(dot, matrix), self._inverse(matrix, shift)[0]
        elif space == "samples":
            gram = self.gram()
            inverse, used = self._inverse(self.shards.joined(gram, gram.shape[1]), shift)

            def guess(flat: Array) -> Array:
                rows = self.to_gram_rows(self.jvp(self.unravel(flat)))
                seen = self.from_gram_rows(inverse(self.shards.joined(rows, gram.shape[1])))
                return (flat - self.ravel(seen)) / used

        solution, residual = conjugate_gradients(
            lambda flat: times(flat) + shift * flat, self.ravel(vector), tolerance, max_steps, guess
        )
        return self.unravel(solution), residual

    def _inverse(self, matrix: Array, shift: Array) -> tuple[Callable[[Array], Array], Array]:
        rounding = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(self.psi.params))
        return rough_inverse(matrix, shift, rounding)

    def to_gram_rows(self, values: Array) -> Array:
        """√p times a value for each sample, in the order of this device's rows of `gram`."""
        return self.coordinates.to_rows(self.shards.own_terms(jnp.sqrt(self.weights) * values))

    def from_gram_rows(self, rows: Array) -> PyTree:
        """A† times a vector over all the rows of `gram`."""
        values = jax.vmap(self.coordinates.from_rows)(rows.reshape(self.shards.count, -1))
        return self.vjp(jnp.sqrt(self.weights) * values.ravel()[: len(self.weights)])

    def dense(self) -> Array:
        """S as a matrix over the parameters."""
        rows_of = self._centred_rows()

        def of_block(block: tuple[Array, Array], counted: Array) -> Array:
            configs, weights = block
            rows = jnp.concatenate(rows_of(configs), axis=-1)
            roots = jnp.sqrt(jnp.where(counted, weights, 0)).astype(rows.real.dtype)
            rows = jax.lax.optimization_barrier(rows * roots[:, None, None])
            return self._widen(contract("bpi,bpj->ij", rows.conj(), rows))

        return self.shards.total(sum_chunks(of_block, self._own_samples(), self.block_size))

    def gram(self) -> Array:
        """A A† as a matrix over the samples. It has the same nonzero eigenvalues as S.

        Each of several devices gets its own rows. The columns follow the rows of all, device by
        device, and padding is zero.
        """
        shards, weights = self.shards, self.shards.padded(self.weights, "constant")
        products = self._row_products(shards.padded(self.configs, "edge"), weights)
        # Even rows that were centred in float32 are centred here, where the rounding is smaller.
        over_devices = functools.partial(shards.joined, length=len(weights))
        products = centred_products(self._widen(products), weights, over_devices)
        roots, (parts, share) = jnp.sqrt(weights), products.shape[:2]
        products = products * (shards.own(roots)[0][:, None, None] * roots)
        by_device = products.reshape(parts * share, parts, shards.count, share).swapaxes(1, 2)
        return by_device.reshape(parts * share, -1)

    def _row_products(self, configs: Array, weights: Array) -> Array:
        """O O†, less any constant in the rows, with axes (part, own sample, part, sample)."""
        factorised, shards = self.psi.fast_gram, self.shards
        if factorised and self.scale is None:
            dtype = jnp.finfo(self.psi.network_dtype(configs)).dtype
            dtype = jnp.promote_types(dtype, self.product_dtype)
            own = shards.own(configs)[0]
            products = factorised.gram(self.psi.variables, own, configs, dtype)
            return hardware().apart(products)[None, :, None, :]
        if self.held is not None:
            columns = [shards.by_columns(rows, len(configs)) for rows in self.held]
            products = held_products(_joined(columns), shards)
        else:
            products = jacobian_products(self._groups, configs, weights, self.block_size, shards)
        return products if self.coordinates is Coordinates.COMPLEX else products.real

    def jvp(self, tangent: PyTree) -> Array:
        """(O − ⟨O⟩)·δ for each sample."""
        if self.held is not None:
            groups = zip(self.held, self.coordinates.column_groups(tangent), strict=True)
            rows = sum(contract("bpi,i->bp", *group) for group in groups)
            rows = self.shards.joined(rows, len(self.configs))
            return self._widen(self.coordinates.from_rows(rows.T.ravel()))
        tangent = self.scaled(tangent)
        if self.factors is None:
            values = self.shards.map(lambda own: push_forward(self.psi, own, tangent), self.configs)
        else:
            rows = self.shards.joined(self._through_factors(tangent), len(self.configs))
            values = self.coordinates.from_rows(rows.T.ravel())
        return centred(values, self.weights)

    def _through_factors(self, tangent: PyTree) -> Array:
        """O·δ for this device's samples, with axes (sample, part)."""
        each = zip(self._gradient.layers, self.factors or (), jax.tree.leaves(tangent), strict=True)
        return sum(  # type: ignore[return-value]
            (contract("spti,ij->sptj", arrays[0], layer.arranged(leaf)) * arrays[1]).sum((2, 3))
            if layer
            else contract("spi,i->sp", arrays[0], leaf.ravel())
            for layer, arrays, leaf in each
        )

    def vjp(self, values: Array) -> PyTree:
        """Σₛ (O − ⟨O⟩)† v, the real part of it at real leaves: the adjoint of `jvp`."""
        if self.held is not None:
            own = self.shards.own_terms(values)
            rows = self.coordinates.to_rows(own).reshape(-1, len(own)).T.ravel().conj()
            groups = [
                dot(rows.astype(held.dtype), held.reshape(len(rows), -1)) for held in self.held
            ]
            return self.unravel(self.shards.total(jnp.concatenate(groups)).conj())
        return self.scaled(self.pull_uncentred(centred_cotangent(values, self.weights)))

    def pull_uncentred(self, values: Array) -> PyTree:
        """Σₛ O† v, with no scale."""
        configs, own = self._own_samples()[0], self.shards.own_terms(values)
        if self.factors is None:
            return self.shards.total(
                pull_back(self.psi, configs, own.conj(), conjugate=True, real=True)
            )
        like = jax.eval_shape(self._through_factors, self.psi.params)
        rows = self.coordinates.to_rows(own).reshape(-1, len(own)).T.astype(like.dtype)
        return self.shards.total(
            jax.linear_transpose(self._through_factors, self.psi.params)(rows)[0]
        )

    def scaled(self, tree: PyTree) -> PyTree:
        return tree if self.scale is None else jax.tree.map(operator.mul, tree, self.scale)

    def _own_samples(self) -> tuple[Array, Array]:
        return self.shards.own(self.configs)[0], self.shards.own_terms(self.weights)

    def _like_params(self, tangent: PyTree) -> PyTree:
        def cast(leaf: Array | None, new: Any) -> Array | None:
            if leaf is None:
                return None
            if jnp.shape(new) != leaf.shape or (is_complex(new) and not is_complex(leaf)):
                raise ValueError(
                    f"The vector has a leaf {jnp.result_type(new)}{list(jnp.shape(new))}, expected "
                    f"{leaf.dtype}{list(leaf.shape)} as in the parameters. At a real leaf, take "
                    "the real part."
                )
            return jnp.asarray(new, leaf.dtype)

        return jax.tree.map(cast, self.psi.params, tangent, is_leaf=lambda node: node is None)

    def _widen(self, array: Array) -> Array:
        return array.astype(jnp.promote_types(array.dtype, self.weights.dtype))

    def _as_rows(self, gradients: PyTree) -> list[Array]:
        """Groups of columns of the Jacobian, each of shape (samples, rows per sample, columns)."""
        groups = self.coordinates.column_groups(self.scaled(gradients), batch_axes=2)
        return [self._for_products(group.conj()) for group in groups]

    def _for_products(self, array: Array) -> Array:
        return array.astype(jnp.promote_types(array.dtype, self.product_dtype))

    def _rows(self, configs: Array) -> list[Array]:
        with_phase = self.coordinates is Coordinates.SPLIT
        return self._as_rows(sample_gradients(self.psi, configs, with_phase))

    def _centred_rows(self) -> Callable[[Array], list[Array]]:
        """The function from a block of samples to its O − ⟨O⟩."""
        if held := self.held or self.holding().held:
            return lambda _: held
        parts = [self.weights, 1j * self.weights][: self.coordinates.rows_per_sample]
        means = map(self.pull_uncentred, parts)
        centre = self._as_rows(jax.tree.map(lambda *parts: jnp.stack(parts)[None], *means))
        return lambda configs: map_chunks(
            lambda chunk: list(map(operator.sub, self._rows(chunk), centre)),
            configs,
            self.psi.chunk_size,
        )

    @functools.cached_property
    def _gradient(self) -> FactoredGradient:
        return FactoredGradient.of(self.psi, self.configs, self.coordinates is Coordinates.SPLIT)

    def _factors_of(self, configs: Array) -> list[list[Array]]:
        gradient, with_phase = self._gradient, self.coordinates is Coordinates.SPLIT

        def of_row(config: Array) -> PyTree:
            return for_each_part(functools.partial(gradient.at, config), with_phase)

        of_chunk = functools.partial(self.psi.for_each_row, of_row)
        return map_chunks(of_chunk, configs, self.psi.chunk_size)

    def _groups(self, configs: Array) -> list[Group]:
        """This device's share of the columns of O, for every one of `configs`."""

        def traded(own: Array) -> Array:
            return self.shards.by_columns(own, len(configs))

        leaves = self.factors or self._factors_of(self.shards.own(configs)[0])
        leaves = jax.tree.map(self._for_products, leaves)
        scales = jax.tree.leaves(self.scale) or [None] * len(leaves)
        written, factored = [], list[Group]()
        for layer, arrays, scale in zip(self._gradient.layers, leaves, scales, strict=True):
            if layer is None:
                written.append(traded(arrays[0] if scale is None else arrays[0] * scale.ravel()))
                continue
            left, right = self.shards.joined(arrays[0], len(configs)), traded(arrays[1])
            if scale is not None:
                factored.append(Summed(left, right, self.shards.own(layer.arranged(scale).T)[0].T))
            elif left.shape[2] == 1:
                factored.append(Outer(left[:, :, 0], right[:, :, 0]))
            else:
                factored.append(Summed(left, right, None))
        return [*_joined(written), *factored]


@jax.jit
def _solved(
    tensor: GeometricTensor, vector: PyTree, shift: Array, tolerance: Array, max_steps: Array
) -> tuple[PyTree, Array]:
    space = choose_solve_space("auto", tensor.psi, tensor.configs, tensor.scale is not None)
    return tensor.ready_for(space).solve_in(space, vector, shift, tolerance, max_steps)


def _joined(columns: list[Array]) -> list[Written]:
    """Narrow groups as one, for which a copy costs less than a product each."""
    narrow = [group for group in columns if group.shape[-1] < NARROW_GROUP]
    wide = [group for group in columns if group.shape[-1] >= NARROW_GROUP]
    return list(map(Written, wide + ([jnp.concatenate(narrow, axis=-1)] if narrow else [])))


def pick_block_size(psi: Wavefunction, coordinates: Coordinates) -> int:
    """How many samples' Jacobians to hold at once."""
    fitting = hardware().rows_that_fit(coordinates.rows_per_sample * tree_bytes(psi.params))
    if (devices := hardware().count) > 1:  # Each holds the products of all of their blocks.
        side = math.isqrt(hardware().memory // TILE_BYTES)
        fitting = min(fitting, max(side // (devices * coordinates.rows_per_sample), 1))
    if psi.model.has_costly_gradients:
        return fitting
    return min(CHUNKS_PER_BLOCK * psi.model_rows, fitting)


def geometric_tensor(
    model: Any,
    params: PyTree,
    configs: Array,
    weights: Array | None = None,
    chunk_size: int | None = None,
) -> GeometricTensor:
    """The quantum geometric tensor over samples of |ψ|², or over states with given `weights`.

    Its public methods are `dense()`, `gram()`, `@`, `solve`, `ravel` and `unravel`.
    """
    rows, batch_shape = flatten_batch(configs)
    psi = bind(model, params, rows, chunk_size)
    coordinates = Coordinates.of(psi, rows)
    if weights is None:
        weights = jnp.ones(batch_shape, jnp.finfo(psi.network_dtype(rows)).dtype)
    weights = normalised_weights(weights, batch_shape)
    block_size = pick_block_size(psi, coordinates)
    return GeometricTensor(
        psi, without_nodes(rows, weights), weights, None, coordinates, block_size
    )
