"""Calls from a compiled JAX program to a CPU kernel that Numba has compiled.

XLA hands a kernel a call frame, whose layout is in `call_frame.py`.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import get_cython_function_address, intrinsic

from ansatz.numerics.kernels.cache import KernelCache
from ansatz.numerics.kernels.call_frame import (
    DATA,
    DIMENSIONS,
    EXTENSION,
    METADATA,
    OLDEST_VERSION,
    OPERAND_COUNT,
    OPERANDS,
    RESULTS,
    TRAITS,
    VERSION,
)
from samplers.support.hardware import hardware

# Infinities and NaN keep their meaning, so that a kernel hands them on to be reported.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "arcp"}}
_OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # Python never calls them.
outer_kernel = numba.njit(**_OPTIONS)
# It makes no arrays. Counting the references to each row would cost more than the arithmetic.
kernel = numba.njit(**_OPTIONS, _nrt=False)
# It is written out where it is called, as passing its many arrays would cost more than its work.
inlined = numba.njit(**_OPTIONS, _nrt=False, forceinline=True)

# OpenBLAS starts threads of its own above this many real multiplications, or an eighth if complex.
_LARGEST_PRODUCT = 2**18
# Multiplications that are worth the start of a thread.
_WORK_PER_THREAD = 2 * 10**6

# The addresses of the workers. Compiled code holds none, so that it can be kept on disk.
_FAMILIES = (
    "pairs",
    "cholesky",
    "machines",
    "determinants",
    "projection",
    "local",
    "any_network",
    "gram",
)
_DTYPES = ("float64", "complex128", "float32", "complex64")
_WORKERS = (ctypes.c_int64 * (len(_FAMILIES) * len(_DTYPES)))()
llvmlite.binding.add_symbol("psigrad_workers", ctypes.addressof(_WORKERS))
_start_thread = types.ExternalFunction("pthread_create", types.intc(*[types.intp] * 4))
_join_thread = types.ExternalFunction("pthread_join", types.intc(types.intp, types.intp))
_IS_LINUX = sys.platform == "linux"
_current_core = types.ExternalFunction("sched_getcpu", types.intc())
_own_cores = types.ExternalFunction("sched_getaffinity", types.intc(*[types.intp] * 3))
_confine = types.ExternalFunction("pthread_attr_setaffinity_np", types.intc(*[types.intp] * 3))
_open_attributes = types.ExternalFunction("pthread_attr_init", types.intc(types.intp))
_close_attributes = types.ExternalFunction("pthread_attr_destroy", types.intc(types.intp))
# Room for a thread's attributes, or for a set of 1,024 cores.
_WORDS = 16


def from_scipy(library: str, name: str, argument_count: int) -> Any:
    """A routine of "blas" or "lapack", to which a kernel passes addresses."""
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    llvmlite.binding.add_symbol(f"psigrad_{name}", address)
    return types.ExternalFunction(f"psigrad_{name}", types.void(*[types.intp] * argument_count))


_real_product, _complex_product = (from_scipy("blas", name, 13) for name in ("dgemm", "zgemm"))


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.intp), generate


@intrinsic
def _workers(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = context.get_value_type(types.intp)
        return builder.ptrtoint(ir.GlobalVariable(builder.module, word, "psigrad_workers"), word)

    return types.intp(), generate


@intrinsic
def _run(typing_context: Any, function: Any, argument: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = context.get_value_type(types.intp)
        pointer = builder.inttoptr(arguments[0], ir.FunctionType(word, [word]).as_pointer())
        return builder.call(pointer, arguments[1:])

    return types.intp(types.intp, types.intp), generate


@outer_kernel
def _word(address: int, index: int) -> int:
    return numba.carray(_pointer(address), index + 1, np.int64)[index]


@outer_kernel
def _answers_query(frame: int) -> bool:
    """Whether XLA only asks which version of its interface the kernel speaks. If so, tell it."""
    extension = _word(frame, EXTENSION)
    if not extension:
        return False
    metadata = numba.carray(_pointer(_word(extension, METADATA)), (TRAITS + 1, 2), np.int32)
    metadata[VERSION, 0], metadata[VERSION, 1] = OLDEST_VERSION
    metadata[TRAITS, 0] = 0
    return True


@outer_kernel
def _buffer(frame: int, number: int) -> int:
    operands = _word(frame, OPERAND_COUNT)
    if number < operands:
        return _word(_word(frame, OPERANDS), number)
    return _word(_word(frame, RESULTS), number - operands)


@outer_kernel
def data(frame: int, number: int) -> Any:
    """A pointer to one of a call's arrays. The results are numbered on from the operands."""
    return _pointer(_word(_buffer(frame, number + 1), DATA))


@outer_kernel
def length(frame: int, number: int, axis: int) -> int:
    """The length of an axis of one of a call's arrays."""
    return _word(_word(_buffer(frame, number + 1), DIMENSIONS), axis)


