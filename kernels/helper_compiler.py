"""Compiling a helper only as far as LLVM's intermediate code.

Numba would optimize each helper and turn it into machine code, and then do both again in every
function that it is inlined into. Only the kernel's code is ever run, so the rest would only make a
first run half as long again.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class HelperCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Intermediate(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _Intermediate(JITCodeLibrary):
    """Code that can be linked into other code, but has no address of its own."""

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_functions(self, module: Any) -> None:
        """Simplify each function by itself, or some of its loops would not become SIMD later."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
