"""The two decorators that every kernel is compiled with."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from refengine.errors import Error

from .compiled_files import CompiledFiles
from .ctrl_c import ctrl_c_between_passes
from .numba_internals import HelperCompiler, keep_code_in

if numba.config.DISABLE_JIT:
    raise Error("NUMBA_DISABLE_JIT is set, but refengine's kernels run only compiled; unset it")

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int32]

# Without fastmath LLVM may neither reorder a sum nor fuse a multiply into an add, so the
# source alone decides every bit. NumPy's error model makes 1/0 infinite, as it is in C.
_ARITHMETIC: dict[str, Any] = {"fastmath": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL and is kept on disk."""
    # What is left unset would be inherited from a helper that calls this.
    compiled = numba.njit(nogil=True, _nrt=True, forceinline=False, **_ARITHMETIC)(function)
    keep_code_in(CompiledFiles(function), compiled)
    compiled.compile = ctrl_c_between_passes()(compiled.compile)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call.

    It may not allocate or return an array. In exchange its slices carry no reference
    counts, which are atomic and would make threads queue for them.
    """
    options = {"_nrt": False, "no_cpython_wrapper": True, "forceinline": True}
    return numba.njit(pipeline_class=HelperCompiler, **options, **_ARITHMETIC)(function)
