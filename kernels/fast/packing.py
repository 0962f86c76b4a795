"""Weights rearranged for the fast matmul.

Rows are taken PANEL at a time and interleaved, so that one vector load gives the same few
weights of 16 rows, a row to a lane. Each lane then works out its own output in the order that
`spec/matmul.py` defines, and nothing is ever summed across lanes.

A panel of a float type holds, for each column, that column's PANEL values.
A panel of a quantized type holds, for each block:

    PANEL halves         d
    PANEL halves         m, if the type has one
    PANEL words          fifth bits, if it has them: bit w of byte j belongs to value 4w + j
    4 or 8 x PANEL words the nibbles or bytes, four bytes to a word as in the file
"""

from dataclasses import dataclass

import numpy as np

from ..formats import Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Format, Tensor
from ..jit import Bytes, Ints
from .lowerings import BYTE_BIAS, TILE_COLS
from .tiles import LANES

PANEL = LANES * TILE_COLS
CACHE_LINE = 64


@dataclass(frozen=True)
class Packed:
    """Matrices of one type and row length, stacked, so that one launch multiplies them all."""

    format: Format
    row_length: int
    panels: Bytes  # [n_panels, n_blocks, bytes]
    first_panels: Ints  # [n_matrices + 1]: where each matrix starts
    columns: tuple[tuple[int, int, int], ...]  # each one's first and last column, and its n_rows


def pack(matrices: list[Tensor]) -> Packed:
    format, row_length = matrices[0].format, matrices[0].row_length
    first_panels = np.cumsum([0] + [-(-len(matrix.data) // PANEL) for matrix in matrices])
    n_blocks = row_length // format.block_size
    block_bytes = 34 if format.kind == Q8_1 else format.block_bytes  # weights need no block sum
    panels = _aligned(int(first_panels[-1]), n_blocks, PANEL * block_bytes)

    columns = []
    for matrix, first, last in zip(matrices, first_panels, first_panels[1:], strict=False):
        rows = matrix.data
        if missing := -len(rows) % PANEL:
            rows = np.pad(rows, ((0, missing), (0, 0)))
        blocks = rows.reshape(-1, PANEL, n_blocks, format.block_bytes)
        for start in range(0, len(blocks), 64):  # a piece at a time, to stay in the CPU's cache
            _interleave(format, blocks[start : start + 64], panels[first:last][start : start + 64])
        columns.append((int(first) * PANEL, int(last) * PANEL, len(matrix.data)))
    return Packed(format, row_length, panels, first_panels.astype(np.int32), tuple(columns))


def _interleave(format: Format, blocks: Bytes, panels: Bytes) -> None:
    """blocks [n_panels, PANEL, n_blocks, block_bytes] -> panels [n_panels, n_blocks, bytes]"""
    start = 0
    for field in _fields(format, blocks):  # [n_panels, PANEL, n_blocks, n_items]
        n_items = field.shape[-1]
        stop = start + n_items * PANEL * field.itemsize
        target = panels[..., start:stop].view(field.dtype)
        target.reshape(*target.shape[:2], n_items, PANEL, copy=False)[...] = np.moveaxis(
            field, 1, 3
        )
        start = stop


def _fields(format: Format, blocks: Bytes) -> list[np.ndarray]:
    if not format.quantized:
        return [blocks.view(f"u{format.block_bytes}")]
    n_halves = 2 if format.kind in (Q4_1, Q5_1) else 1
    fields = [blocks[..., : 2 * n_halves].view(np.uint16)]
    if format.kind in (Q8_0, Q8_1):
        return [*fields, blocks[..., -32:].view(np.uint32) ^ np.uint32(BYTE_BIAS * 0x01010101)]
    if format.kind in (Q5_0, Q5_1):
        bits = blocks[..., -20:-16].view(np.uint32)
        # The multiplication copies four adjacent bits to the bottoms of four bytes.
        spread = [((bits >> 4 * w & 0xF) * 0x00204081 & 0x01010101) << w for w in range(8)]
        fields.append(np.bitwise_or.reduce(spread))
    return [*fields, blocks[..., -16:].view(np.uint32)]


def _aligned(*shape: int) -> Bytes:
    n_bytes = int(np.prod(shape))
    raw = np.empty(n_bytes + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:n_bytes].reshape(shape)
