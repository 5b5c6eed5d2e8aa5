"""Compiles a kernel, and caches it on disk under a digest of the CPU and all the kernels' source.

numba's own `cache=True` watches only the file that defines a function, though the compiled code
also holds whatever it takes from other files. So kernels take code and constants only from this
package, and a change to any file of it compiles them all again.

numba also numbers a function's files in an index, which it rewrites without a lock. Two processes
that compile at once, perhaps on different CPUs with one home folder, may take the same number, and
one then loads the other's code. Here a file is named after all that it depends on, with no index.
"""

import hashlib
import logging
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from worker.model.cpu.kernels.pipeline import KernelCompiler


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that takes `numba.njit`'s options. The kernel releases the GIL."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        settings = {"nogil": True, "no_cfunc_wrapper": True, "pipeline_class": KernelCompiler}
        dispatcher = numba.njit(**settings, **options)(function)
        dispatcher._cache = _KernelCache(function)
        return dispatcher

    return compile_lazily


@cache
def cache_folder() -> Path | None:
    """It appears with its first kernel. None if numba finds no place that it can write to."""
    try:
        parent = CompileResultCacheImpl(kernel).locator.get_cache_path()
    except RuntimeError:
        return None
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
    cpu = cpu_target.target_context.codegen().magic_tuple()
    return Path(parent, _digest(sources, versions, cpu))


class _KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not (path := self._path(signature)):
            return None
        try:
            parts = pickle.loads(path.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # Absent, or cut short by a crash.
            return None
        # Machine code needs the runtime, and none of what numba imports in order to compile.
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *parts)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._name} holds an address, which no other process can use.")
        if not (path := self._path(signature)):
            return _warn_of_no_cache()
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(dumps(compiled._reduce()))
            draft.replace(path)
        except OSError:  # Such as a full disk.
            _warn_of_no_cache()
        finally:
            with suppress(OSError):
                draft.unlink()

    def _path(self, signature: Any) -> Path | None:
        function, folder = self._function, cache_folder()
        captured = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        key = _digest(function.__code__.co_firstlineno, captured, signature)
        return folder and folder / f"{self._name}-{key}.nbc"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _warn_of_no_cache() -> None:
    logging.getLogger(__name__).warning(
        "The CPU kernels are compiled at every start, which is slow: no folder for them can be "
        "written, so set NUMBA_CACHE_DIR"
    )
