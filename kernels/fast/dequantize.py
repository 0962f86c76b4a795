"""The twin of `spec/dequantize.py`, for the cache rows that attention reads."""

import numpy as np

from ..formats import BF16, BLOCK, F16, F32, IQ4_NL, Q4_0, Q5_0, Q8_0, Q8_1
from ..jit import Bytes, Floats, Ints, helper
from ..spec import dequantize as spec
from ..spec.scalar import f32
from .lowerings import BYTE_BIAS, half_to_float, iq4_bytes
from .tiles import LANES, from_bits, load, splat, store, to_float

_LANE_NUMBERS = np.arange(BLOCK, dtype=np.int32)


@helper
def gather(kind: int, head: Bytes, cells: Ints, head_dim: int, out: Floats) -> None:
    """Rows `cells` of head [n_cells, row_bytes] -> out [len(cells) or more, head_dim or more]"""
    if head_dim % LANES:
        for i in range(len(cells)):
            spec.dequantize_row(kind, head[cells[i]], out[i, :head_dim])
    elif kind == F32 or kind == F16 or kind == BF16:
        for i in range(len(cells)):
            for d in range(0, head_dim, LANES):
                if kind == F32:
                    values = load(f32, head, (cells[i], 4 * d), 1, 1)
                else:
                    bits = load(np.uint16, head, (cells[i], 2 * d), 1, 1)
                    values = half_to_float(bits) if kind == F16 else from_bits(bits << 16)
                store(f32, out, (i, d), values)
    else:
        n_blocks, size = head_dim // BLOCK, spec.block_bytes(kind)
        for i in range(len(cells)):
            for b in range(n_blocks):
                _block(kind, head, cells[i], b * size, (b + 1) * size, out, (i, b * BLOCK))


@helper
def _block(
    kind: int, head: Bytes, cell: int, start: int, end: int, out: Floats, at: tuple[int, int]
) -> None:
    halves = splat(np.int32, head, (cell, start), 1)  # d, then m if there is one
    for part in range(2):  # values 0 to 15, then 16 to 31
        if kind == Q8_0 or kind == Q8_1:
            levels = load(np.int8, head, (cell, end - BLOCK + LANES * part), 1, 1)
        else:
            levels = load(np.uint8, head, (cell, end - 16), 1, 1) >> 4 * part & 0xF
            if spec.has_fifth_bit(kind):
                numbers = load(np.int32, _LANE_NUMBERS, (LANES * part,), 1, 1)
                levels |= (splat(np.int32, head, (cell, end - 20), 1) >> numbers & 1) << 4
            if kind == IQ4_NL:
                levels = (iq4_bytes(levels) - BYTE_BIAS) << 24 >> 24
            else:
                levels = levels - (8 if kind == Q4_0 else 16 if kind == Q5_0 else 0)
        values = half_to_float(halves) * to_float(levels)
        if spec.has_minimum(kind):
            values += half_to_float(halves >> 16)
        store(f32, out, (at[0], at[1] + LANES * part), values)
