"""What we need of Numba's internals. If this fails, mend kernels/numba_internals.py to match."""

import inspect
from operator import attrgetter

import numba
import pytest
from numba.core import caching, codegen, compiler

# For each object, the methods that we call or replace with their parameters, and the attributes.
NEEDED = {
    "kernel": ["_cache", "_can_compile", "overloads", "typeof_pyval(val)"],
    "result": ["_reduce()", "codegen.magic_tuple()", "library.has_dynamic_globals"],
    "result.fndesc": ["argtypes", "llvm_func_name", "restype"],
    "result.codegen": ["_data_layout", "_function_pass_manager(kwargs)"],
    "result.target_context": [
        "add_linking_libs(libs)",
        "call_conv.get_function_type(restype, argtypes)",
        "call_internal_no_propagate(builder, fndesc, sig, args)",
    ],
    "cache": ["load_overload(sig, target_context)", "save_overload(sig, cres)"],
    "compiler": ["compile_extra(self, func)"],
    "library": [
        "_ensure_finalized(self)",
        "_finalize_final_module(self)",
        "_optimize_final_module(self)",
        "_optimize_functions(self, ll_module)",
        "get_pointer_to_function(self, name)",
    ],
}


class Numba:
    kernel = numba.njit("int64(int64)")(lambda x: x)
    (result,) = kernel.overloads.values()
    cache, compiler, library = caching.NullCache(), compiler.Compiler, codegen.JITCodeLibrary


@pytest.mark.parametrize("needed", [f"{key}.{name}" for key in NEEDED for name in NEEDED[key]])
def test_numba_still_has(needed):
    name, is_method, _ = needed.partition("(")
    found = attrgetter(name)(Numba)
    if is_method:
        assert f"{name}({', '.join(inspect.signature(found).parameters)})" == needed
