"""What this machine can do at most, which a benchmark holds the kernels' speed against."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from ..spec.scalar import f32
from .lowerings import TILE_COLS, TILE_ROWS, dot_bytes
from .pool import JobQueue, Pool, parallel
from .tiles import LANES, fma, load, prefetch, splat, store, zeros

_BYTES_TO_READ = 1 << 30  # more than any CPU's cache
_N_STEPS = 1 << 22
_ROWS = 2 * TILE_ROWS if TILE_COLS > 1 else TILE_ROWS + 1  # enough to hide an instruction's latency


class Limits(NamedTuple):
    """Each is per second. A multiply and an add are two operations."""

    read_bytes: float
    int8_operations: float
    float_operations: float


def measure_limits(n_threads: int) -> Limits:
    pool = Pool(n_threads)

    def best_time(loop: Callable[..., None], data: np.ndarray) -> float:
        times = []
        for _ in range(6):
            pool.wake()
            start = time.perf_counter()
            loop(pool.queue, data)
            times.append(time.perf_counter() - start)
        return min(times)

    large = np.ones((n_threads, _BYTES_TO_READ // n_threads // 4096 * 1024), np.int32)
    small = np.zeros((n_threads, 64, 4 * LANES), np.int32)
    n_operations = 2 * n_threads * _N_STEPS * _ROWS * TILE_COLS * LANES
    return Limits(
        large.nbytes / best_time(_read, large),
        4 * n_operations / best_time(_multiply_bytes, small),
        n_operations / best_time(_multiply_floats, small.view(np.float32)),
    )


@kernel
def _read(queue: JobQueue, data: Ints) -> None:
    parallel(queue, len(data), _read_task, data)


@helper
def _read_task(_: int, i: int, data: Ints) -> None:
    total = zeros(np.int32, 1, 1)
    for at in range(0, data.shape[1], LANES):
        prefetch(data, (i, at + 1024))
        total |= load(np.int32, data, (i, at), 1, 1)
    store(np.int32, data, (i, 0), total)


@kernel
def _multiply_bytes(queue: JobQueue, data: Ints) -> None:
    parallel(queue, len(data), _bytes_task, data)


@helper
def _bytes_task(_: int, i: int, data: Any) -> None:
    total = zeros(np.int32, _ROWS, TILE_COLS)
    for step in range(_N_STEPS):
        weights = load(np.int32, data, (i, step & 31, 0), 1, TILE_COLS)
        total = dot_bytes(total, weights, splat(np.int32, data, (i, 32, step & 15), _ROWS), 4)
    store(np.int32, data, (i, 0, 0), total)


@kernel
def _multiply_floats(queue: JobQueue, data: Floats) -> None:
    parallel(queue, len(data), _floats_task, data)


@helper
def _floats_task(_: int, i: int, data: Floats) -> None:
    total = zeros(f32, _ROWS, TILE_COLS)
    for step in range(_N_STEPS):
        weights = load(f32, data, (i, step & 31, 0), 1, TILE_COLS)
        total = fma(weights, splat(f32, data, (i, 32, step & 15), _ROWS), total)
    store(f32, data, (i, 0, 0), total)
