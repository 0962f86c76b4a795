"""The I-quants: blocks of 256 values that are looked up, eight or four at a time, in a codebook.

Only a few of the ways to choose eight small quants are allowed. They are the rows of the type's
*grid*, and a block stores row numbers, so a value can take less than two bits. IQ2 and IQ3 grids
hold magnitudes, and the signs are stored apart. The IQ1 grid holds -1, 0 and 1, and a *shift* bit
moves a whole row up or down by an eighth.

A value is `d * scale * quant`. Each group of 16 or 32 values stores n for the scale 2n + 1.

    type     bytes  grid      layout, with the bytes that each field takes
    iq1_s    50     2048 x 8  d, indices 32, then for each 32 values: top bits, scale and shift 2
    iq1_m    56     2048 x 8  indices 32, top bits and shifts 16, scales and the nibbles of d 8
    iq2_xxs  66     256 x 8   d, then for each 32 values: indices 4, signs and scale 4
    iq2_xs   74     512 x 8   d, indices with their signs 64, scales 8
    iq2_s    82     1024 x 8  d, indices 32, signs 32, top bits of the indices 8, scales 8
    iq3_xxs  98     256 x 4   d, indices 64, then for each 32 values: signs and scale 4
    iq3_s    110    512 x 4   d, indices 64, their top bits 8, signs 32, scales 4
"""

from functools import cache

import numpy as np

from ..formats import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, K_BLOCK, Format
from ..jit import Bytes, Ints, helper
from .dequantize import bits_at, half_at
from .scalar import f32, half_to_float

KINDS = IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S


@cache
def grid_of(format: Format) -> Ints:
    """[n_rows, 8 or 4], and empty for a type that has no grid."""
    if format.kind not in KINDS:
        return np.empty((0, 8), np.int32)
    from gguf import quants  # it is slow to import, and most models have no need of it

    codebook = getattr(quants, format.name.upper())
    codebook.init_grid()
    return np.array(codebook.grid.reshape(codebook.grid_shape), np.int32)


@helper
def unit(kind: int) -> f32:
    """The stored d is multiplied by this, so that scales and quants can be whole numbers."""
    if kind == IQ1_S or kind == IQ1_M or kind == IQ2_XXS or kind == IQ2_XS or kind == IQ2_S:
        return f32(0.125)
    return f32(0.25) if kind == IQ3_XXS else f32(1)


@helper
def unpack(kind: int, grid: Ints, block: Bytes, scales: Ints, quants: Ints) -> f32:
    """Fill scales [16] and quants [256], and return d."""
    for group in range(K_BLOCK // 16):
        scales[group] = 2 * _stored_scale(kind, block, group) + 1

    for four in range(K_BLOCK // 4):
        eight, first = four // 2, four % 2 * 4  # these four values start at `first` in their eight
        if kind == IQ1_S or kind == IQ1_M:
            index, is_down = _index_and_shift(kind, block, eight)
            for i in range(4):
                quants[4 * four + i] = 8 * grid[index, first + i] + 1 - 2 * is_down
        else:
            index, column = _index_and_column(kind, block, four)
            signs = _signs(kind, block, eight) >> first
            for i in range(4):
                quants[4 * four + i] = grid[index, column + i] * (1 - 2 * (signs >> i & 1))

    if kind != IQ1_M:
        return half_at(block, 0) * unit(kind)
    half = 0
    for i in range(4):  # four 3-bit scales leave a nibble of their two bytes for d
        half |= bits_at(block, 48, 16 * i + 12, 4) << 4 * i
    return half_to_float(half) * unit(kind)


@helper
def _stored_scale(kind: int, block: Bytes, group: int) -> int:
    """For a group of 16 values. In four of the types, a run of 32 shares one."""
    run = group // 2
    if kind == IQ1_S:
        return bits_at(block, 34 + 2 * run, 12, 3)
    if kind == IQ1_M:
        return bits_at(block, 48 + 2 * (group // 4), 3 * (group % 4), 3)
    if kind == IQ2_XXS:
        return bits_at(block, 6 + 8 * run, 28, 4)
    if kind == IQ2_XS:
        return bits_at(block, 66, 4 * group, 4)
    if kind == IQ2_S:
        return bits_at(block, 74, 4 * group, 4)
    if kind == IQ3_XXS:
        return bits_at(block, 66 + 4 * run, 28, 4)
    return bits_at(block, 106, 4 * run, 4)  # IQ3_S


@helper
def _index_and_shift(kind: int, block: Bytes, eight: int) -> tuple[int, int]:
    if kind == IQ1_S:
        at = 34 + 2 * (eight // 4)
        top = bits_at(block, at, 3 * (eight % 4), 3)
        return block[2 + eight] + 256 * top, bits_at(block, at, 15, 1)
    top = bits_at(block, 32, 4 * eight, 3)  # IQ1_M
    return block[eight] + 256 * top, bits_at(block, 32, 4 * eight + 3, 1)


@helper
def _index_and_column(kind: int, block: Bytes, four: int) -> tuple[int, int]:
    """Where the grid holds the magnitudes of values 4 * four to 4 * four + 3."""
    eight, column = four // 2, four % 2 * 4
    if kind == IQ2_XXS:
        return bits_at(block, 2 + 8 * (eight // 4), 8 * (eight % 4), 8), column
    if kind == IQ2_XS:
        return bits_at(block, 2, 16 * eight, 9), column
    if kind == IQ2_S:
        return block[2 + eight] + 256 * bits_at(block, 66, 2 * eight, 2), column
    if kind == IQ3_XXS:
        return bits_at(block, 2, 8 * four, 8), 0
    return block[2 + four] + 256 * bits_at(block, 66, four, 1), 0  # IQ3_S


@helper
def _signs(kind: int, block: Bytes, eight: int) -> int:
    """A bit for each of eight values, set if it is negative."""
    if kind == IQ2_S or kind == IQ3_S:
        return bits_at(block, 34 if kind == IQ2_S else 74, 8 * eight, 8)
    if kind == IQ2_XS:
        seven = bits_at(block, 2, 16 * eight + 9, 7)
    else:
        run = eight // 4
        seven = bits_at(block, 6 + 8 * run if kind == IQ2_XXS else 66 + 4 * run, 7 * (eight % 4), 7)
    # An even number of the eight are negative, so the last sign need not be stored.
    last = 0
    for i in range(7):
        last ^= seven >> i & 1
    return seven | last << 7
