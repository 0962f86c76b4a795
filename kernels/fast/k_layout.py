"""A K-quant block, rearranged so that a tile reads it from front to back.

In the file, one weight's bits lie far apart, and one byte serves groups that are far apart. The
CPU's prefetcher cannot follow that, and one token then gets about 60% of the memory's bandwidth.

A packed block has d (and dmin), the scales as in the file, then the codes. A code is 2 or 4 low
bits and up to 2 high ones. Each word holds only low bits or only high bits, of neighbouring
weights, and the words come in the order in which they are first needed.
"""

import numpy as np

from ..formats import IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from ..jit import Bytes, helper
from ..spec.k_quants import offset_of_d
from .panel import PANEL, halves_at, put_words, words_at
from .tiles import Tile, store

ONES = 0x01010101  # multiplying a byte by this repeats it in all four bytes of a word


@helper
def field(panel: Bytes, b: int, offset: int, shift: int, mask: int) -> Tile:
    return words_at(panel, b, offset) >> shift & mask * ONES


@helper
def scales_at(kind: int) -> int:
    return 2 if kind == Q3_K or kind == Q6_K else 4


@helper
def codes_at(kind: int) -> int:
    return scales_at(kind) + (4 if kind == IQ4_XS else 16 if kind == Q2_K or kind == Q6_K else 12)


@helper
def _widths(kind: int) -> tuple[int, int]:
    """How many low bits a code has, and how many high ones."""
    low = 2 if kind == Q2_K or kind == Q3_K else 4
    return low, 2 if kind == Q6_K else 1 if kind == Q3_K or kind == Q5_K else 0


@helper
def _places(kind: int, run: int, w: int) -> tuple[int, int]:
    """The offsets of the words with the low and the high bits of `codes(..., run, w)`."""
    low, high = _widths(kind)
    start = codes_at(kind) + 4 * (low + high) * run
    n_high_words = (w * high >> 3) + (high > 0)  # so far in this run
    high_word = 3 * (w * high >> 3)  # only Q6_K has a second, after one high word and two low
    return start + 4 * ((w * low >> 3) + n_high_words), start + 4 * high_word


@helper
def codes(kind: int, panel: Bytes, b: int, run: int, w: int) -> Tile:
    """The codes of values 4w to 4w + 3 in a run of 32, a byte each."""
    (low, high), (low_at, high_at) = _widths(kind), _places(kind, run, w)
    found = field(panel, b, low_at, w * low & 7, (1 << low) - 1)
    if high:
        found |= field(panel, b, high_at, w * high & 7, (1 << high) - 1) << low
    return found


@helper
def rearrange(kind: int, panel: Bytes, b: int, old: Bytes) -> None:
    """`old` is room for a copy of one block."""
    for at in range(0, panel.shape[1] // PANEL, 2):
        store(np.uint16, old, (0, at * PANEL), halves_at(panel, b, at))
    for at in range(0, scales_at(kind), 2):  # a word moves as two halves do
        store(np.uint16, panel, (b, at * PANEL), halves_at(old, 0, offset_of_d(kind) + at))
    in_file = 0 if kind == Q2_K else 96 if kind == Q3_K else 192 if kind == Q6_K else 4
    for at in range(0, codes_at(kind) - scales_at(kind), 4):
        put_words(panel, b, scales_at(kind) + at, words_at(old, 0, in_file + at))

    low, high = _widths(kind)
    lows = highs = none = words_at(old, 0, 0) & 0
    for run in range(8):
        for w in range(8):
            found, (low_at, high_at) = _codes_in_file(kind, old, run, w), _places(kind, run, w)
            shift = w * low & 7
            lows = (lows if shift else none) | (found & ((1 << low) - 1) * ONES) << shift
            put_words(panel, b, low_at, lows)
            if high:
                shift = w * high & 7
                highs = (highs if shift else none) | (found >> low & 3 * ONES) << shift
                put_words(panel, b, high_at, highs)


@helper
def _codes_in_file(kind: int, old: Bytes, run: int, w: int) -> Tile:
    at, half, quarter = 4 * w, run >> 2, run & 3
    if kind == Q2_K:
        return field(old, 0, 16 + 32 * half + at, 2 * quarter, 3)
    if kind == Q3_K:
        return field(old, 0, 32 + 32 * half + at, 2 * quarter, 3) | field(old, 0, at, run, 1) << 2
    if kind == Q4_K:
        return field(old, 0, 16 + 32 * (run >> 1) + at, 4 * (run & 1), 15)
    if kind == Q5_K:
        low = field(old, 0, 48 + 32 * (run >> 1) + at, 4 * (run & 1), 15)
        return low | field(old, 0, 16 + at, run, 1) << 4
    if kind == Q6_K:
        low = field(old, 0, 64 * half + 32 * (run & 1) + at, 2 * (run & 2), 15)
        return low | field(old, 0, 128 + 32 * half + at, 2 * quarter, 3) << 4
    return field(old, 0, 8 + 16 * run + 4 * (w & 3), w & 4, 15)  # IQ4_XS, the rest of k_tile.BITS
