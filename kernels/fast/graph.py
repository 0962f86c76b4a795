"""Repeating a forward pass without its Python.

For one token of a small model, the Python between the kernels takes as long as the kernels.
But it makes the same calls every time. So the first pass is recorded, buffers and all, and
later ones copy their inputs into those buffers and repeat the bare calls, in compiled code.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from ..jit import Floats, Ints
from . import native

Call = tuple[Callable[..., Any], tuple[Any, ...]]

MOST_TOKENS = 16  # beyond this the kernels dwarf the Python, and a graph would only hold memory


def arrays_in(inputs: tuple[Any, ...]) -> Iterator[Ints]:
    for item in inputs:
        if isinstance(item, tuple):
            yield from arrays_in(item)
        else:
            yield item


def capacity(array: Ints, n_tokens: int) -> int:
    """Lists of cells grow with every token. Given room to double, a graph lasts that long."""
    return n_tokens if len(array) == n_tokens else max(64, 1 << len(array).bit_length())


class Graph:
    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self.inputs = _buffers_like(inputs, n_tokens=len(inputs[0]))
        self.result: Floats
        self._buffers = list(arrays_in(self.inputs))
        self._calls: list[Call] = []

    def load(self, inputs: tuple[Any, ...]) -> None:
        for buffer, array in zip(self._buffers, arrays_in(inputs), strict=True):
            buffer[: len(array)] = array

    def append(self, function: Any, arguments: tuple[Any, ...]) -> None:
        """Note a call that has just been made."""
        self._calls.append((function, arguments))

    def replay(self) -> None:
        for program, calls in self._stretches:
            if program is not None:
                failed = native.run(program)
                calls = [calls[failed]] if failed >= 0 else []  # again, to raise its error here
            for function, arguments in calls:
                function(*arguments)

    @cached_property
    def _stretches(self) -> list[tuple[np.ndarray | None, list[Call]]]:
        """The calls in runs, with a program for each run that needs no Python."""
        stretches = []
        encoded = [(native.encode(*call), call) for call in self._calls]
        for is_native, stretch in groupby(encoded, lambda pair: pair[0] is not None):
            words, calls = zip(*stretch, strict=True)
            program = np.frombuffer(b"".join(words), np.int64) if is_native else None
            stretches.append((program, list(calls)))
        return stretches


def _buffers_like(inputs: Any, n_tokens: int) -> Any:
    if not isinstance(inputs, tuple):
        return np.zeros((capacity(inputs, n_tokens), *inputs.shape[1:]), inputs.dtype)
    return tuple.__new__(type(inputs), [_buffers_like(item, n_tokens) for item in inputs])
