"""What this machine can do at most, which a benchmark holds the kernels' speed against."""

import time
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from ..spec.scalar import f32
from .lowerings import TILE_COLS, TILE_ROWS, dot_bytes
from .panel import PREFETCH_BYTES
from .pool import JobQueue, Pool, parallel
from .tiles import LANES, fma, load, prefetch, splat, store, zeros

_N_STEPS, _READ_SECONDS = 1 << 22, 0.03
_ROWS = 2 * TILE_ROWS if TILE_COLS > 1 else TILE_ROWS + 1  # enough to hide an instruction's latency


class Peaks(NamedTuple):
    """Each is per second. A multiply and an add are two operations."""

    int8_operations: float
    float_operations: float


def measure_peaks(n_threads: int) -> Peaks:
    pool, data = Pool(n_threads), np.zeros((n_threads, 64, 4 * LANES), np.int32)
    n_operations = 2 * n_threads * _N_STEPS * _ROWS * TILE_COLS * LANES
    return Peaks(
        4 * n_operations / _best_time(pool, _multiply_bytes, data),
        n_operations / _best_time(pool, _multiply_floats, data.view(np.float32)),
    )


class Reader:
    """Reads so many bytes over and over, so that the CPU's cache keeps its share of them."""

    def __init__(self, n_threads: int, n_bytes: int) -> None:
        self._pool, n_tasks = Pool(n_threads), max(n_threads, n_bytes >> 22)
        self._data = np.ones((n_tasks, max(1, n_bytes // n_tasks // 4096) * 1024), np.int32)
        _read(self._pool.queue, self._data, 1, 0)  # so that compiling it is not timed

    def bandwidth(self) -> float:
        """Bytes a second. CPUs differ in how they read fastest, so it is the best of a few ways."""
        return max(self._rate(*way) for way in product((1, 2, 4), (0, PREFETCH_BYTES // 4)))

    def _rate(self, n_places: int, words_ahead: int) -> float:
        self._pool.wake()
        n_bytes, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < _READ_SECONDS or not n_bytes:
            _read(self._pool.queue, self._data, n_places, words_ahead)
            n_bytes += self._data.nbytes
        return n_bytes / seconds


def _best_time(pool: Pool, loop: Callable[..., None], *arguments: Any) -> float:
    times = []
    for _ in range(5):
        pool.wake()
        start = time.perf_counter()
        loop(pool.queue, *arguments)
        times.append(time.perf_counter() - start)
    return min(times)


@kernel
def _read(queue: JobQueue, data: Ints, n_places: int, words_ahead: int) -> None:
    parallel(queue, len(data), _read_task, data, n_places, words_ahead)


@helper
def _read_task(_: int, i: int, data: Ints, n_places: int, words_ahead: int) -> None:
    total, length = zeros(np.int32, 1, 1), data.shape[1] // n_places
    for at in range(0, length, LANES):
        for place in range(n_places):
            if words_ahead:
                prefetch(data, (i, place * length + at + words_ahead))
            total |= load(np.int32, data, (i, place * length + at), 1, 1)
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