@kernel
def _keep_off_this_core(attributes: np.ndarray, cores: np.ndarray) -> None:
    """Linux may queue a new thread with its parent for milliseconds, while another core idles."""
    if _IS_LINUX:
        here = _current_core()
        if 0 <= here < 64 * _WORDS and not _own_cores(0, cores.nbytes, cores.ctypes.data):
            cores[here // 64] &= ~(1 << (here % 64))
            _confine(attributes.ctypes.data, cores.nbytes, cores.ctypes.data)


@kernel
def _close(attributes: np.ndarray) -> None:
    """As a call with the array, which keeps that from being freed before."""
    _close_attributes(attributes.ctypes.data)


def _handle(frame: int) -> int:
    """Share the rows among threads, since XLA runs a foreign call on one."""
    if _answers_query(frame):
        return 0
    slot, operation, rows, threads = numba.carray(data(frame, -1), 4, np.int32)
    worker = _word(_workers(), slot)
    tasks = np.zeros((threads, 5), np.int64)  # The last word is the thread's handle.
    attributes = np.zeros(_WORDS, np.int64)
    _open_attributes(attributes.ctypes.data)
    if threads > 1:
        _keep_off_this_core(attributes, np.zeros(_WORDS, np.int64))
    for part in range(threads - 1, -1, -1):
        own, address = tasks[part], tasks[part].ctypes.data
        own[0], own[1] = frame, operation
        own[2], own[3] = rows * part // threads, rows * (part + 1) // threads
        if part == 0 or _start_thread(address + 32, attributes.ctypes.data, worker, address):
            own[4] = 0
            _run(worker, address)
    for part in range(threads):
        if tasks[part, 4]:
            _join_thread(tasks[part, 4], 0)
    _close(attributes)
    return 0


def _entry_point(name: str, function: Callable[[int], int], file: str = __file__) -> Any:
    """A C function that holds all the kernels it calls, so that only it is kept on disk.

    file: that of the kernels, which may lie outside this package.
    """
    # Numba tells namesakes apart by a count, which two processes may each have reached.
    function.__qualname__ = name
    compiled = CFunc(function, ([types.intp], types.intp), {}, {"error_model": "numpy"})
    compiled._cache = KernelCache(name, Path(file))
    compiled.compile()
    return compiled


@functools.cache
def _registered() -> Any:
    compiled = _entry_point("handle", _handle)
    jax.ffi.register_ffi_target("psigrad", jax.ffi.pycapsule(compiled.ctypes), platform="cpu")
    return compiled


class Worker:
    """A family's kernels, compiled for JAX to call. Programs know it by its family and its dtype.

    operate: takes the call's frame, its operation, the rows from and up to, and an array `like`,
        which has the dtype.
    """

    def __init__(self, family: str, operate: Callable[..., None], dtype: np.dtype) -> None:
        file = operate.__code__.co_filename
        operate, zero = numba.njit(operate, inline="always"), dtype.type(0)

        def work(task: int) -> int:
            frame, operation = _word(task, 0), _word(task, 1)
            operate(frame, operation, _word(task, 2), _word(task, 3), np.full(1, zero))
            return 0

        self._slot = _FAMILIES.index(family) * len(_DTYPES) + _DTYPES.index(dtype.name)
        self._compiled = _entry_point(f"{family}_{dtype.name}", work, file), _registered()
        _WORKERS[self._slot] = self._compiled[0].address

    def __call__(
        self, operation: int, operands: Any, results: Any, work: int, in_place: Any = ()
    ) -> Any:
        """Arrays like `results`, whose rows it works out independently.

        work: the multiplications for a row. in_place: the operands that the first results replace.
        """
        rows = results[0].shape[0]
        return self._called(operation, operands, results, rows, self.threads(rows, work), in_place)

    def on_threads(
        self, operation: int, operands: Any, results: Any, threads: int, in_place: Any = ()
    ) -> Any:
        """The same, for a kernel that shares out the work itself. Its first row is its thread."""
        return self._called(operation, operands, results, threads, threads, in_place)

    @staticmethod
    def threads(rows: int, work: int) -> int:
        return max(min(hardware().cores, rows, rows * work // _WORK_PER_THREAD), 1)

    def _called(
        self, operation: int, operands: Any, results: Any, rows: int, threads: int, in_place: Any
    ) -> Any:
        aliases = {operand + 1: result for result, operand in enumerate(in_place)}
        shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        call = jax.ffi.ffi_call(
            "psigrad", shapes, vmap_method="sequential", input_output_aliases=aliases
        )
        return call(np.array([self._slot, operation, rows, threads], np.int32), *operands)


def workers(family: str, operate: Callable[..., None]) -> Callable[[np.dtype], Worker]:
    """The family's `Worker` for each dtype, compiled on first use."""
    return functools.cache(functools.partial(Worker, family, operate))


@outer_kernel
def product_scratch() -> tuple[np.ndarray, np.ndarray]:
    """Room for the arguments of BLAS, which takes them all by address."""
    return np.array([-1.0, 0.0, 1.0, 0.0]), np.array([0, 0, 0, ord("N"), ord("T")], np.int32)


@kernel
def subtract_products(
    matrix: np.ndarray, left: np.ndarray, right: np.ndarray, count: int, scratch: Any
) -> None:
    """matrix −= Σₘ left[m] ⊗ right[m] over m < count, for a square matrix."""
    size, is_complex, (factors, numbers) = len(matrix), matrix.itemsize == 16, scratch
    numbers[0], numbers[1], width = size, count, np.intp(numbers.ctypes.data)
    depth, height, as_it_is, transposed = width + 4, width + 8, width + 12, width + 16
    minus_one, one = factors.ctypes.data, factors.ctypes.data + 16

    rows = max(_LARGEST_PRODUCT // (8 if is_complex else 1) // (size * count), 1)
    for top in range(0, size, rows):
        numbers[2] = min(rows, size - top)
        own_left = left.ctypes.data + top * matrix.itemsize
        strip = matrix.ctypes.data + top * size * matrix.itemsize
        shape = (as_it_is, transposed, width, height, depth)
        arrays = (minus_one, right.ctypes.data, width, own_left, width, one, strip, width)
        if is_complex:
            _complex_product(*(shape + arrays))
        else:
            _real_product(*(shape + arrays))
