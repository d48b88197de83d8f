"""Where XLA puts the arrays of a foreign call, and a check that the installed jaxlib does so.

The layout is that of its header `xla/ffi/api/c_api.h`. The offsets count 64-bit words.
"""

import concurrent.futures
import ctypes
import functools
import importlib
import os
import struct
import warnings

import jax
import numpy as np

from samplers.support.hardware import hardware

# Of the frame.
EXTENSION, OPERAND_COUNT, OPERANDS, RESULTS = 1, 7, 9, 14
# Of its extension, when XLA only asks which version a kernel speaks, and of the answer.
EXTENSION_KIND, METADATA, VERSION, TRAITS = 1, 3, 3, 4
# Of an array.
DATA, DIMENSIONS = 3, 5
ASKS_FOR_VERSION, OLDEST_VERSION = 1, (0, 1)
# The structs of the answer begin with their own sizes, in bytes.
_VERSION_SIZE, _LARGEST_SIZE = 24, 256

_OPERANDS = [np.arange(1, 7, dtype=np.int32).reshape(2, 3), np.arange(7, 12, dtype=np.float32)]
_RESULTS = [np.arange(20, 27, dtype=np.int32), np.arange(30, 42, dtype=np.float32).reshape(3, 4)]
_handlers: list[object] = []  # XLA holds only their addresses.


def can_call_kernels(in_double: bool = True) -> bool:
    """Whether this device has kernels, and they fit. Ask it last, as it imports Numba.

    in_double: whether they take 64-bit numbers, which JAX has only with x64 on.
    """
    return (hardware().has_kernels if in_double else hardware().cores > 0) and _kernels_fit()


@functools.cache
def _kernels_fit() -> bool:
    # Another thread is outside whatever program this one is tracing.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(_try_kernels).exception()
    if error:
        warnings.warn(
            f"The CPU's kernels do not fit the installed libraries: {error!r}. Plain JAX takes "
            "their place, which gives the same results more slowly. Upgrade psigrad.",
            RuntimeWarning,
            stacklevel=1,
        )
    return error is None


def _try_kernels() -> None:
    """Make one call to a handler in Python, for which a wrong offset is an error and no crash."""
    if importlib.import_module("numba").config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    failures = list[Exception]()

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    def handle(frame: int) -> int:
        try:
            _answer(frame)
        except Exception as error:  # It cannot pass through XLA.
            failures.append(error)
        return 0

    _handlers.append(handle)
    target = f"psigrad_check_{len(_handlers)}"
    device = jax.local_devices(backend="cpu")[0]
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handle), platform="cpu")
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in _RESULTS]
    found = jax.device_get(jax.ffi.ffi_call(target, shapes)(*jax.device_put(_OPERANDS, device)))
    if failures:
        raise failures[0]
    _expect(all(map(np.array_equal, found, _RESULTS)), "results")


def _answer(frame: int) -> None:
    """Read the frame as the kernels do. Nothing is written before all that can be read is right."""
    if extension := _word(frame, EXTENSION):
        _expect(_word(extension, EXTENSION_KIND) % 2**32 == ASKS_FOR_VERSION, "extension")
        answer = _word(extension, METADATA)
        _expect(8 * TRAITS < _word(answer, 0) <= _LARGEST_SIZE, "metadata")
        _expect(_word(answer, VERSION - 2) in (0, _VERSION_SIZE), "version")
        ctypes.memmove(answer + 8 * VERSION, struct.pack("ii", *OLDEST_VERSION), 8)
        ctypes.memset(answer + 8 * TRAITS, 0, 4)
        return
    _expect(_word(frame, OPERAND_COUNT) == len(_OPERANDS), "count of operands")
    for number, array in enumerate(_OPERANDS):
        data = _data(_word(_word(frame, OPERANDS), number), array.shape)
        _expect(_read(data, array.nbytes) == array.tobytes(), "operands")
    for number, array in enumerate(_RESULTS):
        data = _data(_word(_word(frame, RESULTS), number), array.shape)
        ctypes.memmove(data, array.ctypes.data, array.nbytes)


def _data(buffer: int, shape: tuple[int, ...]) -> int:
    lengths = tuple(_word(_word(buffer, DIMENSIONS), axis) for axis in range(len(shape)))
    _expect(lengths == shape, "shapes")
    return _word(buffer, DATA)


def _word(address: int, index: int) -> int:
    return struct.unpack("q", _read(address + 8 * index, 8))[0]


def _read(address: int, size: int) -> bytes:
    """Through a pipe, since the system refuses a bad address where a plain read would crash."""
    reader, writer = os.pipe()
    try:
        return os.read(reader, os.write(writer, (ctypes.c_char * size).from_address(address)))
    finally:
        os.close(reader)
        os.close(writer)


def _expect(is_so: bool, what: str) -> None:
    if not is_so:
        raise RuntimeError(f"jaxlib {jax.lib.__version__} keeps a call's {what} elsewhere")
