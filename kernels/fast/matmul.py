"""The SIMD kernels for the matmuls of `spec/`, over the panels of `panel.py`.

A tile of accumulators covers a few tokens (its rows) by one panel of outputs (its lanes), so
that each weight is unpacked once for several tokens. This file shares the tiles out among
threads. `block_tile.py`, `k_tile.py` and `code_tile.py` work out a tile of quantized weights.
"""

from functools import cache
from typing import Any

import numpy as np

from ..formats import BF16, BLOCK, F8_E4M3, F16, F32, FORMATS, K_BLOCK, Format
from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec.checks import check_kind
from ..spec.scalar import f32
from . import block_tile, code_tile, k_tile
from .code_layout import PACKED_AS
from .lowerings import TILE_COLS, TILE_ROWS, half_to_float
from .panel import CACHE_LINE, PANEL, halves_at, signed_bytes_at, words_at
from .pool import N_THREADS, JobQueue, parallel, share
from .tiles import Tile, fma, from_bits, prefetch, splat, store, zeros

_TOKENS_PER_TASK = 64  # their activations stay in the second-level cache while weights stream by
_BYTES_PER_TASK = 1 << 20
_PREFETCH_BYTES = 2048

# The kinds that `float_tile` handles. The other tiles have such a table too. Tiles run in tasks
# and cannot raise, so `matmul_for` refuses any kind that is in none of them.
_FLOAT_BITS = {F32: 32, F16: 16, BF16: 16, F8_E4M3: 8}


