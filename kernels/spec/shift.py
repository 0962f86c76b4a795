"""Moving cached keys to other positions without recomputing them.

A key is stored already turned by RoPE. Turns add up, so turning it by a further `delta`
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
    turn_of: Ints,  # [n]: each one's row of `turns`
    turns: Floats,  # [n_deltas, 2, n_rot / 2]
    neox: bool,
    offset: int,
) -> None:
    check_cells(cells, keys)
    key = np.empty(head_dim, np.float32)
    for head in range(len(keys)):
        for i in range(len(cells)):
            row, turn = keys[head, cells[i]], turns[turn_of[i]]
            dequantize_row(kind, row, key)
            hadamard(key, hadamard_size)  # undo it: RoPE's pairs exist only in the plain key
            rotate(key[offset:], turn[0], turn[1], neox)
            hadamard(key, hadamard_size)
            quantize_row(kind, key, row, True)  # this rounding is what a shift costs
