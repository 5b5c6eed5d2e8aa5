"""numba's compiler, less the work that it would throw away.

For a `prange` numba makes three libraries, each with a copy of all that the loop calls, and links
them into the kernel's. It optimises each and makes machine code of it, though only the last runs.
"""

from typing import Any
from unittest.mock import patch

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.parfors.parfor import Parfor
from numba.parfors.parfor_lowering import ParforLower

_lower_instruction = ParforLower.lower_inst


class KernelCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        """numba's lock is held, so no other thread's compiling sees these changes."""
        with (
            patch.object(self.state.targetctx.codegen(), "_library_class", _LazyLibrary),
            patch.object(ParforLower, "lower_inst", _lower_without_entry_points),
        ):
            return super().compile_extra(function)


def _lower_without_entry_points(lowering: Any, instruction: Any) -> None:
    """The body of a parallel loop inherits its kernel's flags, but Python never calls it."""
    if isinstance(instruction, Parfor):
        flags = instruction.flags = instruction.flags.copy()
        flags.no_compile = flags.no_cpython_wrapper = True
    _lower_instruction(lowering, instruction)


class _LazyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Finalising only links it. It is optimised and emitted once an address in it is asked for."""

    _is_pending = False

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = self._is_pending = True

    def get_pointer_to_function(self, name: str) -> Any:
        self._ensure_finalized()
        if self._is_pending:
            self._is_pending = False
            super()._optimize_final_module()
            super()._finalize_final_module()
        return super().get_pointer_to_function(name)
