"""The K-quants and IQ4_XS: blocks of 256 values whose scales are themselves quantized.

A block is cut into *groups* of 16 or 32 values. Each group has a small integer `scale` and,
in some types, a small integer `minimum`. A value is `d * scale * quant - dmin * minimum`.
So a group's own scale takes about six bits, where a Q4_0 block's takes sixteen.

    type    bytes  group  layout, with the bytes that each field takes
    q2_k    84     16     scales and minimums 16, 2-bit quants 64, d, dmin
    q3_k    110    16     third bits 32, low two bits 64, scales 12, d
    q4_k    144    32     d, dmin, scales and minimums 12, nibbles 128
    q5_k    176    32     d, dmin, scales and minimums 12, fifth bits 32, nibbles 128
    q6_k    210    16     nibbles 128, top two bits 64, scales 16, d
    iq4_xs  136    32     d, top two bits of the scales 2, their nibbles 4, nibbles 128
    q8_k    292    16     d as a float32, signed bytes 256, each group's sum as an int16

Q8_K is for activations, and is the only one that we write.
"""

import numpy as np

from refengine.errors import InvalidArgument

from ..formats import IQ4_QUANTS, IQ4_XS, K_BLOCK, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, UNKNOWN_KIND
from ..jit import Bytes, Floats, helper, kernel
from .dequantize import half_at
from .quantize import extreme_of, truncate
from .scalar import f32, fma

KINDS = Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, Q8_K


@helper
def _check_kind(kind: int) -> None:
    """Each kernel starts with this. A `raise` in `quant` would make its loops six times slower."""
    if kind not in KINDS:
        raise InvalidArgument(UNKNOWN_KIND)


