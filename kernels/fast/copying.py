"""A SIMD kernel for `spec/copy.py`'s inner loop, for a copy too large for the CPU's caches.

An ordinary store first reads the line that it overwrites. One large memcpy avoids that with
streaming stores, but a memcpy for each row cannot know how much is to come.
"""

from typing import Any

import numpy as np

from ..jit import Bytes, Ints, kernel
from ..spec.copy import advance, copy_bytes, move_pieces
from .panel import CACHE_LINE
from .tiles import finish_streaming, load, stream

_LEAST_BYTES, _LEAST_PIECE = 16 << 20, 512
_AT_ONCE = 4  # pieces, so that memory is never idle while one of them starts


def move_pieces_fast(*arguments: Any) -> None:
    *_, piece, n_pieces = arguments
    is_large = piece >= _LEAST_PIECE and piece * n_pieces >= _LEAST_BYTES
    (_stream_pieces if is_large else move_pieces)(*arguments)


@kernel
def _stream_pieces(
    source: Bytes, source_axes: Ints, target: Bytes, target_axes: Ints, piece: int, n_pieces: int
) -> None:
    read_index, write_index = np.zeros(5, np.int64), np.zeros(5, np.int64)
    reads, writes = np.zeros(_AT_ONCE, np.int64), np.zeros(_AT_ONCE, np.int64)
    middle = (piece // CACHE_LINE - 1) * CACHE_LINE  # whole lines, wherever a piece starts
    read = write = 0
    for first in range(0, n_pieces, _AT_ONCE):
        n = min(_AT_ONCE, n_pieces - first)
        for k in range(n):
            start = -(np.int64(target.ctypes.data) + write) % CACHE_LINE
            stop = start + middle
            copy_bytes(target[write:], source[read:], start)
            copy_bytes(target[write + stop :], source[read + stop :], piece - stop)
            reads[k], writes[k] = read + start, write + start
            read += advance(source_axes, read_index)
            write += advance(target_axes, write_index)
        for i in range(0, middle, CACHE_LINE):
            for k in range(n):
                stream(target, (writes[k] + i,), load(np.int32, source, (reads[k] + i,), 1, 1))
    finish_streaming()
