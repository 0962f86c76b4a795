"""Kernels whose rows are independent, shared among threads.

Each checks its indices before it starts, because a task cannot raise.
"""

import numpy as np

from ..formats import BLOCK
from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec import activations, experts, quantize
from ..spec.bounds import check_ids
from ..spec.scalar import f32
from .pool import N_THREADS, JobQueue, parallel, share
from .rotation import hadamard, rotate
from .rows import q8_block, round_to_half
from .tiles import LANES, load, store, sum_lanes, to_float, zeros

_VALUES_PER_TASK = 8192  # below this, handing work over costs more than doing it


@helper
def n_tasks(queue: JobQueue, n_rows: int, n_values: int) -> int:
    return max(1, min(queue[N_THREADS], n_rows, n_values // _VALUES_PER_TASK))


@kernel
def quantize_rows(queue: JobQueue, kind: int, x: Floats, rows: Bytes, runtime: bool) -> None:
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _quantize_rows, n, kind, x, rows, runtime)


@helper
def _quantize_rows(
    _: int, i: int, n: int, kind: int, x: Floats, rows: Bytes, runtime: bool
) -> None:
    start, stop = share(len(x), n, i)
    quantize.quantize_rows(kind, x[start:stop], rows[start:stop], runtime)


@kernel
def round_to_q8(queue: JobQueue, x: Floats, out: Floats) -> None:
    """Quantize to Q8_0 or Q8_1 and back. Both are flat."""
    n = n_tasks(queue, len(x), len(x))
    parallel(queue, n, _round_to_q8, n, x, out)


@helper
def _round_to_q8(_: int, i: int, n: int, x: Floats, out: Floats) -> None:
    for b in range(*share(len(x) // BLOCK, n, i)):
        d, low, high = q8_block(x[b * BLOCK :])
        store(f32, out, (b * BLOCK,), to_float(low) * round_to_half(d))
        store(f32, out, (b * BLOCK + LANES,), to_float(high) * round_to_half(d))


@kernel
def swiglu(queue: JobQueue, gate: Floats, up: Floats, out: Floats) -> None:
    n = n_tasks(queue, len(gate), gate.size)
    parallel(queue, n, _swiglu, n, gate, up, out)


@helper
def _swiglu(_: int, i: int, n: int, gate: Floats, up: Floats, out: Floats) -> None:
    start, stop = share(len(gate), n, i)
    activations.swiglu(gate[start:stop], up[start:stop], out[start:stop])


@kernel
def clamped_swiglu(
    queue: JobQueue,
    gate: Floats,
    up: Floats,
    limit: float,
    sharpness: float,
    offset: float,
    out: Floats,
) -> None:
    n = n_tasks(queue, len(gate), gate.size)
    parallel(queue, n, _clamped_swiglu, n, gate, up, (limit, sharpness, offset), out)


@helper
def _clamped_swiglu(
    _: int, i: int, n: int, gate: Floats, up: Floats, how: tuple, out: Floats
) -> None:
    (start, stop), (limit, sharpness, offset) = share(len(gate), n, i), how
    rows = slice(start, stop)
    activations.clamped_swiglu(gate[rows], up[rows], limit, sharpness, offset, out[rows])


@kernel
def sigmoids(queue: JobQueue, x: Floats, out: Floats) -> None:
    n = n_tasks(queue, len(x), len(x))
    parallel(queue, n, _sigmoids, n, x, out)


@helper
def _sigmoids(_: int, i: int, n: int, x: Floats, out: Floats) -> None:
    start, stop = share(len(x), n, i)
    activations.sigmoids(x[start:stop], out[start:stop])


@kernel
def add_rows(queue: JobQueue, x: Floats, table: Floats, ids: Ints) -> None:
    check_ids(ids, len(table))
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _add_rows, n, x, table, ids)


@helper
def _add_rows(_: int, i: int, n: int, x: Floats, table: Floats, ids: Ints) -> None:
    start, stop = share(len(x), n, i)
    experts.add_rows(x[start:stop], table, ids[start:stop])


@kernel
def weighted_sum(queue: JobQueue, x: Floats, weights: Floats, out: Floats) -> None:
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _weighted_sum, n, x, weights, out)


@helper
def _weighted_sum(_: int, i: int, n: int, x: Floats, weights: Floats, out: Floats) -> None:
    start, stop = share(len(x), n, i)
    experts.weighted_sum(x[start:stop], weights[start:stop], out[start:stop])


@kernel
def geglu(queue: JobQueue, gate: Floats, up: Floats, table: Floats, out: Floats) -> None:
    n = n_tasks(queue, len(gate), gate.size)
    parallel(queue, n, _geglu, n, gate, up, table, out)


@helper
def _geglu(_: int, i: int, n: int, gate: Floats, up: Floats, table: Floats, out: Floats) -> None:
    start, stop = share(len(gate), n, i)
    activations.geglu(gate[start:stop], up[start:stop], table, out[start:stop])


@kernel
def rope(queue: JobQueue, x: Floats, table: Floats, neox: bool, offset: int) -> None:
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _rope, n, x, table, neox, offset)


@helper
def _rope(_: int, i: int, n: int, x: Floats, table: Floats, neox: bool, offset: int) -> None:
    for token in range(*share(len(x), n, i)):
        for head in range(x.shape[1]):
            rotate(x[token, head, offset:], table[token], neox)


@kernel
def hadamard_rows(queue: JobQueue, x: Floats, size: int, out: Floats) -> None:
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _hadamard_rows, n, x, size, out)


@helper
def _hadamard_rows(_: int, i: int, n: int, x: Floats, size: int, out: Floats) -> None:
    for row in range(*share(len(x), n, i)):
        hadamard(x[row], size, out[row])


@kernel
def rms_norm(queue: JobQueue, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    """For rows whose length is a multiple of LANES. Each of the interleaved sums gets a lane."""
    n = n_tasks(queue, len(x), x.size)
    parallel(queue, n, _rms_norm, n, x, weight, f32(eps), out)


@helper
def _rms_norm(_: int, i: int, n: int, x: Floats, weight: Floats, eps: f32, out: Floats) -> None:
    for row in range(*share(len(x), n, i)):
        sums = zeros(f32, 1, 1)
        for d in range(0, len(weight), LANES):
            values = load(f32, x, (row, d), 1, 1)
            sums += values * values
        scale = f32(1) / np.sqrt(sum_lanes(sums) / f32(len(weight)) + eps)
        for d in range(0, len(weight), LANES):
            scaled = load(f32, x, (row, d), 1, 1) * scale
            store(f32, out, (row, d), scaled * load(f32, weight, (d,), 1, 1))