@cache
def matmul_for(format: Format) -> Any:
    """The kernel for one weight type. A model compiles only the types that it has."""
    all_bits = _FLOAT_BITS | block_tile.BITS | k_tile.BITS | code_tile.BITS
    check_kind(format, all_bits, "the SIMD matmul")
    if format.kind in PACKED_AS:
        return matmul_for(FORMATS[PACKED_AS[format.kind]])
    kind, bits = format.kind, all_bits[format.kind]

    def floats(queue: JobQueue, panels: Bytes, first_panels: Ints, x: Floats, out: Floats) -> None:
        n_ranges, n_tasks = _plan(queue, panels, len(x))
        parallel(queue, n_tasks, _float_task, n_ranges, kind, bits, panels, first_panels, x, out)

    def blocks(queue: JobQueue, panels: Bytes, first_panels: Ints, x: Floats, out: Floats) -> None:
        q = np.empty((len(x), x.shape[1] // BLOCK * block_tile.WORDS), np.int32)
        n_tasks = min(queue[N_THREADS], (len(x) + 7) // 8)
        parallel(queue, n_tasks, block_tile.quantize, n_tasks, kind, x, q)
        n_ranges, n_tasks = _plan(queue, panels, len(x))
        parallel(queue, n_tasks, _block_task, n_ranges, kind, bits, panels, first_panels, q, out)

    def k_blocks(
        queue: JobQueue, panels: Bytes, first_panels: Ints, x: Floats, out: Floats
    ) -> None:
        q = np.empty((len(x), x.shape[1] // K_BLOCK * k_tile.WORDS), np.int32)
        n_tasks = min(queue[N_THREADS], (len(x) + 7) // 8)
        parallel(queue, n_tasks, k_tile.quantize, n_tasks, kind, bits, x, q)
        n_ranges, n_tasks = _plan(queue, panels, len(x))
        parallel(queue, n_tasks, _k_task, n_ranges, kind, bits, panels, first_panels, q, out)

    def codes(queue: JobQueue, panels: Bytes, first_panels: Ints, x: Floats, out: Floats) -> None:
        q = np.empty((len(x), code_tile.n_words(kind, x.shape[1])), np.int32)
        n_tasks = min(queue[N_THREADS], (len(x) + 7) // 8)
        parallel(queue, n_tasks, code_tile.quantize, n_tasks, kind, bits, x, q)
        n_ranges, n_tasks = _plan(queue, panels, len(x))
        parallel(queue, n_tasks, _code_task, n_ranges, kind, bits, panels, first_panels, q, out)

    quantized = blocks if kind in block_tile.BITS else k_blocks if kind in k_tile.BITS else codes
    function = floats if kind in _FLOAT_BITS else quantized
    function.__qualname__ = f"matmul_{format.name}"  # Numba names symbols and files after this
    return kernel(function)


@helper
def _plan(queue: JobQueue, panels: Bytes, n_tokens: int) -> tuple[int, int]:
    """A task is some tokens by a range of panels. Return how many ranges, and how many tasks."""
    n_threads = queue[N_THREADS]
    per_thread = max(1 + panels.size // (n_threads * _BYTES_PER_TASK), min(n_tokens // 16, 3))
    n_ranges = min(len(panels), n_threads * per_thread)
    return n_ranges, n_ranges * -(-n_tokens // _TOKENS_PER_TASK)


def _task_of(tile: Any, n_rows: int) -> Any:
    def task(
        thread: int,
        index: int,
        n_ranges: int,
        kind: int,
        bits: int,
        panels: Bytes,
        first_panels: Ints,
        x: Any,
        out: Floats,  # flat: each matrix's [n_tokens, its panels * PANEL], one after another
    ) -> None:
        first_token = index // n_ranges * _TOKENS_PER_TASK
        last_token = min(first_token + _TOKENS_PER_TASK, len(x))
        n_full, n_single = divmod(last_token - first_token, n_rows)
        start, stop = share(len(panels), n_ranges, index % n_ranges)

        for matrix in range(len(first_panels) - 1):
            first, last = first_panels[matrix], first_panels[matrix + 1]
            result = out[len(x) * first * PANEL : len(x) * last * PANEL].reshape(len(x), -1)
            for p in range(max(start, first), min(stop, last)):
                token, column = first_token, (p - first) * PANEL
                for i in range(n_full + n_single):
                    ahead = _ahead(panels[p], i, n_full + n_single)
                    if i < n_full:
                        products = tile(kind, bits, panels[p], ahead, x, token, n_rows)
                        store(f32, result, (token, column), products)
                        token += n_rows
                    else:
                        product = tile(kind, bits, panels[p], ahead, x, token, 1)
                        store(f32, result, (token, column), product)
                        token += 1

    task.__qualname__ = f"task_of_{tile.__name__}"
    return helper(task)


@helper
def _ahead(panel: Bytes, i: int, n_tiles: int) -> tuple[int, int]:
    """The bytes that tile i prefetches while it reads a block, counted from that block's start.

    With few tokens, nearly all the time goes to reading weights from memory. If a panel has only
    one tile, that tile prefetches a little ahead of where it reads. If it has several, each
    prefetches a share of the next panel, so that memory is busy all the time.
    """
    size = panel.shape[1]
    if n_tiles == 1:
        return max(size, _PREFETCH_BYTES), max(size, _PREFETCH_BYTES) + size
    start, stop = share(-(-size // CACHE_LINE), n_tiles, i)
    return panel.size + start * CACHE_LINE, panel.size + stop * CACHE_LINE


@helper
def float_tile(
    kind: int, _: int, panel: Bytes, ahead: tuple[int, int], x: Floats, token: int, n_tokens: int
) -> Tile:
    total = zeros(f32, n_tokens, TILE_COLS)
    for i in range(len(panel)):
        prefetch(panel, (i, ahead[0]))
        if kind == F32:
            weights = from_bits(words_at(panel, i, 0))
        elif kind == F16:
            weights = half_to_float(halves_at(panel, i, 0))
        elif kind == BF16:
            weights = from_bits(halves_at(panel, i, 0) << 16)
        else:  # F8_E4M3, the last in _FLOAT_BITS, by way of a half as in `scalar.e4m3_to_float`
            halves = signed_bytes_at(panel, i, 0) << 7 & 0xBF80
            nan_bit = halves + 0x80 & 0x4000  # only seven ones carry this far
            weights = half_to_float(halves | nan_bit) * f32(256)
        total = fma(weights, splat(f32, x, (token, i), n_tokens), total)
    return total


_float_task = _task_of(float_tile, TILE_ROWS * TILE_COLS)  # it has no partial sums to hold
_block_task = _task_of(block_tile.block_tile, TILE_ROWS)
_k_task = _task_of(k_tile.k_tile, TILE_ROWS)
_code_task = _task_of(code_tile.code_tile, TILE_ROWS)
