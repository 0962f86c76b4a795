"""What we need of Numba's internals. If this fails, mend kernels/numba_internals.py to match."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import numba
import pytest
from numba.core import caching, codegen, compiler

from refengine.kernels import numba_internals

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


def test_no_other_file_imports_them():
    documented = {"cgutils", "event"}  # in Numba's guide to extending it
    for path in Path(numba_internals.__file__).parent.rglob("*.py"):
        imports = re.findall(r"from numba\.core(\S*) import (\w+)", path.read_text())
        is_plain = all(not module and name in documented for module, name in imports)
        assert is_plain == (path.name != "numba_internals.py"), path
