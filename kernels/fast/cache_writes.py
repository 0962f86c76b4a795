"""SIMD kernels for `set_rows` and `shift_keys`.

Each comes twice: in SIMD for the types that `rows.can_write`, and as its definition shared among
threads for the rest. So a model compiles only the one that it needs.
"""

import numpy as np

from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec import quantize, shift
from ..spec.bounds import check_cells
from .pool import N_THREADS, JobQueue, parallel, share
from .rotation import hadamard, rotate
from .rows import read_row, write_row
from .rowwise import n_tasks

_ROWS_AT_ONCE = 16  # a row's steps depend on each other, so the CPU needs several rows to stay busy


@kernel
def set_rows(queue: JobQueue, kind: int, x: Floats, cache: Bytes, slots: Ints) -> None:
    check_cells(slots, cache)
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _set_rows, n, kind, x, cache, slots)


@helper
def _set_rows(_: int, i: int, n: int, kind: int, x: Floats, cache: Bytes, slots: Ints) -> None:
    for token in range(*share(len(x), n, i)):
        for head in range(x.shape[1]):
            write_row(kind, x[token, head], cache[head, slots[token]])


@kernel
def set_any_rows(queue: JobQueue, kind: int, x: Floats, cache: Bytes, slots: Ints) -> None:
    check_cells(slots, cache)
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _set_any_rows, n, kind, x, cache, slots)


@helper
def _set_any_rows(_: int, i: int, n: int, kind: int, x: Floats, cache: Bytes, slots: Ints) -> None:
    start, stop = share(len(x), n, i)
    quantize.set_rows(kind, x[start:stop], cache, slots[start:stop])


@kernel
def shift_keys(
    queue: JobQueue, kind: int, keys: Bytes, head_dim: int, size: int, cells: Ints, *how: object
) -> None:
    check_cells(cells, keys)
    n = n_tasks(queue, len(cells), len(cells) * len(keys) * head_dim)
    scratch = np.empty((queue[N_THREADS], _ROWS_AT_ONCE + 1, head_dim), np.float32)
    parallel(queue, n, _shift_keys, n, (kind, keys, size), cells, how, scratch)


@helper
def _shift_keys(
    thread: int, i: int, n: int, cache: tuple, cells: Ints, how: tuple, scratch: Floats
) -> None:
    (kind, keys, size), (table_rows, table, neox, offset) = cache, how
    start, stop = share(len(cells), n, i)
    rows = scratch[thread]
    for head in range(len(keys)):
        for first in range(start, stop, _ROWS_AT_ONCE):
            n_rows = min(_ROWS_AT_ONCE, stop - first)
            flat = rows[:n_rows].reshape(-1)
            for r in range(n_rows):
                read_row(kind, keys[head, cells[first + r]], rows[r])
            if size > 1:
                hadamard(flat, size, flat)
            for r in range(n_rows):
                rotate(rows[r, offset:], table[table_rows[first + r]], neox)
            if size > 1:
                hadamard(flat, size, flat)
            for r in range(n_rows):
                write_row(kind, rows[r], keys[head, cells[first + r]])


@kernel
def shift_any_keys(
    queue: JobQueue, kind: int, keys: Bytes, head_dim: int, size: int, cells: Ints, *how: object
) -> None:
    check_cells(cells, keys)
    n = n_tasks(queue, len(cells), len(cells) * len(keys) * head_dim)
    parallel(queue, n, _shift_any_keys, n, (kind, keys, head_dim, size), cells, how)


@helper
def _shift_any_keys(_: int, i: int, n: int, cache: tuple, cells: Ints, how: tuple) -> None:
    start, stop = share(len(cells), n, i)
    shift.shift_keys(*cache, cells[start:stop], how[0][start:stop], *how[1:])
