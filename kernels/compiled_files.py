"""Keeping compiled kernels on disk, in place of Numba's own cache.

Numba's cache runs whatever it finds in its files, and fails if it cannot write them. It also sets
up the whole compiler before it loads a kernel, which doubles the time to start.

Here each compiled signature is one file: a checksum, then Numba's pickle of the machine code.
"""

import hashlib
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from refengine.system.files import atomic_write, cache_folder
from refengine.system.kept_files import warn_not_kept
from refengine.system.versions import version_of

from .target import LOWERING

_CHECKSUM_BYTES = 32


class CompiledFiles(NullCache):
    """One kernel's files. Numba calls these methods before and after it compiles a signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._folder = function, _folder()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """None, so that it is compiled again, if the file is missing or damaged."""
        path = self._path(signature, context.codegen())
        try:
            data = path.read_bytes()
        except OSError:
            return None
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, code):
            return None
        rtsys.initialize(context)  # Numba's memory allocator, which is all that loading needs
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._save(self._path(signature, compiled.codegen), compiled)
        except OSError as error:
            warn_not_kept(error)

    def _save(self, path: Path, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # as it can with NUMBA_OPT=0
            name = self._function.__qualname__
            warnings.warn(f"{name} is not kept, since its code holds addresses", stacklevel=2)
            return
        code = serialize.dumps(compiled._reduce())
        with atomic_write(path) as partial:
            partial.write_bytes(_checksum(path, code) + code)

    def _path(self, signature: Any, codegen: Any) -> Path:
        """The name depends on all that decides the code, apart from the source."""
        function = self._function
        constants = [cell.cell_contents for cell in function.__closure__ or ()]
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        cpu = codegen.magic_tuple()
        key = repr((function.__module__, constants, list(map(str, signature)), versions, cpu))
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        return self._folder / f"{function.__qualname__}-{digest}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _folder() -> Path:
    return cache_folder() / "kernels" / version_of_kernels()


def version_of_kernels() -> str:
    """A name for this exact source, since a kernel holds code from its helpers' files too."""
    return f"{version_of(Path(__file__).parent)}-{LOWERING}"
