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
from .pool import N_THREADS, JobQueue, Pool, parallel
from .tiles import LANES, fma, load, prefetch, splat, store, zeros

# CPUs differ in how they read fastest: at how many places at once, and how many words ahead.
WAYS_TO_READ = list(product((1, 2, 4), (0, PREFETCH_BYTES // 4)))

_N_STEPS = 1 << 22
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
    def __init__(self, pool: Pool, n_bytes: int) -> None:
        self._pool, n_tasks = pool, max(pool.queue[N_THREADS], n_bytes >> 20)
        self._data = np.ones((n_tasks, max(1, n_bytes // n_tasks // 4096) * 1024), np.int32)
        self._scale = n_bytes / self._data.nbytes

    def seconds(self, way: tuple[int, int]) -> float:
        """To read the bytes once, in one of `WAYS_TO_READ`."""
        self._pool.wake()
        start = time.perf_counter()
        _read(self._pool.queue, self._data, *way)
        return self._scale * (time.perf_counter() - start)


def measure_bandwidth(n_threads: int, n_bytes: int) -> float:
    """Bytes a second, at best."""
    reader = Reader(Pool(n_threads), n_bytes)
    return n_bytes / min(map(reader.seconds, 5 * WAYS_TO_READ))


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
