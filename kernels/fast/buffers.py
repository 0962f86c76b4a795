"""Memory for the results of captured calls, shared by all layers and all graphs.

While a pass is captured, each result is an array lent from a buffer. Once the model has dropped
that array and every view of it, no later call can read it, so the buffer is lent again. A replay
makes the same calls in the same order, so the same sharing is safe there. Graphs share the buffers
too, since only one runs at a time.

A prompt's large results are lent in the same way. Fresh pages are slow to get, and these buffers
start at a cache line, which NumPy's do not.
"""

import math
import mmap
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refengine.system.pages import new_pages


class _Buffer(mmap.mmap):
    lent: "weakref.ref[np.ndarray] | None" = None  # every view of that array keeps it alive


class Buffers:
    def __init__(self, most_of_a_size: int | None = None) -> None:
        self._by_size: dict[int, deque[_Buffer]] = defaultdict(lambda: deque(maxlen=most_of_a_size))

    def lend(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = self._free_buffer(1 << (n_bytes - 1).bit_length())  # few sizes, so more reuse
        array = np.ndarray(shape, dtype, buffer)
        buffer.lent = weakref.ref(array)
        return array

    def _free_buffer(self, size: int) -> _Buffer:
        for buffer in self._by_size[size]:
            if buffer.lent is None or buffer.lent() is None:
                return buffer
        self._by_size[size].append(new_pages(size, large=True, kind=_Buffer))
        return self._by_size[size][-1]


def detached(value: Any) -> Any:
    """`value`, with each lent array in it replaced by a view that does not count as a use.

    A graph keeps its calls' arguments in this form. If one is missed, as inside a closure, its
    buffer is just never lent again.
    """
    if type(value) is tuple:
        return tuple(map(detached, value))
    if not isinstance(value, np.ndarray):
        return value
    lent = value.base if isinstance(value.base, np.ndarray) else value
    if not isinstance(lent.base, _Buffer):
        return value
    is_whole = value.nbytes == lent.nbytes and value.flags.c_contiguous  # an address is slow to get
    offset = 0 if is_whole else value.ctypes.data - lent.ctypes.data
    view = np.ndarray(value.shape, value.dtype, lent.base, offset, value.strides)
    if not value.flags.writeable:  # or Numba would compile the call again
        view.flags.writeable = False
    return view
