"""The SIMD kernel for `spec/attention.py`.

A task takes one head of K and V and a run of tokens. It puts those tokens' queries, for all the
query heads of the group, in the rows of one matrix. The cache is read a chunk of cells at a time,
and each chunk is dequantized once for all the rows. For scores each lane takes one cell, and for
outputs each lane takes one dimension, so every sum keeps its defined order.

One token may have too few heads to keep the threads busy. Each step is then a launch of its own,
in which a task takes a part of a head: some cells to score, some rows to turn into weights, or some
dimensions to mix.
"""

import numpy as np

from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec.activations import soft_capped
from ..spec.bounds import check_cells, check_spans
from ..spec.scalar import exp, f32
from .cache_reads import (
    CHUNK,
    can_read_in_place,
    cells_ahead,
    read_columns,
    read_in_place,
    read_rows,
)
from .lowerings import TILE_COLS
from .panel import PANEL
from .pool import N_THREADS, JobQueue, parallel, share
from .tiles import LANES, filled, fma, load, max_lane, maximum, splat, store, sum_lanes, zeros

ROWS, _COLS = 4, TILE_COLS**2  # of a tile of accumulators
_WIDTH = _COLS * LANES
_ROWS_PER_TASK = 48
_PRODUCTS_WORTH_PARTS = 1 << 16  # in one head's scores
_SCORE, _WEIGH, _MIX = 1, 2, 4  # the steps, as bits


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
    group, n_threads = q.shape[1] // len(keys), queue[N_THREADS]
    runs = np.empty((len(q), 4), np.int64)
    n_runs, most_tokens, most_cells = _find_runs(spans, max(1, _ROWS_PER_TASK // group), runs)

    n_heads, n_rows = n_runs * len(keys), round_up(most_tokens * group, ROWS)
    dim = round_up(max(q.shape[2], out.shape[2]), _WIDTH)
    in_parts = (
        most_tokens == 1
        and can_read_in_place(value_kind, out.shape[2])
        and n_heads % n_threads != 0
        and n_heads < 4 * n_threads
        and n_rows * most_cells * dim >= _PRODUCTS_WORTH_PARTS
    )
    # `_exponentiate` writes up to a chunk past a row's end. One more vector holds the row's sum,
    # and avoids a power-of-two stride, at which rows would compete for the same cache lines.
    n_scores = round_up(most_cells, CHUNK) + CHUNK + LANES
    scores = aligned_floats(n_heads if in_parts else n_threads, n_rows, n_scores)
    scratch = aligned_floats(n_threads, 2 * CHUNK + n_rows, dim)
    ranges = np.empty((n_threads, n_rows + LANES, 2), np.int32)  # the cells that each row sees

    cache, softmax = (key_kind, keys, value_kind, values, cells), (f32(scale), f32(cap), sinks)
    operands = q, cache, spans, runs[:n_runs], softmax, (scratch, ranges, scores), out
    n_parts = n_threads if in_parts else 1
    for launch in range(3 if in_parts else 1):
        steps = 1 << launch if in_parts else _SCORE | _WEIGH | _MIX
        parallel(queue, n_heads * n_parts, _task, steps, n_parts, operands)


@kernel
def aligned_floats(n: int, n_rows: int, width: int) -> Floats:
    raw = np.empty(n * n_rows * width + LANES, np.float32)
    skip = -(np.int64(raw.ctypes.data) // 4) % LANES
    return raw[skip : skip + len(raw) - LANES].reshape(n, n_rows, width)


@helper
def round_up(n: int, multiple: int) -> int:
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
def _task(thread: int, index: int, steps: int, n_parts: int, operands: tuple) -> None:
    q, cache, spans, runs, (scale, cap, sinks), (scratch, all_ranges, all_scores), out = operands
    key_kind, keys, value_kind, values, cells = cache
    whole, part = divmod(index, n_parts)
    head, run = divmod(whole, len(runs))
    first_token, last_token, start, stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
    group, key_dim, value_dim = q.shape[1] // len(keys), q.shape[2], out.shape[2]
    n_rows, cells = (last_token - first_token) * group, cells[start:stop]

    scores, ranges = all_scores[whole if n_parts > 1 else thread], all_ranges[thread]
    chunk, rows = scratch[thread, :CHUNK], scratch[thread, 2 * CHUNK :]
    transposed = scratch[thread, CHUNK : 2 * CHUNK].reshape(-1, CHUNK)
    for row in range(round_up(n_rows, ROWS)):  # copies of the last row fill the last tile
        token = first_token + min(row, n_rows - 1) // group
        ranges[row, 0], ranges[row, 1] = spans[token, 0] - start, spans[token, 1] - start

    if steps & _SCORE:
        if len(cells) < CHUNK:  # lanes beyond the data are never used, but subnormals are slow
            _clear(scratch[thread, : 2 * CHUNK])
        for row in range(round_up(n_rows, ROWS)):
            token, member = divmod(min(row, n_rows - 1), group)
            query, its_row = q[first_token + token, head * group + member], rows[row]
            for d in range(len(query)):
                its_row[d] = query[d]
        for i in range(*share(-(-len(cells) // CHUNK), n_parts, part)):
            first = i * CHUNK
            read_columns(key_kind, keys[head], cells[first:], key_dim, chunk, transposed)
            n_cells = min(len(cells) - first, CHUNK)
            score_chunk(rows, n_rows, transposed[:key_dim], n_cells, scale, scores, first)

    if steps & _WEIGH:
        for row in range(*share(n_rows, n_parts, part)):
            seen, n_seen = scores[row, ranges[row, 0] :], ranges[row, 1] - ranges[row, 0]
            for i in range(n_seen if cap else 0):
                seen[i] = soft_capped(seen[i], cap)
            sink = sinks[head * group + row % group] if len(sinks) else f32(-np.inf)
            scores[row, -1] = _exponentiate(seen, n_seen, sink)

    if steps & _MIX:
        low, high = share(-(-value_dim // CHUNK), n_parts, part)  # whole cache lines
        low, high = min(low * CHUNK, value_dim), min(high * CHUNK, value_dim)
        _clear(rows)  # the queries are done with; now these rows collect the outputs
        if value_dim % _WIDTH:
            _clear(chunk)
        in_place = n_rows == group and can_read_in_place(value_kind, value_dim)
        for first in range(0, len(cells), CHUNK):
            last = min(first + CHUNK, len(cells))
            if not in_place:
                read_rows(value_kind, values[head], cells[first:], value_dim, chunk)
            for row in range(0, n_rows, ROWS):
                if in_place:
                    area = first, last, low, high
                    _mix_in_place(scores, value_kind, values[head], cells, area, rows, row)
                else:
                    _mix_tile(scores, ranges, chunk, first, last, value_dim, rows, row)
        for row in range(n_rows):
            token, member = divmod(row, group)
            result = out[first_token + token, head * group + member, low:high]
            mixed, total = rows[row, low:high], scores[row, -1]
            for d in range(len(result)):
                result[d] = mixed[d] / total


@helper
def _mix_in_place(
    weights: Floats, kind: int, head: Bytes, cells: Ints, area: tuple, out: Floats, row: int
) -> None:
    """For one token, whose rows all see every cell. `area` is a range of cells and one of dims."""
    first, last, low, high = area
    now, later = cells[first:last], cells[first + cells_ahead(head, cells[first:]) :]
    for d in range(low, high, PANEL):
        mixed = load(f32, out, (row, d), ROWS, TILE_COLS)
        for i in range(len(now)):
            value = read_in_place(kind, head, now[i], later[i], d)
            mixed = fma(splat(f32, weights, (row, first + i), ROWS), value, mixed)
        store(f32, out, (row, d), mixed)


@helper
def _clear(array: Floats) -> None:
    for row in range(array.shape[0]):
        for i in range(0, array.shape[1], LANES):
            store(f32, array, (row, i), zeros(f32, 1, 1))


@helper
def score_chunk(
    queries: Floats, n_rows: int, keys: Floats, n_cells: int, scale: f32, scores: Floats, first: int
) -> None:
    """queries [rows, key_dim] x keys [key_dim, CHUNK] -> scores[:, first:]"""
    for row in range(0, n_rows, ROWS):
        for cell in range(0, n_cells, _WIDTH):
            dots = zeros(f32, ROWS, _COLS)
            for d in range(len(keys)):
                key = load(f32, keys, (d, cell), 1, _COLS)
                dots = fma(splat(f32, queries, (row, d), ROWS), key, dots)
            store(f32, scores, (row, first + cell), dots * scale)


@helper
def _exponentiate(scores: Floats, n: int, sink: f32) -> f32:
    """Replace scores[:n] by weights and return their sum. A CHUNK more are overwritten."""
    padded = round_up(n, CHUNK)  # the compiler would work out the last few one at a time
    for i in range(0, CHUNK, LANES):
        store(f32, scores, (n + i,), filled(f32(-np.inf)))  # a weight of zero changes no sum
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
    """Add a chunk's values into ROWS outputs.

    A cell that a row may not see can hold NaN, and 0 * NaN is NaN, so a weight of zero cannot mask
    it. Only the cells that all these rows see are done together. Each row adds its other cells
    alone, before and after those.
    """
    start, stop = first, last
    for r in range(row, row + ROWS):
        start, stop = max(start, ranges[r, 0]), min(stop, ranges[r, 1])
    start = min(start, last)
    stop = max(start, stop)
    for is_after in range(2):
        for r in range(row, row + ROWS if start > first or stop < last else row):
            low, high = (stop, last) if is_after else (first, start)
            alone = max(low, ranges[r, 0]), min(high, ranges[r, 1])
            _mix(weights, chunk, first, alone, value_dim, out, r, 1)
        if not is_after:
            _mix(weights, chunk, first, (start, stop), value_dim, out, row, ROWS)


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
