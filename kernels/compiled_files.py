"""Keeping compiled kernels on disk, in place of Numba's own cache.

Numba's cache runs whatever it finds in its files, and fails if it cannot write them. It also sets
up the whole compiler before it loads a kernel, which doubles the time to start.

Here each compiled signature is one file: a checksum, then Numba's pickle of the machine code.
"""

import hashlib
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba

from refengine.system.files import atomic_write, cache_folder
from refengine.system.kept_files import warn_not_kept
from refengine.system.versions import version_of

from .target import LOWERING

_CHECKSUM_BYTES = 32


class CompiledFiles:
    """One kernel's files, as a `CodeStore`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._folder = function, _folder()

    def load(self, key: object) -> bytes | None:
        """None, so that it is compiled again, if the file is missing or damaged."""
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return code if checksum == _checksum(path, code) else None

    def save(self, key: object, code: bytes | None) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if code is None:  # as it can be with NUMBA_OPT=0
                name = self._function.__qualname__
                warnings.warn(f"{name} is not kept, since its code holds addresses", stacklevel=2)
                return
            with atomic_write(path := self._path(key)) as partial:
                partial.write_bytes(_checksum(path, code) + code)
        except OSError as error:
            warn_not_kept(error)

    def _path(self, key: object) -> Path:
        """The name depends on all that decides the code, apart from the source."""
        function = self._function
        constants = [cell.cell_contents for cell in function.__closure__ or ()]
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        facts = repr((function.__module__, constants, key, versions))
        digest = hashlib.sha256(facts.encode()).hexdigest()[:16]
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
