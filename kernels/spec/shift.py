"""Moving cached keys to other positions without recomputing them.

A key is stored already rotated by RoPE. Rotations add up, so rotating it by a further `delta`
gives the key it would have had at `position + delta`. Values carry no position.
"""

import numpy as np

from ..jit import Bytes, Floats, Ints, kernel
from .bounds import check_cells
from .dequantize import dequantize_row
from .hadamard import hadamard
from .quantize import quantize_row
from .rope import rotate


@kernel
def shift_keys(
    kind: int,
    keys: Bytes,  # [n_head_kv, n_cells, row_bytes], changed in place
    head_dim: int,
    hadamard_size: int,
    cells: Ints,  # [n]: which cells move
    table_rows: Ints,  # [n]: each one's row of `table`
    table: Floats,  # [n_deltas, 2, n_rot / 2]: the cos/sin table
    neox: bool,
    offset: int,
) -> None:
    check_cells(cells, keys)
    key = np.empty(head_dim, np.float32)
    for head in range(len(keys)):
        for i in range(len(cells)):
            row, cos_sin = keys[head, cells[i]], table[table_rows[i]]
            dequantize_row(kind, row, key)
            hadamard(key, hadamard_size)  # undo it: RoPE's pairs exist only in the plain key
            rotate(key[offset:], cos_sin[0], cos_sin[1], neox)
            hadamard(key, hadamard_size)
            quantize_row(kind, key, row, True)  # each shift rounds the key once more
