"""Quantized kernels. Arrays in, arrays out: nothing here knows of caches or models.

`spec/` defines each kernel, and `fast/` holds SIMD kernels that give the same bits.
The names in `__all__` are public; the modules under this one are not.
"""

if __name__ != "refengine.kernels":
    # Under a second name these files would share Numba's cache with the first, and corrupt it.
    raise ImportError("import refengine.kernels, not kernels")

from .api import copy, dequantize, matmul, quantize
from .spec.copy import View

__all__ = ["View", "copy", "dequantize", "matmul", "quantize"]
