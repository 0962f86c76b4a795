"""A tile of products for the types of `spec/k_quants.py`, and the activations that it reads."""

import numpy as np

from ..formats import IQ4_XS, K_BLOCK, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from ..jit import Bytes, Floats, Ints, helper
from ..spec import scalar
from ..spec.k_quants import group_size, has_minimums, offset_of_d
from ..spec.scalar import f32
from .lowerings import (
    BYTE_BIAS,
    NARROW_SUMS,
    TILE_COLS,
    add_scaled,
    dot_bytes,
    dot_shorts,
    half_to_float,
    iq4_bytes,
)
from .packing import CACHE_LINE, halves_at, words_at
from .pool import share
from .rows import levels_of, magnitudes_of
from .tiles import (
    LANES,
    Tile,
    first_lane,
    fma,
    keep_order,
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

# A block of quantized activations, in 32-bit words: 64 of levels, the scale, and 16 for the
# groups' sums. A type with a bias gets each group's correction there. One with minimums gets
# minus each sum as an int16, with every four groups in the order 0, 2, 1, 3.
_SCALE, _SUMS, WORDS = 64, 65, 81

_ONES = 0x01010101  # a small number times this stands in each byte of a word


@helper
def k_tile(
    kind: int, bits: int, panel: Bytes, ahead: tuple[int, int], x: Ints, token: int, n_tokens: int
) -> Tile:
    total, none = zeros(f32, n_tokens, TILE_COLS), zeros(i32, n_tokens, TILE_COLS)
    for b in range(len(panel)):
        at, dot, line = b * WORDS, none, ahead[0]
        for i in range(4):
            while (line - ahead[0]) * 4 < (ahead[1] - ahead[0]) * (i + 1):
                prefetch(panel, (b, line))
                line += CACHE_LINE

            # These groups share bytes. Spelled out, each one's shifts are constants.
            if group_size(kind) == 32:
                dot = _add_group(dot, kind, bits, panel, b, 2 * i, x, token, n_tokens)
                dot = _add_group(dot, kind, bits, panel, b, 2 * i + 1, x, token, n_tokens)
            else:
                first = (i & 2) << 2 | i & 1
                dot = _add_group(dot, kind, bits, panel, b, first, x, token, n_tokens)
                dot = _add_group(dot, kind, bits, panel, b, first | 2, x, token, n_tokens)
                dot = _add_group(dot, kind, bits, panel, b, first | 4, x, token, n_tokens)
                dot = _add_group(dot, kind, bits, panel, b, first | 6, x, token, n_tokens)

        if kind == Q3_K or kind == Q6_K:
            halves = halves_at(panel, b, offset_of_d(kind))
        else:
            halves = words_at(panel, b, offset_of_d(kind))
        dx = splat(f32, x, (token, at + _SCALE), n_tokens)
        total = fma(to_float(dot), half_to_float(halves) * dx, total)
        if has_minimums(kind):
            dot = none
            for w in range(K_BLOCK // group_size(kind) // 4):
                four = _minimums(kind, panel, b, w)
                for odd in range(2):
                    sums = splat(i32, x, (token, at + _SUMS + 2 * w + odd), n_tokens)
                    dot = dot_shorts(dot, four >> 8 * odd & 0x00FF00FF, sums)
            total = fma(to_float(dot), half_to_float(halves >> 16) * dx, total)
    return total


@helper
def _add_group(
    dot: Tile,
    kind: int,
    bits: int,
    panel: Bytes,
    b: int,
    group: int,
    x: Ints,
    token: int,
    n_tokens: int,
) -> Tile:
    if group_size(kind) == 16:
        keep_order()  # or the bytes that four groups share stay in registers, and the sums spill
    at, n_words, scale = b * WORDS, group_size(kind) // 4, _scale(kind, panel, b, group)
    run, first = group * n_words >> 3, group * n_words & 7
    partial = none = zeros(i32, n_tokens, TILE_COLS)
    if _bias(kind):
        partial += splat(i32, x, (token, at + _SUMS + group), n_tokens)
    for w in range(n_words):
        if NARROW_SUMS and bits == 5 and w == 4:
            dot, partial = add_scaled(dot, partial, scale, bits), none
        levels = splat(i32, x, (token, at + group * n_words + w), n_tokens)
        partial = dot_bytes(partial, _codes(kind, panel, b, run, first + w), levels, bits)
    return add_scaled(dot, partial, scale, bits)


@helper
def _field(panel: Bytes, b: int, offset: int, shift: int, mask: int) -> Tile:
    return words_at(panel, b, offset) >> shift & mask * _ONES


@helper
def _codes(kind: int, panel: Bytes, b: int, run: int, w: int) -> Tile:
    """The levels of values 4w to 4w + 3 in a run of 32, plus the bias."""
    at, half, quarter = 4 * w, run >> 2, run & 3
    if kind == Q2_K:
        return _field(panel, b, 16 + 32 * half + at, 2 * quarter, 3)
    if kind == Q3_K:
        low = _field(panel, b, 32 + 32 * half + at, 2 * quarter, 3)
        return low | _field(panel, b, at, run, 1) << 2
    if kind == Q4_K:
        return _field(panel, b, 16 + 32 * (run >> 1) + at, 4 * (run & 1), 15)
    if kind == Q5_K:
        low = _field(panel, b, 48 + 32 * (run >> 1) + at, 4 * (run & 1), 15)
        return low | _field(panel, b, 16 + at, run, 1) << 4
    if kind == Q6_K:
        low = _field(panel, b, 64 * half + 32 * (run & 1) + at, 2 * (run & 2), 15)
        return low | _field(panel, b, 128 + 32 * half + at, 2 * quarter, 3) << 4
    return iq4_bytes(_field(panel, b, 8 + 16 * run + 4 * (w & 3), w & 4, 15))


@helper
def _scale(kind: int, panel: Bytes, b: int, group: int) -> Tile:
    if kind == IQ4_XS:
        low = words_at(panel, b, 4) >> 4 * group & 15
        return (low | (words_at(panel, b, 0) >> 16 + 2 * group & 3) << 4) - 32
    w = group >> 2
    if kind == Q2_K:
        four = _field(panel, b, 4 * w, 0, 15)
    elif kind == Q3_K:
        four = _field(panel, b, 96 + 4 * (w & 1), 2 * (w & 2), 15)
        four |= _field(panel, b, 104, 2 * w, 3) << 4
    elif kind == Q6_K:
        four = words_at(panel, b, 192 + 4 * w)
    else:
        four = _six_bits(panel, b, 0, w)
    return (four << 24 - 8 * (group & 3) >> 24) - (32 if kind == Q3_K else 0)


@helper
def _minimums(kind: int, panel: Bytes, b: int, w: int) -> Tile:
    """Those of groups 4w to 4w + 3, a byte each."""
    return _field(panel, b, 4 * w, 4, 15) if kind == Q2_K else _six_bits(panel, b, 4, w)


@helper
def _six_bits(panel: Bytes, b: int, which: int, w: int) -> Tile:
    """Four of Q4_K's and Q5_K's scales (`which` is 0) or minimums (4)."""
    if w == 0:
        return _field(panel, b, 4 + which, 0, 63)
    return _field(panel, b, 12, which, 15) | _field(panel, b, 4 + which, 6, 3) << 4


@helper
def _bias(kind: int) -> int:
    """How much too large each weight is when `dot_bytes` sees it."""
    return 4 if kind == Q3_K else 32 if kind == Q6_K else BYTE_BIAS if kind == IQ4_XS else 0


@helper
def quantize(
    thread: int, index: int, n_tasks: int, kind: int, bits: int, x: Floats, out: Ints
) -> None:
    """Q8_K, laid out for `splat`. Our d is always positive: its sign cancels in every product."""
    size = group_size(kind)
    for token in range(*share(len(x), n_tasks, index)):
        for b in range(x.shape[1] // K_BLOCK):
            values, words = x[token, b * K_BLOCK :], out[token, b * WORDS : (b + 1) * WORDS]
            magnitudes = zeros(i32, 1, 1)
            for i in range(0, K_BLOCK, LANES):
                magnitudes = maximum(magnitudes, magnitudes_of(load(f32, values, (i,), 1, 1)))
            largest = scalar.from_bits(max_lane(magnitudes))
            per_step = f32(127) / largest if largest != 0 else f32(0)
            words[_SCALE] = scalar.bits_of(f32(1) / per_step if largest != 0 else f32(0))

            short_sums, none = words[_SUMS:].view(np.int16), zeros(i32, 1, 1)
            for group in range(K_BLOCK // size):
                sums = none
                for i in range(group * size, (group + 1) * size, LANES):
                    levels = levels_of(load(f32, values, (i,), 1, 1) * per_step)
                    if has_minimums(kind):
                        sums += levels
                    elif _bias(kind):  # by `dot_bytes`, so that it has the form of a partial sum
                        store(np.int8, words, (i // 4,), none - levels)
                        for w in range(i // 4, (i + LANES) // 4):
                            negated = splat(i32, words, (w,), 1)
                            sums = dot_bytes(sums, none + _bias(kind) * _ONES, negated, bits)
                    store(np.int8, words, (i // 4,), levels)
                if has_minimums(kind):
                    short_sums[group & ~3 | (group & 1) << 1 | group >> 1 & 1] = -sum_lanes(sums)
                else:
                    words[_SUMS + group] = first_lane(sums)
