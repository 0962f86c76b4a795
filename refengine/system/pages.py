"""Large arrays that cost memory only where they are written."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray


def sparse_zeros(*shape: int) -> NDArray[np.uint8]:
    """Bytes that the system provides a small page at a time, as each is first written.

    NumPy asks for pages of 2 MB when an array is large. A few tokens in a long KV cache would then
    cost 2 MB for every head of every layer.
    """
    try:
        pages = mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE)  # a forked child gets a copy
    except (OSError, OverflowError):
        raise MemoryError from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # a system without large pages refuses the advice
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8).reshape(shape)
