"""The twin of `spec/matmul.py`, over the panels of `packing.py`.

A tile of accumulators covers a few tokens (its rows) by one panel of outputs (its lanes), so
that each weight is unpacked once for several tokens.
"""

from functools import cache
from typing import Any

import numpy as np

from ..formats import BLOCK, F16, F32, IQ4_NL, Q4_0, Q4_1, Q5_0, Q8_0, Q8_1, Format
from ..jit import Bytes, Floats, Ints, helper, kernel
from ..spec import scalar
from ..spec.dequantize import has_fifth_bit, has_minimum
from ..spec.scalar import ROUNDER, f32
from .lowerings import (
    BYTE_BIAS,
    TILE_COLS,
    TILE_ROWS,
    dot_bytes,
    dot_total,
    half_to_float,
    iq4_bytes,
)
from .packing import CACHE_LINE, PANEL
from .pool import N_THREADS, Board, parallel, share
from .tiles import (
    LANES,
    Tile,
    bits_of,
    fma,
    from_bits,
    load,
    max_lane,
    maximum,
    prefetch,
    splat,
    store,
    sum_lanes,
    to_float,
    zeros,
)

i32 = np.int32

# A block of quantized activations, in 32-bit words: eight of levels, then these.
_SCALE, _CORRECTION, _SUM, _WORDS = 8, 9, 10, 11

_TOKENS_PER_TASK = 64  # their activations stay in the second-level cache while weights stream by
_BYTES_PER_TASK = 1 << 20
_PREFETCH_BYTES = 2048

_NIBBLES, _FIFTH_BITS = 0x0F0F0F0F, 0x10101010


