"""Sorting a matmul's rows by the matrices that they meet, and cutting them into tasks."""

import numpy as np

from refengine.errors import InvalidArgument

from ..jit import Ints, helper, kernel
from .pool import N_THREADS, JobQueue, parallel, share

SPARE_ROWS = 8  # a run's last tile may read this far past its end
_ROWS_PER_RUN = 64  # about: they stay in the second-level cache while weights stream by


@kernel
def room_for_rows(n_rows: int, n_words: int) -> Ints:
    rows = np.empty((n_rows + SPARE_ROWS, n_words), np.int32)
    if n_rows > 1:
        _clear(rows[n_rows:].reshape(-1))  # their results are dropped, but subnormals are slow
    return rows[:n_rows]


@kernel
def group_rows(queue: JobQueue, x: Ints, which: Ints, n_choices: int) -> tuple[Ints, Ints, Ints]:
    """Return the sorted rows, the place of each one's result, and the runs.

    A run is (choice, first row, last row + 1). With no `which`, all rows meet choice 0.
    """
    n_rows = len(which) or len(x)
    edges, order = np.empty(n_choices + 2, np.int32), np.empty(n_rows, np.int32)
    _sort(which, edges, order)
    runs = np.empty((n_choices + n_rows // _ROWS_PER_RUN, 3), np.int32)
    runs = runs[: _cut(edges[:-1], runs)]
    if not len(which):
        return x, order, runs
    rows, n_tasks = room_for_rows(n_rows, x.shape[1]), min(queue[N_THREADS], 1 + n_rows // 32)
    parallel(queue, n_tasks, _gather, n_tasks, x, order, rows)
    return rows, order, runs


@helper
def _clear(words: Ints) -> None:
    for i in range(len(words)):
        words[i] = 0


@helper
def _sort(which: Ints, edges: Ints, order: Ints) -> None:
    """A counting sort. Choice c is left with the rows `order[edges[c] : edges[c + 1]]`."""
    _clear(edges)
    for row in range(len(order)):
        choice = which[row] if len(which) else 0
        if not 0 <= choice < len(edges) - 2:
            raise InvalidArgument("a row names a matrix that does not exist")
        edges[choice + 2] += 1
    for i in range(2, len(edges)):
        edges[i] += edges[i - 1]
    for row in range(len(order)):
        choice = which[row] if len(which) else 0
        order[edges[choice + 1]] = row
        edges[choice + 1] += 1


@helper
def _cut(edges: Ints, runs: Ints) -> int:
    """Cut each choice's rows into runs of about equal length, and return how many there are."""
    n_runs = 0
    for choice in range(len(edges) - 1):
        first, last = edges[choice], edges[choice + 1]
        n_parts = max(1, (last - first + _ROWS_PER_RUN // 2) // _ROWS_PER_RUN)
        length = max(1, -((first - last) // (n_parts * SPARE_ROWS))) * SPARE_ROWS  # whole tiles
        for start in range(first, last, length):
            runs[n_runs, 0], runs[n_runs, 1] = choice, start
            runs[n_runs, 2] = min(start + length, last)
            n_runs += 1
    return n_runs


@helper
def _gather(_: int, index: int, n_tasks: int, x: Ints, order: Ints, rows: Ints) -> None:
    n_uses = len(order) // len(x)
    for i in range(*share(len(order), n_tasks, index)):
        source, target = x[order[i] // n_uses], rows[i]
        for w in range(len(source)):
            target[w] = source[w]
