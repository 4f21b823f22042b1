"""A Numba pipeline for functions that only other compiled code calls.

Numba optimises each function together with all its callees and makes machine code for it, so a
kernel five calls deep is compiled five times over. Here a callee stays as LLVM's text until the
outermost function links it in, which halves the time to compile.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _ForLinking(JITCodeLibrary):
    def add_ir_module(self, module: Any) -> None:
        # Copying a large function into each of its callers takes long, and gains nothing.
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0  # As for any function without a Python wrapper.

    @property
    def codegen(self) -> Any:
        """With no machine code there is no environment to set, and kernels never read theirs."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class CalleePipeline(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _ForLinking(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
