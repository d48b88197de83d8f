"""The device that a program is shaped for, and the choices that depend on it.

Nothing else asks JAX which device there is. So a program for a GPU can be built, compiled and
tested on a machine that has none.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from samplers.support import limits

CPU_BUDGET = 12 * 10**8
# Larger chunks gain nothing on a CPU, whose caches they overflow.
CPU_CACHE_BUDGET = 2**28
LARGEST_CHUNK = 2**16
# Four complex numbers in double precision.
ENTRY_BYTES = 64
# JAX takes this much of a card, unless one of these variables says otherwise.
CARD_SHARE = 0.75
SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One device of a run.

    is_cpu: if not, a program runs through from start to end without waiting for the host. Its
        loops then have known lengths, and nothing branches on a value.
    memory: the bytes that it can hold. Not what is free now, or no run could be repeated.
    cores: how many threads a CPU's kernels may use, or 0 to do without kernels.
    count: how many such devices share the run.
    """

    is_cpu: bool
    memory: int
    cores: int = 0
    count: int = 1

    @property
    def has_kernels(self) -> bool:
        """Whether the kernels written for a CPU can be called. They take 64-bit numbers."""
        return self.cores > 0 and jax.dtypes.canonicalize_dtype(float) == jnp.float64

    def proposals_per_turn(self, cache: PyTree) -> int:
        """Within a turn of the loop, a GPU updates the cache as it reads it for the next ratio.

        That pays where each chain caches vectors. With matrices it only lengthens the compiling.
        """
        ranks = [leaf.ndim for leaf in jax.tree.leaves(cache)]
        return 6 if not self.is_cpu and ranks and max(ranks) <= 2 else 1

    @property
    def sites_per_turn(self) -> int:
        """Of a loop along a chain. Half of a short turn's launches go to the loop itself."""
        return 1 if self.is_cpu else 8

    def entries_that_fit(self, on_cpu: int) -> int:
        """How many matrix elements to handle at once, each with its ratio and its products."""
        return on_cpu if self.is_cpu else self.memory // 8 // ENTRY_BYTES

    def rows_that_fit(self, row_bytes: int, cpu_budget: int = CPU_BUDGET) -> int:
        """The largest power of two of rows within an eighth of the memory."""
        budget = min(self.memory // 8, cpu_budget) if self.is_cpu else self.memory // 8
        return min(2 ** int(math.log2(max(budget // max(row_bytes, 1), 1))), LARGEST_CHUNK)

    def unfused_loop(
        self, turns: int, body: Callable[[Array, PyTree], PyTree], carry: PyTree
    ) -> PyTree:
        """A loop that on a CPU is not unrolled, even for one turn, nor fused with its neighbours.

        There a kernel vectorises only while it is simple, and fusion ignores barriers.
        """
        if not self.is_cpu:
            return jax.lax.fori_loop(0, turns, body, carry)
        bound = jax.lax.optimization_barrier(jnp.asarray(turns, jnp.int32))
        return jax.lax.fori_loop(jnp.zeros_like(bound), bound, body, carry)

    def loop_up_to(
        self, turns: Array, most: tuple[int, int], body: Callable[..., PyTree], carry: PyTree
    ) -> PyTree:
        """A loop whose length is found on the device. Further turns must do no harm.

        most: a number of groups, and the turns in each. A GPU waits once for each group, and
            runs the whole of every group that it begins.
        """
        if self.is_cpu:
            return jax.lax.fori_loop(0, turns, body, carry)
        groups, size = most
        if groups == 1:
            return jax.lax.fori_loop(0, size, body, carry)

        def of_group(group: Array, carry: PyTree) -> PyTree:
            def run(carry: PyTree) -> PyTree:
                return jax.lax.fori_loop(0, size, lambda k, x: body(group * size + k, x), carry)

            return jax.lax.cond(group * size < turns, run, lambda carry: carry, carry)

        return jax.lax.fori_loop(0, groups, of_group, carry)

    def loop_while(
        self,
        goes_on: Callable[[PyTree], Array],
        body: Callable[[PyTree], PyTree],
        carry: PyTree,
        usual: int,
    ) -> PyTree:
        """A loop that ends on a condition, after `usual` turns or fewer as a rule.

        A GPU takes those without asking, so they must do no harm. It then waits only once.
        """
        if not self.is_cpu:
            carry = jax.lax.fori_loop(0, usual, lambda _, carry: body(carry), carry)
        return jax.lax.while_loop(goes_on, body, carry)

    def apart(self, tree: PyTree) -> PyTree:
        """On a CPU, keep these arrays from being computed anew by each kernel that reads them.

        A GPU would rather do that than launch one more kernel.
        """
        return jax.lax.optimization_barrier(tree) if self.is_cpu else tree


H100 = Hardware(is_cpu=False, memory=int(CARD_SHARE * 80 * 2**30))

# JAX keeps what it has traced apart for each value of this.
_assumed: Any = jax.make_user_context(None)


def hardware() -> Hardware:
    """The device that the program being traced is for."""
    return _assumed.value or _present()


def shaped_for(assumed: Hardware) -> contextlib.AbstractContextManager:
    """Within this, programs are shaped for the `assumed` device, whichever runs them."""
    return _assumed(assumed)


def card_share() -> float:
    chosen = filter(None, map(os.environ.get, SHARE_VARIABLES))
    return float(next(chosen, CARD_SHARE))


@functools.cache
def _present() -> Hardware:
    count = jax.device_count()
    if jax.default_backend() == "cpu":
        cores = max(limits.core_count() // jax.local_device_count(), 1)
        memory = limits.host_memory() // jax.local_device_count()
        has_threads = os.name == "posix"  # The kernels start theirs through POSIX.
        return Hardware(is_cpu=True, memory=memory, cores=cores if has_threads else 0, count=count)
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return Hardware(is_cpu=False, memory=limit, count=count)
    # The `platform` allocator keeps no account.
    smallest = min((card.memory for card in limits.cards()), default=limits.host_memory())
    return Hardware(is_cpu=False, memory=int(card_share() * smallest), count=count)
