"""Holding BLAS to one thread. Its own spin as they wait, and their number changes the rounding."""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import threadpoolctl

ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
SINGLE_THREADED = 1
# Only this reaches all of Accelerate's threads. It is read once, so it suits a process of our own.
ONE_ACCELERATE_THREAD = {"VECLIB_MAXIMUM_THREADS": "1"}


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For every thread of the process, since XLA's and the kernels' call BLAS too."""
    mkl = _libraries().select(internal_api="mkl").lib_controllers
    before = [library.num_threads for library in mkl]
    with _libraries().limit(limits=1), contextlib.ExitStack() as limits:
        for library, threads in zip(mkl, before, strict=True):
            # threadpoolctl limits MKL only for the thread that asks.
            limits.callback(library.dynlib.MKL_Set_Num_Threads, threads)
            library.dynlib.MKL_Set_Num_Threads(1)
        if accelerate := _accelerate():
            limits.callback(accelerate.BLASSetThreading, accelerate.BLASGetThreading())
            accelerate.BLASSetThreading(SINGLE_THREADED)
        yield


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    """NumPy's and SciPy's. JAX calls the second."""
    importlib.import_module("scipy.linalg")
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@functools.cache
def _accelerate() -> Any:
    """Apple's BLAS, from macOS 15 on. Its limit holds only for the thread that sets it."""
    with contextlib.suppress(OSError):
        library = ctypes.CDLL(ACCELERATE) if sys.platform == "darwin" else None
        return library if hasattr(library, "BLASSetThreading") else None
    return None
