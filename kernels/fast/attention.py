"""The SIMD kernel for `spec/attention.py`.

A task takes one head of K and V and a run of tokens. It puts those tokens' queries, for all the
query heads of the group, in the rows of one matrix. The cache is read a chunk of cells at a time,
and each chunk is dequantized once for all the rows. For scores each lane takes one cell, and for
outputs each lane takes one dimension, so every sum keeps its defined order.
"""

import numpy as np

from ..formats import F16
from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec.activations import soft_capped
from ..spec.bounds import check_cells, check_spans
from ..spec.scalar import exp, f32
from .lowerings import TILE_COLS, half_to_float
from .panel import CACHE_LINE
from .pool import N_THREADS, JobQueue, parallel
from .rows import read_row
from .tiles import (
    LANES,
    fma,
    load,
    load_rows,
    max_lane,
    maximum,
    prefetch,
    splat,
    store,
    sum_lanes,
    transpose,
    zeros,
)

_ROWS, _COLS = 4, TILE_COLS**2  # of a tile of accumulators
_WIDTH = _COLS * LANES
_CHUNK, _AHEAD = 64, 32  # cells
_ROWS_PER_TASK = 48


@kernel
def attention(
    queue: JobQueue,
    q: Floats,
    key_kind: int,
    keys: Bytes,
    value_kind: int,
    values: Bytes,
    cells: Ints,
    spans: Ints,
    scale: float,
    cap: float,
    sinks: Floats,
    out: Floats,
) -> None:
    check_cells(cells, keys)
    check_spans(spans, cells)
    group = q.shape[1] // len(keys)
    runs = np.empty((len(q), 4), np.int64)
    n_runs, most_tokens, most_cells = _find_runs(spans, max(1, _ROWS_PER_TASK // group), runs)

    n_rows = _round_up(most_tokens * group, _ROWS)
    dim = _round_up(max(q.shape[2], out.shape[2]), _WIDTH)
    # `_exponentiate` writes up to a vector past a row's end, so each row has one to spare. That
    # also avoids a power-of-two stride, at which rows would compete for the same cache lines.
    n_scores = _round_up(most_cells, _CHUNK) + LANES
    per_thread = 2 * _CHUNK * dim + n_rows * (dim + n_scores + LANES)
    raw = np.empty(queue[N_THREADS] * per_thread + LANES, np.float32)
    skip = -(np.int64(raw.ctypes.data) // 4) % LANES
    scratch = raw[skip : skip + len(raw) - LANES].reshape(-1, per_thread)

    cache, shape = (key_kind, keys, value_kind, values, cells), (n_rows, dim, n_scores)
    n_tasks = n_runs * len(keys)
    softmax = f32(scale), f32(cap), sinks
    parallel(queue, n_tasks, _task, q, cache, spans, runs, softmax, scratch, shape, out)


@helper
def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


@helper
def _find_runs(spans: Ints, limit: int, runs: np.ndarray) -> tuple[int, int, int]:
    """Group neighbouring tokens that see much the same cells.

    A run is (first token, last token + 1, start, stop), and it reads `cells[start:stop]`.
    """
    n_runs = most_tokens = most_cells = token = 0
    while token < len(spans):
        first, start, stop = token, spans[token, 0], spans[token, 1]
        while token < min(first + limit, len(spans)) and start <= spans[token, 0] < stop:
            stop = max(stop, spans[token, 1])
            token += 1
        runs[n_runs, 0], runs[n_runs, 1], runs[n_runs, 2], runs[n_runs, 3] = (
            first,
            token,
            start,
            stop,
        )
        n_runs += 1
        most_tokens, most_cells = max(most_tokens, token - first), max(most_cells, stop - start)
    return n_runs, most_tokens, most_cells


@helper
def _task(
    thread: int,
    index: int,
    q: Floats,
    cache: tuple[int, Bytes, int, Bytes, Ints],
    spans: Ints,
    runs: np.ndarray,
    softmax: tuple[f32, f32, Floats],
    scratch: Floats,
    shape: tuple[int, int, int],
    out: Floats,
) -> None:
    key_kind, keys, value_kind, values, cells = cache
    scale, cap, sinks = softmax
    run, head = divmod(index, len(keys))
    first_token, last_token, start, stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
    group, key_dim, value_dim = q.shape[1] // len(keys), q.shape[2], out.shape[2]
    n_rows, cells = (last_token - first_token) * group, cells[start:stop]

    most_rows, dim, n_scores = shape
    memory = scratch[thread]
    chunk, memory = memory[: _CHUNK * dim].reshape(_CHUNK, dim), memory[_CHUNK * dim :]
    transposed, memory = memory[: _CHUNK * dim].reshape(dim, _CHUNK), memory[_CHUNK * dim :]
    rows, memory = memory[: most_rows * dim].reshape(most_rows, dim), memory[most_rows * dim :]
    scores = memory[: most_rows * n_scores].reshape(most_rows, n_scores)
    totals = memory[most_rows * n_scores :]
    ranges = totals[most_rows : 3 * most_rows].view(np.int32).reshape(most_rows, 2)
    _clear(chunk)  # lanes beyond the data are never used, but a stray subnormal would be slow

    for row in range(_round_up(n_rows, _ROWS)):  # copies of the last row fill the last tile
        token, member = divmod(min(row, n_rows - 1), group)
        token += first_token
        ranges[row, 0], ranges[row, 1] = spans[token, 0] - start, spans[token, 1] - start
        for d in range(key_dim):
            rows[row, d] = q[token, head * group + member, d]

    for first in range(0, len(cells), _CHUNK):
        part = cells[first : first + _CHUNK]
        if key_kind == F16 and key_dim % LANES == 0:
            _transpose_halves(keys[head], cells[first:], key_dim, transposed)
        else:
            _gather(key_kind, keys[head], cells[first:], key_dim, chunk)
            for cell in range(0, _round_up(len(part), _WIDTH), LANES):
                for d in range(0, key_dim, LANES):
                    store(
                        f32, transposed, (d, cell), transpose(load(f32, chunk, (cell, d), LANES, 1))
                    )
        _score(rows, n_rows, transposed[:key_dim], len(part), scale, scores, first)

    for row in range(n_rows):
        seen, n_seen = scores[row, ranges[row, 0] :], ranges[row, 1] - ranges[row, 0]
        for i in range(n_seen if cap else 0):
            seen[i] = soft_capped(seen[i], cap)
        sink = sinks[head * group + row % group] if len(sinks) else f32(-np.inf)
        totals[row] = _exponentiate(seen, n_seen, sink)

    _clear(rows)  # the queries are done with; now these rows collect the outputs
    for first in range(0, len(cells), _CHUNK):
        part = cells[first : first + _CHUNK]
        if value_kind == F16 and value_dim % _WIDTH == 0 and n_rows == group <= 2 * _ROWS:
            for row in range(0, n_rows, _ROWS):
                _mix_halves(scores, values[head], cells, first, len(part), value_dim, rows, row)
            continue
        _gather(value_kind, values[head], cells[first:], value_dim, chunk)
        for row in range(0, n_rows, _ROWS):
            _mix_tile(scores, ranges, chunk, first, first + len(part), value_dim, rows, row)

    for row in range(n_rows):
        token, member = divmod(row, group)
        for d in range(value_dim):
            out[first_token + token, head * group + member, d] = rows[row, d] / totals[row]


@helper
def _gather(kind: int, head: Bytes, cells: Ints, dim: int, chunk: Floats) -> None:
    """Read the first _CHUNK of these cells, and start to fetch the next."""
    for i in range(min(len(cells), _CHUNK)):
        later = cells[min(i + _CHUNK, len(cells) - 1)]
        for line in range(0, head.shape[1], CACHE_LINE):
            prefetch(head, (later, line))
        read_row(kind, head[cells[i]], chunk[i, :dim])


@helper
def _transpose_halves(head: Bytes, cells: Ints, dim: int, transposed: Floats) -> None:
    """`_gather` and the transposition in one, for F16. The fetching is spread through the work."""
    last = len(cells) - 1
    for cell in range(0, _round_up(min(len(cells), _CHUNK), _WIDTH), LANES):
        for d in range(0, dim, LANES):
            first_later = cell + _AHEAD + (d & LANES) // 2  # a cache line lasts two steps of d
            for later in range(first_later, first_later + LANES // 2):
                prefetch(head, (cells[min(later, last)], 2 * d))
            halves = load_rows(np.uint16, head, cells[min(cell, last) :], 2 * d)
            store(f32, transposed, (d, cell), transpose(half_to_float(halves)))


@helper
def _mix_halves(
    weights: Floats, head: Bytes, cells: Ints, first: int, n: int, dim: int, out: Floats, row: int
) -> None:
    """`_gather` and `_mix` in one, for F16 and one token, whose rows all see every cell."""
    for d in range(0, dim, _WIDTH):
        mixed = load(f32, out, (row, d), _ROWS, _COLS)
        for i in range(first, first + n):
            for line in range(0, 2 * _WIDTH, CACHE_LINE):
                prefetch(head, (cells[min(i + _AHEAD, len(cells) - 1)], 2 * d + line))
            value = half_to_float(load(np.uint16, head, (cells[i], 2 * d), 1, _COLS))
            mixed = fma(splat(f32, weights, (row, i), _ROWS), value, mixed)
        store(f32, out, (row, d), mixed)


@helper
def _clear(array: Floats) -> None:
    for row in range(array.shape[0]):
        for i in range(0, array.shape[1], LANES):
            store(f32, array, (row, i), zeros(f32, 1, 1))


@helper
def _score(
    queries: Floats, n_rows: int, keys: Floats, n_cells: int, scale: f32, scores: Floats, first: int
) -> None:
    """queries [rows, key_dim] x keys [key_dim, _CHUNK] -> scores[:, first:]"""
    for row in range(0, n_rows, _ROWS):
        for cell in range(0, n_cells, _WIDTH):
            dots = zeros(f32, _ROWS, _COLS)
            for d in range(len(keys)):
                key = load(f32, keys, (d, cell), 1, _COLS)
                dots = fma(splat(f32, queries, (row, d), _ROWS), key, dots)
            store(f32, scores, (row, first + cell), dots * scale)


@helper
def _exponentiate(scores: Floats, n: int, sink: f32) -> f32:
    """Replace scores[:n] by weights and return their sum. Up to 15 more may be overwritten."""
    padded = _round_up(n, LANES)
    for i in range(n, padded):
        scores[i] = -np.inf  # a weight of zero, which changes no sum
    bests = load(f32, scores, (0,), 1, 1)
    for i in range(LANES, padded, LANES):
        bests = maximum(bests, load(f32, scores, (i,), 1, 1))
    best = max(max_lane(bests), sink)
    for i in range(padded):
        scores[i] = exp(scores[i] - best)
    totals = zeros(f32, 1, 1)
    for i in range(0, padded, LANES):
        totals += load(f32, scores, (i,), 1, 1)
    return sum_lanes(totals) + exp(sink - best)


@helper
def _mix_tile(
    weights: Floats,
    ranges: Ints,
    chunk: Floats,  # the values of cells first to last
    first: int,
    last: int,
    value_dim: int,
    out: Floats,
    row: int,
) -> None:
    """Add a chunk's values into _ROWS outputs.

    A cell that a row may not see can hold NaN, and 0 * NaN is NaN, so a weight of zero cannot mask
    it. Only the cells that all these rows see are done together. Each row adds its other cells
    alone, before and after those.
    """
    start, stop = first, last
    for r in range(row, row + _ROWS):
        start, stop = max(start, ranges[r, 0]), min(stop, ranges[r, 1])
    start = min(start, last)
    stop = max(start, stop)
    for r in range(row, row + _ROWS):
        before = max(first, ranges[r, 0]), min(start, ranges[r, 1])
        _mix(weights, chunk, first, before, value_dim, out, r, 1)
    _mix(weights, chunk, first, (start, stop), value_dim, out, row, _ROWS)
    for r in range(row, row + _ROWS):
        after = max(stop, ranges[r, 0]), min(last, ranges[r, 1])
        _mix(weights, chunk, first, after, value_dim, out, r, 1)


@helper
def _mix(
    weights: Floats,
    chunk: Floats,
    first: int,
    cells: tuple[int, int],
    value_dim: int,
    out: Floats,
    row: int,
    n_rows: int,
) -> None:
    if cells[0] >= cells[1]:
        return
    for d in range(0, value_dim, _WIDTH):
        mixed = load(f32, out, (row, d), n_rows, _COLS)
        for cell in range(cells[0], cells[1]):
            value = load(f32, chunk, (cell - first, d), 1, _COLS)
            mixed = fma(splat(f32, weights, (row, cell), n_rows), value, mixed)
        store(f32, out, (row, d), mixed)