@helper
def _bits(block: Bytes, start: int, width: int, run: int, i: int) -> int:
    """Item i of a field of `width`-bit items.

    The first `run` items lie in the lowest bits of `run` bytes, the next in the bits above
    them, and so on until those bytes are full. One shift and one mask then serve a whole vector.
    """
    layer, byte = divmod(i, run)
    part, layer = divmod(layer, 8 // width)
    return int(np.int64(block[start + part * run + byte]) >> (layer * width) & (1 << width) - 1)


@helper
def quant(kind: int, block: Bytes, i: int) -> int:
    if kind == Q2_K:
        return _bits(block, 16, 2, 32, i)
    if kind == Q3_K:
        return (_bits(block, 32, 2, 32, i) | _bits(block, 0, 1, 32, i) << 2) - 4
    if kind == Q4_K:
        return _bits(block, 16, 4, 32, i)
    if kind == Q5_K:
        return _bits(block, 48, 4, 32, i) | _bits(block, 16, 1, 32, i) << 4
    if kind == Q6_K:
        return (_bits(block, 0, 4, 64, i) | _bits(block, 128, 2, 32, i) << 4) - 32
    if kind == IQ4_XS:
        return int(IQ4_QUANTS[_bits(block, 8, 4, 16, i)])
    return int(np.int8(block[4 + i]))  # Q8_K, the last of KINDS


@helper
def scale_and_minimum(kind: int, block: Bytes, i: int) -> tuple[int, int]:
    """Of the group that holds value i."""
    g = i // group_size(kind)
    if kind == Q2_K:
        return _bits(block, g, 4, 1, 0), _bits(block, g, 4, 1, 1)
    if kind == Q3_K:
        return (_bits(block, 96, 4, 8, g) | _bits(block, 104, 2, 4, g) << 4) - 32, 0
    if kind == Q4_K or kind == Q5_K:
        # The first four groups have a byte for each number. The other four have a nibble, and
        # the two bits that those bytes have to spare.
        scale, minimum = np.int64(block[4 + g % 4]), np.int64(block[8 + g % 4])
        if g < 4:
            return int(scale & 63), int(minimum & 63)
        nibbles = np.int64(block[8 + g])
        return int(nibbles & 15 | scale >> 6 << 4), int(nibbles >> 4 | minimum >> 6 << 4)
    if kind == Q6_K:
        return (_bits(block, 192, 8, 1, g) ^ 128) - 128, 0  # a signed byte
    if kind == IQ4_XS:
        return (_bits(block, 4, 4, 1, g) | _bits(block, 2, 2, 1, g) << 4) - 32, 0
    return 1, 0  # Q8_K, the last of KINDS


@helper
def group_size(kind: int) -> int:
    return 32 if kind == Q4_K or kind == Q5_K or kind == IQ4_XS else 16


@helper
def has_minimums(kind: int) -> bool:
    return kind == Q2_K or kind == Q4_K or kind == Q5_K


@helper
def offset_of_d(kind: int) -> int:
    return 80 if kind == Q2_K else 108 if kind == Q3_K else 208 if kind == Q6_K else 0


@helper
def d_and_dmin(kind: int, block: Bytes) -> tuple[f32, f32]:
    if kind == Q8_K:
        return block[:4].view(np.float32)[0], f32(0)
    at = offset_of_d(kind)
    return half_at(block, at), half_at(block, at + 2) if has_minimums(kind) else f32(0)


@kernel
def dequantize_blocks(kind: int, blocks: Bytes, out: Floats) -> None:
    """blocks [n, block_bytes] -> out [n, 256]"""
    _check_kind(kind)
    for b in range(len(blocks)):
        d, dmin = d_and_dmin(kind, blocks[b])
        for start in range(0, K_BLOCK, 16):
            scale, minimum = scale_and_minimum(kind, blocks[b], start)
            for i in range(start, start + 16):
                out[b, i] = d * f32(scale) * f32(quant(kind, blocks[b], i)) - dmin * f32(minimum)


@kernel
def quantize_q8_k(x: Floats, blocks: Bytes) -> None:
    """x [n, 256] -> blocks [n, 292]. The value of the largest magnitude becomes -127."""
    for b in range(len(x)):
        d, sums = blocks[b, :4].view(np.float32), blocks[b, 4 + K_BLOCK :].view(np.int16)
        extreme = extreme_of(x[b])
        per_step = f32(-127) / extreme if extreme != 0 else f32(0)
        d[0], sums[:] = f32(1) / per_step if extreme != 0 else f32(0), 0
        for i in range(K_BLOCK):
            steps = truncate(np.rint(x[b, i] * per_step))
            blocks[b, 4 + i] = steps
            sums[i // 16] += steps


@kernel
def matmul_k(kind: int, weights: Bytes, x: Bytes, out: Floats) -> None:
    """weights [n_rows, n_blocks, bytes], x [n_tokens, n_blocks, 292] -> out [n_tokens, n_rows]

    As `matmul_quantized`, but the groups' scales are integers, so a whole block is exact:

        d * dx * sum(scale * w * x)  -  dmin * dx * sum(minimum * x)
    """
    _check_kind(kind)
    scaled, minimums = np.empty(K_BLOCK, np.int32), np.empty(K_BLOCK, np.int32)
    out[:] = 0
    for row in range(len(weights)):
        for b in range(weights.shape[1]):
            d, dmin = d_and_dmin(kind, weights[row, b])
            for i in range(K_BLOCK):
                scale, minimums[i] = scale_and_minimum(kind, weights[row, b], i)
                scaled[i] = scale * quant(kind, weights[row, b], i)

            for token in range(len(x)):
                dx, dot, offset = d_and_dmin(Q8_K, x[token, b])[0], 0, 0
                for i in range(K_BLOCK):
                    dot += scaled[i] * quant(Q8_K, x[token, b], i)
                    offset += minimums[i] * quant(Q8_K, x[token, b], i)
                out[token, row] = fma(f32(dot), d * dx, out[token, row])
                if has_minimums(kind):
                    out[token, row] = fma(f32(-offset), dmin * dx, out[token, row])
