"""Memory straight from the system, which provides each page when it is first touched."""

import math
import mmap
import os
from contextlib import suppress
from typing import BinaryIO, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Pages = TypeVar("Pages", bound=mmap.mmap)


def new_pages(n_bytes: int, large: bool, kind: type[Pages]) -> Pages:
    """Zeros, in pages of 2 MB if `large` is set and the system has those."""
    try:
        pages = kind(-1, n_bytes, mmap.MAP_PRIVATE)  # a forked child gets a copy
    except (OSError, OverflowError):
        raise MemoryError from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a system without large pages refuses the advice
            pages.madvise(mmap.MADV_HUGEPAGE if large else mmap.MADV_NOHUGEPAGE)
    return pages


def sparse_zeros(*shape: int) -> NDArray[np.uint8]:
    """Bytes that cost memory a small page at a time.

    NumPy asks for pages of 2 MB when an array is large. A few tokens in a long KV cache would then
    cost 2 MB for every head of every layer.
    """
    return np.frombuffer(new_pages(math.prod(shape), False, mmap.mmap), np.uint8).reshape(shape)


def aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Floats that start at a cache line, as NumPy's own may not."""
    n_values = math.prod(shape)
    pages = new_pages(4 * n_values or 1, True, mmap.mmap)
    return np.frombuffer(pages, np.float32, n_values).reshape(shape)


class Stamp(NamedTuple):
    """It changes if a file is written to or replaced."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # which no program can set back


class MappedFile(mmap.mmap):
    """A whole file, read-only."""

    path: str
    stamp: Stamp

    @classmethod
    def of(cls, file: BinaryIO) -> Self:
        mapped, facts = cls(file.fileno(), 0, access=mmap.ACCESS_READ), os.fstat(file.fileno())
        mapped.path = os.path.realpath(file.name)
        mapped.stamp = Stamp(facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
        return mapped


def place_in_file(array: np.ndarray) -> tuple[MappedFile, int] | None:
    """The file that this array is a view of, and the offset of its first byte."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    view = owner.base
    if not (isinstance(view, memoryview) and isinstance(view.obj, MappedFile)):
        return None
    return view.obj, array.ctypes.data - np.frombuffer(view.obj, np.uint8).ctypes.data
