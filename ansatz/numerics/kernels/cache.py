"""Compiled kernels on disk. Whatever is wrong with a file only costs the time to compile again.

Numba's own cache misses an edit to a file that a kernel calls, crashes on a damaged index or a full
disk, and lets two processes mix up their entries. Here each kernel is one file, which is replaced
whole. It begins with a digest of its content and of all that it was compiled from.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import caching, compiler, serialize

PACKAGE = Path(__file__).resolve().parents[2]
# They change the order of sums, and so the last bits.
COMPILER_SETTINGS = ("NUMBA_OPT", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE")


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _source_digest(own_file: Path) -> bytes:
    """Of the whole package, since a kernel holds the constants that it reads from any file."""
    paths = sorted(filter(Path.is_file, PACKAGE.rglob("*.py")))  # An editor leaves dead links.
    files = [hashlib.sha256(path.read_bytes()).digest() for path in [*paths, own_file]]
    settings = [os.environ.get(name) for name in COMPILER_SETTINGS]
    return _digest(files, settings, numba.__version__, llvmlite.__version__, np.__version__)


def _folders() -> list[Path]:
    if chosen := numba.config.CACHE_DIR:
        return [Path(chosen, "psigrad")]
    return [Path(__file__).parent / "__pycache__", platformdirs.user_cache_path("psigrad")]


class KernelCache(caching.NullCache):
    """Takes the place of Numba's cache, for the one kernel of this name."""

    def __init__(self, name: str, own_file: Path) -> None:
        self._name, self._sources = name, _source_digest(own_file)

    def _files(self, codegen: Any) -> list[Path]:
        """Installations and kinds of processor that share a folder each have their own."""
        owner = _digest(PACKAGE, sys.version, codegen.magic_tuple()).hex()[:16]
        return [folder / f"{self._name}.{owner}.kernel" for folder in _folders()]

    def _seal(self, file: Path, content: bytes) -> bytes:
        return hashlib.sha256(self._sources + file.name.encode() + content).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for file in self._files(context.codegen()):
            with contextlib.suppress(Exception):  # It is compiled anew.
                data = file.read_bytes()
                seal, content = data[: len(self._sources)], data[len(self._sources) :]
                if seal == self._seal(file, content):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        for file in self._files(compiled.codegen):
            partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
            with contextlib.suppress(Exception):  # The next folder may do, or else none.
                try:
                    content = serialize.dumps(compiled._reduce())
                    file.parent.mkdir(parents=True, exist_ok=True)
                    partial.write_bytes(self._seal(file, content) + content)
                    partial.replace(file)
                    return
                finally:
                    partial.unlink(missing_ok=True)
