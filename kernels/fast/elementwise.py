"""x += y, x *= y and x = y for any views, on threads and with no Python in a replay."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from ..jit import Floats, helper, kernel
from ..spec.scalar import f32
from .pool import JobQueue, parallel, share
from .rowwise import n_tasks
from .tiles import LANES, load, splat, store

_ADD, _MULTIPLY, _COPY = range(3)
OPERATIONS: dict[Any, int] = {np.add: _ADD, np.multiply: _MULTIPLY, np.positive: _COPY}


def as_three_axes(x: Floats, y: Floats) -> tuple[Floats, Floats] | None:
    """Views of both with one shape, or None if this must be left to NumPy."""
    if x.ndim > 3 or not x.dtype == y.dtype == np.float32 or np.may_share_memory(x, y):
        return None
    if x.shape != y.shape:
        y = np.broadcast_to(y, x.shape)
    lead = (None,) * (3 - x.ndim)
    return x[lead], y[lead]


@cache
def combining_kernel() -> Any:
    """It is compiled once for any strides. Numba would compile it for each pair of layouts."""
    view = types.Array(types.float32, 3, "A")
    _combine.compile((types.int64[::1], types.int64, view, view.copy(readonly=True)))
    _combine.disable_compile()
    return _combine


@kernel
def _combine(queue: JobQueue, how: int, x: Floats, y: Floats) -> None:
    n = n_tasks(queue, x.shape[0] * x.shape[1], x.size)
    parallel(queue, n, _task, n, how, x, y)


@helper
def _task(_: int, index: int, n: int, how: int, x: Floats, y: Floats) -> None:
    width, y_is_one_value = x.shape[2], y.strides[2] == 0
    in_vectors = x.strides[2] == 4 and (y.strides[2] == 4 or y_is_one_value)
    edge = width - width % LANES if in_vectors else 0
    for row in range(*share(x.shape[0] * x.shape[1], n, index)):
        i, j = divmod(row, x.shape[1])
        for k in range(0, edge, LANES):
            b = splat(f32, y, (i, j, 0), 1) if y_is_one_value else load(f32, y, (i, j, k), 1, 1)
            store(f32, x, (i, j, k), _apply(how, load(f32, x, (i, j, k), 1, 1), b))
        for k in range(edge, width):
            x[i, j, k] = _apply(how, x[i, j, k], y[i, j, k])


@helper
def _apply(how: int, a: Any, b: Any) -> Any:
    return a + b if how == _ADD else a * b if how == _MULTIPLY else b
