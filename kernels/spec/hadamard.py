"""The Hadamard rotation, which quantized caches apply to their rows.

One large value in a block forces a coarse scale on the other 31. The rotation spreads it
over them all. It keeps dot products, so rotated queries meet rotated keys as if nothing had
happened, and it is its own inverse.
"""

import numpy as np

from ..jit import Floats, helper, kernel
from .scalar import f32


@kernel
def hadamard_rows(x: Floats, size: int, out: Floats) -> None:
    for row in range(len(x)):
        for i in range(x.shape[1]):
            out[row, i] = x[row, i]
        hadamard(out[row], size)


@helper
def hadamard(x: Floats, size: int) -> None:
    """Rotate each run of `size` values in place. `size` is a power of two; 1 does nothing."""
    scale = f32(1) / np.sqrt(f32(size))
    for i in range(len(x)):
        x[i] *= scale
    gap = 1
    while gap < size:
        for start in range(0, len(x), 2 * gap):
            for i in range(start, start + gap):
                x[i], x[i + gap] = x[i] + x[i + gap], x[i] - x[i + gap]
        gap *= 2
