"""Choosing a kernel set, and the kernels that users call on plain arrays."""

import reprlib
from contextlib import suppress
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from refengine.errors import InvalidArgument
from refengine.system.cpus import usable_cores

from .fast.copying import move_pieces_fast
from .fast.kernel_set import FastKernels
from .formats import Tensor, format_named
from .jit import Bytes, Floats
from .spec import copy as spec_copy
from .spec.kernel_set import Kernels

MAX_THREADS = 512


def default_threads() -> int:
    return min(usable_cores(), 8)  # more rarely helps: generation is bound by memory


def kernel_set(name: str | Kernels = "fast", n_threads: int | None = None) -> Kernels:
    """With another set in place of a name, the two share their threads and must take turns."""
    if isinstance(name, Kernels):
        return FastKernels(name.pool) if isinstance(name, FastKernels) else Kernels()
    if n_threads is None:
        n_threads = default_threads()
    if not isinstance(n_threads, Integral) or not 1 <= n_threads <= MAX_THREADS:
        raise InvalidArgument(
            f"n_threads must be an integer from 1 to {MAX_THREADS}, not {n_threads!r}"
        )
    if not isinstance(name, str) or name not in ("fast", "spec"):
        raise InvalidArgument(f"kernels must be 'fast' or 'spec', not {name!r}")
    return FastKernels(int(n_threads)) if name == "fast" else Kernels()


def quantize(x: ArrayLike, type: str, *, runtime: bool = False) -> Bytes:
    """Floats [..., row_length] -> ggml's bytes [..., row_bytes].

    The bytes are those of a model file or, with `runtime`, those of activations and cache rows.
    """
    if not isinstance(runtime, Integral | np.bool_):
        raise InvalidArgument(f"runtime must be True or False, not {reprlib.repr(runtime)}")
    return Kernels().quantize(_floats(x), format_named(type), runtime=bool(runtime)).data


def dequantize(data: Bytes, type: str) -> Floats:
    """ggml's bytes [..., row_bytes] -> float32 [..., row_length]"""
    return Kernels().dequantize(_tensor(data, type, "data"))


def matmul(
    weights: Bytes, type: str, x: ArrayLike, *, kernels: str = "fast", n_threads: int | None = None
) -> Floats:
    """weights [n_rows, row_bytes] and x [n_tokens, row_length] -> float32 [n_tokens, n_rows]"""
    matrix, x = _tensor(weights, type, "weights"), _floats(x)
    if matrix.data.ndim != 2 or x.ndim != 2 or matrix.data.size == 0:
        raise InvalidArgument("the weights and x need two axes each, and the weights some rows")
    return kernel_set(kernels, n_threads).matmul(x, (matrix,))[0]


def copy(source: spec_copy.View, target: spec_copy.View) -> None:
    """Copy `source` into `target`: a type to itself or to F32, or F32 to any type that we write."""
    spec_copy.copy(source, target, move_pieces_fast)


def _floats(x: ArrayLike) -> Floats:
    with suppress(TypeError, ValueError):  # such as for rows of different lengths
        # NumPy would also parse strings, take None for NaN and drop imaginary parts.
        if np.can_cast((array := np.asarray(x)).dtype, np.float32, "same_kind"):
            return np.ascontiguousarray(array, np.float32)
    raise InvalidArgument(f"x must be an array of real numbers, not {reprlib.repr(x)}")


def _tensor(data: Bytes, type: str, argument: str) -> Tensor:
    format = format_named(type)
    if not isinstance(data, np.ndarray) or data.dtype != np.uint8 or data.ndim == 0:
        raise InvalidArgument(f"{argument} must be an array of uint8, as `quantize` returns")
    if data.shape[-1] % format.block_bytes:
        raise InvalidArgument(
            f"a row of {data.shape[-1]} bytes cuts a {format.name} block of {format.block_bytes}"
        )
    return Tensor(format, np.ascontiguousarray(data))
