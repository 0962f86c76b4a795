"""The I-quants, and the binary, ternary and 4-bit float types, read through one common form.

`unpack` turns a block of any of them into floats `ds`, whole-number `scales` (one for each 16
values) and whole-number `quants`. A value is `d * scale * quant`. Only the I-quants, which
`i_quants.py` lays out, have scales other than 1, and only NVFP4 has more than one d.

    type   values  bytes  layout                                 quant
    q1_0   128     18     d, a bit for each value                -1 or 1
    q2_0   64      18     d, two bits for each value             two bits - 1
    tq1_0  256     54     base-3 digits, five or four a byte, d  digit - 1
    tq2_0  256     66     two bits for each value, d             two bits - 1
    mxfp4  32      17     d as a power of two, 32 nibbles        FP4_QUANTS[nibble]
    nvfp4  64      36     four d as 8-bit floats, 64 nibbles     FP4_QUANTS[nibble]
"""

import numpy as np

from refengine.errors import InvalidArgument

from ..formats import FP4_QUANTS, K_BLOCK, MXFP4, NVFP4, Q1_0, Q2_0, TQ1_0, TQ2_0, UNKNOWN_KIND
from ..jit import Bytes, Floats, Ints, helper, kernel
from . import i_quants
from .dequantize import bits_at, half_at
from .scalar import e4m3_to_float, f32, fma

KINDS = *i_quants.KINDS, Q1_0, Q2_0, TQ1_0, TQ2_0, MXFP4, NVFP4

_POWERS_OF_3 = 1, 3, 9, 27, 81
_HALVED_POWERS_OF_2 = np.ldexp(0.5, np.arange(256) - 127).astype(np.float32)


@helper
def n_ds(kind: int) -> int:
    """How many d a block has. Each serves an equal share of its values."""
    return 4 if kind == NVFP4 else 1


@helper
def unpack(kind: int, grid: Ints, block: Bytes, ds: Floats, scales: Ints, quants: Ints) -> None:
    """block -> ds [n_ds], scales [block_size / 16], quants [block_size]"""
    for group in range(len(scales)):
        scales[group] = 1
    if kind == Q1_0:
        ds[0] = half_at(block, 0)
        for i in range(128):
            quants[i] = 2 * bits_at(block, 2, i, 1) - 1
    elif kind == Q2_0:
        ds[0] = half_at(block, 0)
        for i in range(64):
            quants[i] = bits_at(block, 2, 2 * i, 2) - 1
    elif kind == TQ1_0:
        ds[0] = half_at(block, 52)
        _unpack_digits(block[:32], quants[:160])
        _unpack_digits(block[32:48], quants[160:240])
        _unpack_digits(block[48:52], quants[240:])
    elif kind == TQ2_0:
        ds[0] = half_at(block, 64)
        for i in range(K_BLOCK):  # 32 bytes hold 128 values, the first 32 in their lowest bits
            quants[i] = bits_at(block, i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2) - 1
    elif kind == MXFP4:
        # FP4_QUANTS are doubled, so both FP4 types halve their d.
        ds[0] = _HALVED_POWERS_OF_2[block[0]]
        _unpack_fp4(block[1:], quants)
    elif kind == NVFP4:
        for part in range(4):
            ds[part] = _unsigned_e4m3(block[part]) / f32(2)
            _unpack_fp4(block[4 + 8 * part : 12 + 8 * part], quants[16 * part :])
    else:
        ds[0] = i_quants.unpack(kind, grid, block, scales, quants)


@helper
def _unpack_digits(fractions: Bytes, quants: Ints) -> None:
    """A byte is a fraction of 256, read in base 3. All the first digits come first, and so on."""
    n = len(fractions)
    for place in range(len(quants) // n):
        for i in range(n):
            rest = fractions[i] * _POWERS_OF_3[place] % 256  # this drops the digits before it
            quants[place * n + i] = rest * 3 // 256 - 1


@helper
def _unpack_fp4(nibbles: Bytes, quants: Ints) -> None:
    for i in range(len(nibbles)):
        quants[i] = FP4_QUANTS[nibbles[i] & 15]
        quants[i + len(nibbles)] = FP4_QUANTS[nibbles[i] >> 4]


@helper
def _unsigned_e4m3(byte: int) -> f32:
    """Upstream ignores the sign bit, and reads the two codes for NaN as 0 and 480."""
    if byte & 0x7F == 0x7F:
        return f32(480) if byte & 0x80 else f32(0)
    return e4m3_to_float(byte & 0x7F)


@kernel
def dequantize_blocks(kind: int, grid: Ints, blocks: Bytes, out: Floats) -> None:
    """blocks [n, block_bytes] -> out [n, block_size]"""
    if kind not in KINDS:
        raise InvalidArgument(UNKNOWN_KIND)
    size = out.shape[1]
    ds, scales = np.empty(n_ds(kind), np.float32), np.empty(size // 16, np.int32)
    quants = np.empty(size, np.int32)
    for b in range(len(blocks)):
        unpack(kind, grid, blocks[b], ds, scales, quants)
        for group in range(len(scales)):
            step = ds[group * len(ds) // len(scales)] * f32(scales[group])
            for i in range(16 * group, 16 * group + 16):
                out[b, i] = step * f32(quants[i])


@kernel
def matmul_low_bit(kind: int, grid: Ints, weights: Bytes, x: Bytes, out: Floats) -> None:
    """weights [n_rows, n_blocks, bytes], x [n_tokens, x's blocks, bytes] -> out [n_tokens, n_rows]

    x is Q8_K for weights with blocks of 256, and Q8_0 for the others. The row is cut into the
    longest *spans* in which neither side's d changes. Each span is exact, and they add in order:

        d * dx * sum(scale * w * x)
    """
    if kind not in KINDS:
        raise InvalidArgument(UNKNOWN_KIND)
    is_q8_k = x.shape[2] > K_BLOCK
    x_size, x_quants_at = (K_BLOCK, 4) if is_q8_k else (32, 2)
    size = x.shape[1] * x_size // weights.shape[1]
    ds, scales = np.empty(n_ds(kind), np.float32), np.empty(size // 16, np.int32)
    quants, span = np.empty(size, np.int32), min(size // len(ds), x_size)

    out[:] = 0
    for row in range(len(weights)):
        for b in range(weights.shape[1]):
            unpack(kind, grid, weights[row, b], ds, scales, quants)
            for start in range(0, size, span):
                d = ds[start * len(ds) // size]
                x_b, x_start = divmod(b * size + start, x_size)
                for token in range(len(x)):
                    x_block, dot = x[token, x_b], 0
                    dx = x_block[:4].view(np.float32)[0] if is_q8_k else half_at(x_block, 0)
                    for i in range(span):
                        x_quant = np.int8(x_block[x_quants_at + x_start + i])
                        dot += scales[(start + i) // 16] * quants[start + i] * x_quant
                    out[token, row] = fma(f32(dot), d * dx, out[token, row])
