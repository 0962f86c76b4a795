"""Reading a chunk of a head's cells for `attention.py`, and fetching later ones meanwhile.

Any type can be read a row at a time. F16 and Q8_0, which most caches have, get shorter ways.
"""

import numpy as np

from ..formats import BLOCK, F16, Q8_0
from ..jit import Bytes, Floats, Ints, helper
from ..spec.scalar import f32
from .lowerings import TILE_COLS, half_to_float
from .panel import CACHE_LINE, PANEL, PREFETCH_BYTES
from .rows import read_row
from .tiles import (
    LANES,
    Tile,
    load,
    load_lanes,
    load_rows,
    prefetch,
    splat,
    store,
    to_float,
    transpose,
)

CHUNK = 64  # cells
_Q8_BYTES = 2 + BLOCK  # d, then the quants


@helper
def cells_ahead(head: Bytes, cells: Ints) -> int:
    """While each of the first CHUNK cells is read, the one so many places on is fetched."""
    return max(0, min(max(PREFETCH_BYTES // head.shape[1], LANES), len(cells) - CHUNK))


@helper
def read_rows(kind: int, head: Bytes, cells: Ints, dim: int, chunk: Floats) -> None:
    """The first CHUNK of these cells -> chunk [CHUNK, dim]"""
    now, later = cells[:CHUNK], cells[cells_ahead(head, cells) :]
    if can_read_in_place(kind, dim):
        for d in range(0, dim, PANEL):
            for i in range(len(now)):
                store(f32, chunk, (i, d), read_in_place(kind, head, now[i], later[i], d))
        return
    for i in range(len(now)):
        for line in range(0, head.shape[1], CACHE_LINE):
            prefetch(head, (later[i], line))
        read_row(kind, head[now[i]], chunk[i, :dim])


@helper
def read_columns(kind: int, head: Bytes, cells: Ints, dim: int, spare: Floats, out: Floats) -> None:
    """The first CHUNK of these cells -> out [dim, CHUNK]. The lanes past the last cell get junk.

    Where it can, this transposes the stored words, so that two or four values move at once.
    """
    n, step = min(len(cells), CHUNK), BLOCK if kind == F16 else 2 * BLOCK
    if not (kind == F16 or kind == Q8_0) or dim % step:
        read_rows(kind, head, cells, dim, spare)
        for cell in range(0, n, LANES):
            for d in range(0, dim, LANES):
                store(f32, out, (d, cell), transpose(load(f32, spare, (cell, d), LANES, 1)))
        return

    words, later = spare.reshape(-1, LANES).view(np.int32), cells[cells_ahead(head, cells) :]
    for cell in range(0, n, LANES):
        for d in range(0, dim, step):
            columns = out.reshape(-1)[d * CHUNK + cell :]  # flat, so that its offsets are constants
            at = 2 * d if kind == F16 else (d >> 5) * _Q8_BYTES
            if cell + LANES <= n:
                for i in range(LANES):
                    later_cell = later[np.uint64(cell + i)]  # unsigned: it needs no test of sign
                    prefetch(head, (later_cell, at))
                    if kind == Q8_0:  # two blocks are a little more than a cache line
                        prefetch(head, (later_cell, at + CACHE_LINE))
            store(np.int32, words, (0, 0), transpose(load_rows(head, cells[cell:], at)))
            if kind == F16:
                _from_halves(words, columns)
            else:
                store(np.int32, words, (LANES, 0), load_lanes(head, cells[cell:], at + 4 * LANES))
                _from_q8(words, 0, columns)
                _from_q8(words, _Q8_BYTES, columns[BLOCK * CHUNK :])


@helper
def _from_halves(words: Ints, out: Floats) -> None:
    for w in range(LANES):
        both = load(np.int32, words, (w, 0), 1, 1)
        store(f32, out, (2 * w * CHUNK,), half_to_float(both))
        store(f32, out, ((2 * w + 1) * CHUNK,), half_to_float(both >> 16))


@helper
def _from_q8(words: Ints, start: int, out: Floats) -> None:
    """The block that begins `start` bytes into each lane's words."""
    d = half_to_float(load(np.int32, words, (start >> 2, 0), 1, 1) >> 8 * (start & 3))
    for four in range(BLOCK // 4):
        for i in range(4):
            at = start + 2 + i
            quants = load(np.int32, words, (four + (at >> 2), 0), 1, 1) << 24 - 8 * (at & 3) >> 24
            store(f32, out, ((4 * four + i) * CHUNK,), d * to_float(quants))


@helper
def can_read_in_place(kind: int, dim: int) -> bool:
    return (kind == F16 or kind == Q8_0) and dim % PANEL == 0


@helper
def read_in_place(kind: int, head: Bytes, cell: int, later: int, d: int) -> Tile:
    """A cell's PANEL values from d on. The same values of the cell `later` are fetched."""
    if kind == F16:
        prefetch(head, (later, 2 * d))
        return half_to_float(load(np.uint16, head, (cell, 2 * d), 1, TILE_COLS))
    at = (d >> 5) * _Q8_BYTES
    prefetch(head, (later, at))
    quants = load(np.int8, head, (cell, at + 2 + (d & BLOCK - 1)), 1, TILE_COLS)
    return half_to_float(splat(np.int32, head, (cell, at), 1)) * to_float(quants)
