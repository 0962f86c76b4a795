"""How much of the machine's read bandwidth a generated token, or a shift, uses.

A shared machine's bandwidth changes within a second. So each step takes turns with one plain read
of as many bytes, on the same threads.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from statistics import median

from refengine.kernels.fast.kernel_set import FastKernels
from refengine.kernels.fast.limits import WAYS_TO_READ, Reader

from .workloads import OurRunner, Workload

_TURNS_PER_WAY = 9


def share_of_bandwidth(runner: OurRunner, work: Workload, n_bytes: int) -> float:
    """The read's time over the step's, for the way of reading that is fastest here."""
    turns = _Turns(runner, n_bytes)
    while min(len(turns.shares[way]) for way in WAYS_TO_READ) < _TURNS_PER_WAY:
        work.run(turns)
    return min(map(median, turns.shares.values()))


class _Turns:
    """A `Runner` that reads the bytes after each step."""

    def __init__(self, runner: OurRunner, n_bytes: int) -> None:
        kernels = runner.ctx.kernels
        assert isinstance(kernels, FastKernels)
        self._runner, self.n_vocab = runner, runner.n_vocab
        self._reader, self._ways = Reader(kernels.pool, n_bytes), cycle(WAYS_TO_READ)
        self.shares: dict[tuple[int, int], list[float]] = defaultdict(list)

    def start(self, depth: int) -> None:
        self._runner.start(depth)

    def feed(self, tokens: list[int], pos: int) -> None:
        self._take_turns(lambda: self._runner.feed(tokens, pos))

    def shift(self) -> None:
        self._take_turns(self._runner.shift)

    def _take_turns(self, step: Callable[[], None]) -> None:
        start = time.perf_counter()
        step()
        seconds, way = time.perf_counter() - start, next(self._ways)
        self.shares[way].append(self._reader.seconds(way) / seconds)
