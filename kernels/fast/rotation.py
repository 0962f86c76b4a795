"""SIMD kernels for the two rotations of a head: `spec/rope.py` and `spec/hadamard.py`."""

import numpy as np

from ..jit import Floats, helper
from ..spec import hadamard as spec_hadamard
from ..spec import rope as spec_rope
from ..spec.scalar import f32
from .tiles import LANES, evens, fma, load, odds, store, swap_lanes, zip_high, zip_low

# For each gap within a vector: -1 in the lanes that hold the second of a pair.
_SIGNS = np.array([[-1 if i & gap else 1 for i in range(LANES)] for gap in (1, 2, 4, 8)], f32)


@helper
def rotate(x: Floats, cos_sin: Floats, neox: bool) -> None:
    n_pairs = cos_sin.shape[1]
    if n_pairs % LANES:
        spec_rope.rotate(x, cos_sin[0], cos_sin[1], neox)
        return
    for pair in range(0, n_pairs, LANES):
        i, j = (pair, pair + n_pairs) if neox else (2 * pair, 2 * pair + LANES)
        a, b = load(f32, x, (i,), 1, 1), load(f32, x, (j,), 1, 1)
        if not neox:
            a, b = evens(a, b), odds(a, b)
        cos, sin = load(f32, cos_sin, (0, pair), 1, 1), load(f32, cos_sin, (1, pair), 1, 1)
        a, b = fma(a, cos, b * f32(-1) * sin), fma(a, sin, b * cos)
        if not neox:
            a, b = zip_low(a, b), zip_high(a, b)
        store(f32, x, (i,), a)
        store(f32, x, (j,), b)


@helper
def hadamard(x: Floats, size: int, out: Floats) -> None:
    """`out` may be `x`."""
    if size < LANES:
        for i in range(len(x)):
            out[i] = x[i]
        spec_hadamard.hadamard(out, size)
        return
    scale = f32(1) / np.sqrt(f32(size))
    for i in range(0, len(x), LANES):
        v = load(f32, x, (i,), 1, 1) * scale
        v = fma(v, load(f32, _SIGNS, (0, 0), 1, 1), swap_lanes(v, 1))
        v = fma(v, load(f32, _SIGNS, (1, 0), 1, 1), swap_lanes(v, 2))
        v = fma(v, load(f32, _SIGNS, (2, 0), 1, 1), swap_lanes(v, 4))
        v = fma(v, load(f32, _SIGNS, (3, 0), 1, 1), swap_lanes(v, 8))
        store(f32, out, (i,), v)
    gap = LANES
    while gap < size:
        for i in range(0, len(x), LANES):
            if not i & gap:
                a, b = load(f32, out, (i,), 1, 1), load(f32, out, (i + gap,), 1, 1)
                store(f32, out, (i,), a + b)
                store(f32, out, (i + gap,), a - b)
        gap *= 2