@cache
def matmul_for(format: Format) -> Any:
    """The kernel for one weight type. A model compiles only the types that it has."""
    kind, bits = format.kind, {Q4_0: 4, Q4_1: 4, IQ4_NL: 8, Q8_0: 8, Q8_1: 8}.get(format.kind, 5)

    def quantized(board: Board, panels: Bytes, first_panels: Ints, x: Floats, out: Floats) -> None:
        levels = np.empty((len(x), x.shape[1] // BLOCK * _WORDS), np.int32)
        n_tasks = min(board[N_THREADS], (len(x) + 7) // 8)
        parallel(board, n_tasks, _quantize_task, n_tasks, kind, x, levels)
        n_ranges, n_tasks = _plan(board, panels, len(x))
        parallel(board, n_tasks, _task, n_ranges, kind, bits, panels, first_panels, levels, out)

    def floats(board: Board, panels: Bytes, first_panels: Ints, x: Floats, out: Floats) -> None:
        n_ranges, n_tasks = _plan(board, panels, len(x))
        parallel(board, n_tasks, _task, n_ranges, kind, bits, panels, first_panels, x, out)

    function = quantized if format.quantized else floats
    function.__qualname__ = f"matmul_{format.name}"  # Numba names symbols and files after this
    return kernel(function)


@helper
def _plan(board: Board, panels: Bytes, n_tokens: int) -> tuple[int, int]:
    """A task is some tokens by a range of panels. Return how many ranges, and how many tasks."""
    n_threads = board[N_THREADS]
    per_thread = max(1 + panels.size // (n_threads * _BYTES_PER_TASK), min(n_tokens // 4, 3))
    n_ranges = min(len(panels), n_threads * per_thread)
    return n_ranges, n_ranges * -(-n_tokens // _TOKENS_PER_TASK)


@helper
def _task(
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
    tiled = last_token - (last_token - first_token) % TILE_ROWS
    start, stop = share(len(panels), n_ranges, index % n_ranges)

    for matrix in range(len(first_panels) - 1):
        first, last = first_panels[matrix], first_panels[matrix + 1]
        result = out[len(x) * first * PANEL : len(x) * last * PANEL].reshape(len(x), -1)
        for p in range(max(start, first), min(stop, last)):
            column = (p - first) * PANEL
            for token in range(first_token, tiled, TILE_ROWS):
                tile = _tile(kind, bits, panels[p], x, token, TILE_ROWS)
                store(f32, result, (token, column), tile)
            for token in range(tiled, last_token):
                store(f32, result, (token, column), _tile(kind, bits, panels[p], x, token, 1))


@helper
def _tile(kind: int, bits: int, panel: Bytes, x: Any, token: int, n_tokens: int) -> Tile:
    if isinstance(x[0, 0], np.float32):  # settled at compile time
        return _float_tile(kind, panel, x, token, n_tokens)
    return _quantized_tile(kind, bits, panel, x, token, n_tokens)


@helper
def _float_tile(kind: int, panel: Bytes, x: Floats, token: int, n_tokens: int) -> Tile:
    total = zeros(f32, n_tokens, TILE_COLS)
    for i in range(len(panel)):
        if n_tokens == 1:
            prefetch(panel, (i, _PREFETCH_BYTES))
        if kind == F32:
            weights = load(f32, panel, (i, 0), 1, TILE_COLS)
        elif kind == F16:
            weights = half_to_float(load(np.uint16, panel, (i, 0), 1, TILE_COLS))
        else:
            weights = from_bits(load(np.uint16, panel, (i, 0), 1, TILE_COLS) << 16)
        total = fma(weights, splat(f32, x, (token, i), n_tokens), total)
    return total


@helper
def _quantized_tile(kind: int, bits: int, panel: Bytes, x: Ints, token: int, n_tokens: int) -> Tile:
    fifth_at = PANEL * (4 if has_minimum(kind) else 2)
    words_at = fifth_at + (4 * PANEL if has_fifth_bit(kind) else 0)
    n_words = 8 if kind == Q8_0 or kind == Q8_1 else 4

    total = zeros(f32, n_tokens, TILE_COLS)
    for b in range(len(panel)):
        if n_tokens == 1:  # then the weights come from memory, and that is all the cost
            for line in range(0, words_at + 4 * PANEL * n_words, CACHE_LINE):
                prefetch(panel, (b, line + _PREFETCH_BYTES))

        at, partial = b * _WORDS, zeros(i32, n_tokens, TILE_COLS)
        for w in range(4):
            low = load(i32, panel, (b, words_at + 4 * PANEL * w), 1, TILE_COLS)
            if n_words == 8:
                high = load(i32, panel, (b, words_at + 4 * PANEL * (w + 4)), 1, TILE_COLS)
            else:
                low, high = low & _NIBBLES, low >> 4 & _NIBBLES
            if has_fifth_bit(kind):
                fifth = load(i32, panel, (b, fifth_at), 1, TILE_COLS)
                low, high = low | fifth << (4 - w) & _FIFTH_BITS, high | fifth >> w & _FIFTH_BITS
            if kind == IQ4_NL:
                low, high = iq4_bytes(low), iq4_bytes(high)
            partial = dot_bytes(partial, low, splat(i32, x, (token, at + w), n_tokens), bits)
            partial = dot_bytes(partial, high, splat(i32, x, (token, at + w + 4), n_tokens), bits)

        dot = dot_total(partial, bits)
        if _bias(kind):
            dot += splat(i32, x, (token, at + _CORRECTION), n_tokens)
        d = half_to_float(load(np.uint16, panel, (b, 0), 1, TILE_COLS))
        total = fma(to_float(dot), d * splat(f32, x, (token, at + _SCALE), n_tokens), total)
        if has_minimum(kind):
            m = half_to_float(load(np.uint16, panel, (b, 2 * PANEL), 1, TILE_COLS))
            total = fma(m, splat(f32, x, (token, at + _SUM), n_tokens), total)
    return total


@helper
def _bias(kind: int) -> int:
    """How much too large each weight is when `dot_bytes` sees it."""
    if has_minimum(kind):
        return 0
    return 8 if kind == Q4_0 else 16 if kind == Q5_0 else BYTE_BIAS


@helper
def _quantize_task(thread: int, index: int, n_tasks: int, kind: int, x: Floats, out: Ints) -> None:
    """Upstream's runtime Q8_0 or Q8_1, laid out for `splat`."""
    start, stop = share(len(x), n_tasks, index)
    for token in range(start, stop):
        for b in range(x.shape[1] // BLOCK):
            low = load(f32, x, (token, b * BLOCK), 1, 1)
            high = load(f32, x, (token, b * BLOCK + LANES), 1, 1)
            # Magnitudes order as their bits do, and that way a NaN is the largest.
            magnitudes = maximum(bits_of(low) & 0x7FFFFFFF, bits_of(high) & 0x7FFFFFFF)
            largest = scalar.from_bits(max_lane(magnitudes))
            per_step = f32(127) / largest if largest != 0 else f32(0)
            low_levels = bits_of(low * per_step + ROUNDER) - scalar.bits_of(ROUNDER)
            high_levels = bits_of(high * per_step + ROUNDER) - scalar.bits_of(ROUNDER)

            at, total = b * _WORDS, sum_lanes(low_levels + high_levels)
            store(np.int8, out, (token, at), low_levels)
            store(np.int8, out, (token, at + 4), high_levels)
            d = largest / f32(127)
            out[token, at + _SCALE] = scalar.bits_of(_round_to_half(d))
            out[token, at + _CORRECTION] = -_bias(kind) * total
            if has_minimum(kind):
                block_sum = _round_to_half(d * f32(total))
                if np.isinf(block_sum):
                    block_sum = _round_to_half(d) * f32(total)
                out[token, at + _SUM] = scalar.bits_of(block_sum)


@helper
def _round_to_half(value: f32) -> f32:
    return scalar.half_to_float(scalar.float_to_half(value))
