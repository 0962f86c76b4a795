"""Kernels whose rows are independent: mostly the definitions themselves, shared among threads."""

import numpy as np

from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec import activations, hadamard, indexer, quantize, shift
from ..spec import rope as rotation
from ..spec.bounds import check_cells, check_spans
from ..spec.scalar import f32
from .pool import N_THREADS, Board, parallel, share
from .tiles import LANES, load, sum_lanes, zeros

_VALUES_PER_TASK = 8192  # below this, handing work over costs more than doing it


@helper
def _n_tasks(board: Board, n_rows: int, n_values: int) -> int:
    return max(1, min(2 * board[N_THREADS], n_rows, n_values // _VALUES_PER_TASK))


@kernel
def quantize_rows(board: Board, kind: int, x: Floats, rows: Bytes, runtime: bool) -> None:
    n = _n_tasks(board, len(x), x.size)
    parallel(board, n, _quantize_rows, n, kind, x, rows, runtime)


@helper
def _quantize_rows(
    _: int, i: int, n: int, kind: int, x: Floats, rows: Bytes, runtime: bool
) -> None:
    start, stop = share(len(x), n, i)
    quantize.quantize_rows(kind, x[start:stop], rows[start:stop], runtime)


@kernel
def set_rows(board: Board, kind: int, x: Floats, cache: Bytes, slots: Ints) -> None:
    check_cells(slots, cache)  # here too, because a task cannot raise
    n = _n_tasks(board, len(x), x.size)
    parallel(board, n, _set_rows, n, kind, x, cache, slots)


@helper
def _set_rows(_: int, i: int, n: int, kind: int, x: Floats, cache: Bytes, slots: Ints) -> None:
    start, stop = share(len(x), n, i)
    quantize.set_rows(kind, x[start:stop], cache, slots[start:stop])


@kernel
def swiglu(board: Board, gate: Floats, up: Floats, out: Floats) -> None:
    n = _n_tasks(board, len(gate), gate.size)
    parallel(board, n, _swiglu, n, gate, up, out)


@helper
def _swiglu(_: int, i: int, n: int, gate: Floats, up: Floats, out: Floats) -> None:
    start, stop = share(len(gate), n, i)
    activations.swiglu(gate[start:stop], up[start:stop], out[start:stop])


@kernel
def geglu(board: Board, gate: Floats, up: Floats, table: Floats, out: Floats) -> None:
    n = _n_tasks(board, len(gate), gate.size)
    parallel(board, n, _geglu, n, gate, up, table, out)


@helper
def _geglu(_: int, i: int, n: int, gate: Floats, up: Floats, table: Floats, out: Floats) -> None:
    start, stop = share(len(gate), n, i)
    activations.geglu(gate[start:stop], up[start:stop], table, out[start:stop])


@kernel
def select_cells(
    board: Board,
    q: Floats,
    weights: Floats,
    kind: int,
    keys: Bytes,
    cells: Ints,
    spans: Ints,
    chosen: Ints,
    n_chosen: Ints,
) -> None:
    check_cells(cells, keys)
    check_spans(spans, cells)
    parallel(board, len(q), _select_cells, q, weights, (kind, keys, cells), spans, chosen, n_chosen)


@helper
def _select_cells(
    _: int, i: int, q: Floats, weights: Floats, cache: tuple, spans: Ints, chosen: Ints, n: Ints
) -> None:
    one = slice(i, i + 1)
    kind, keys, cells = cache
    indexer.select_cells(q[one], weights[one], kind, keys, cells, spans[one], chosen[one], n[one])


@kernel
def rope(board: Board, x: Floats, turns: Floats, neox: bool, offset: int) -> None:
    n = _n_tasks(board, len(x), x.size)
    parallel(board, n, _rope, n, x, turns, neox, offset)


@helper
def _rope(_: int, i: int, n: int, x: Floats, turns: Floats, neox: bool, offset: int) -> None:
    start, stop = share(len(x), n, i)
    rotation.rope(x[start:stop], turns[start:stop], neox, offset)


@kernel
def hadamard_rows(board: Board, x: Floats, size: int) -> None:
    n = _n_tasks(board, len(x), x.size)
    parallel(board, n, _hadamard_rows, n, x, size)


@helper
def _hadamard_rows(_: int, i: int, n: int, x: Floats, size: int) -> None:
    start, stop = share(len(x), n, i)
    hadamard.hadamard_rows(x[start:stop], size)


@kernel
def shift_keys(
    board: Board,
    kind: int,
    keys: Bytes,
    head_dim: int,
    hadamard_size: int,
    cells: Ints,
    turn_of: Ints,
    turns: Floats,
    neox: bool,
    offset: int,
) -> None:
    check_cells(cells, keys)
    n = _n_tasks(board, len(cells), len(cells) * len(keys) * head_dim)
    cache = (kind, keys, head_dim, hadamard_size)
    parallel(board, n, _shift_keys, n, cache, cells, turn_of, (turns, neox, offset))


@helper
def _shift_keys(
    _: int, i: int, n: int, cache: tuple, cells: Ints, turn_of: Ints, how: tuple
) -> None:
    start, stop = share(len(cells), n, i)
    shift.shift_keys(*cache, cells[start:stop], turn_of[start:stop], *how)


@kernel
def rms_norm(board: Board, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    n = _n_tasks(board, len(x), x.size)
    parallel(board, n, _rms_norm, n, x, weight, f32(eps), out)


@helper
def _rms_norm(_: int, i: int, n: int, x: Floats, weight: Floats, eps: f32, out: Floats) -> None:
    """Each of the interleaved sums gets a lane."""
    start, stop = share(len(x), n, i)
    if len(weight) % LANES:
        activations.rms_norm(x[start:stop], weight, np.float64(eps), out[start:stop])
        return
    for row in range(start, stop):
        sums = zeros(f32, 1, 1)
        for d in range(0, len(weight), LANES):
            values = load(f32, x, (row, d), 1, 1)
            sums += values * values
        scale = f32(1) / np.sqrt(sum_lanes(sums) / f32(len(weight)) + eps)
        for d in range(len(weight)):
            out[row, d] = x[row, d] * scale * weight[d]
