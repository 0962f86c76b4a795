"""The two decorators that every kernel is compiled with."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numpy.typing import NDArray

from refengine.system.files import cache_folder

from .target import LOWERING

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
    if folder := _compiled_folder():
        # Numba reads this setting here and not again, so other users of Numba are unaffected.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder
        try:
            compiled._cache = _QuickCache(function)  # as `enable_caching` does
        finally:
            numba.config.CACHE_DIR = theirs
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call.

    It may not allocate or return an array. In exchange its slices carry no reference
    counts, which are atomic and would make threads queue for them.
    """
    options = {"_nrt": False, "no_cpython_wrapper": True, "forceinline": True}
    return numba.njit(**options, **_ARITHMETIC)(function)


class _QuickCache(FunctionCache):
    """Numba sets up its whole compiler before it loads a kernel, which doubles the time to start.

    Loading needs only its memory allocator.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


@cache
def _compiled_folder() -> str | None:
    """A folder for this exact source, or None if nothing can be written.

    Numba notices an edit to a kernel's own file but not to a helper's, hence the hash.
    """
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    folder = cache_folder() / "kernels" / f"{digest.hexdigest()[:16]}-{LOWERING}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(folder) if os.access(folder, os.W_OK) else None
