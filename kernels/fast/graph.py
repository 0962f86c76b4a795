"""Repeating a forward pass without its Python.

For one token of a small model, the Python between the kernels takes as long as the kernels.
But it makes the same calls every time. So the first pass is captured: each call is noted, with
the arrays that it was given. Later passes copy their inputs into the same arrays, and replay the
calls from compiled code.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from ..jit import Floats, Ints
from . import native
from .buffers import detached

Call = tuple[Callable[..., Any], tuple[Any, ...]]
Stretch = tuple[np.ndarray | None, list[Call]]  # calls, and their program if they need no Python

MOST_TOKENS = 16  # beyond this the kernels dwarf the Python, so a graph would gain nothing


def arrays_in(inputs: tuple[Any, ...]) -> Iterator[Ints]:
    for item in inputs:
        if isinstance(item, tuple):
            yield from arrays_in(item)
        else:
            yield item


def capacity(array: Ints, n_tokens: int) -> int:
    """The length of the graph's copy of an input.

    A list of cells grows with every token. It gets room up to the next power of two, so that one
    graph serves until the list is that long.
    """
    return n_tokens if len(array) == n_tokens else max(64, 1 << len(array).bit_length())


class Graph:
    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self.inputs = _arrays_like(inputs, n_tokens=len(inputs[0]))
        self.result: Floats
        self._input_arrays = list(arrays_in(self.inputs))
        self._calls: list[Call] = []
        self._stretches: list[Stretch] | None = None  # made for the first replay

    def load(self, inputs: tuple[Any, ...]) -> None:
        for ours, array in zip(self._input_arrays, arrays_in(inputs), strict=True):
            ours[: len(array)] = array

    def append(self, function: Any, arguments: tuple[Any, ...]) -> None:
        """Note a call that has just been made."""
        self._calls.append((function, detached(arguments)))

    def replay(self) -> None:
        if self._stretches is None:
            self._stretches = _stretches_of(self._calls)
        for program, calls in self._stretches:
            if program is None:
                for function, arguments in calls:
                    function(*arguments)
            elif (failed := native.run(program)) >= 0:
                function, arguments = calls[failed]
                function(*arguments)  # again, to raise its error here
                raise MemoryError  # the one error that need not come again


def _stretches_of(calls: list[Call]) -> list[Stretch]:
    stretches = []
    encoded = [(native.encode(*call), call) for call in calls]
    for is_native, stretch in groupby(encoded, lambda pair: pair[0] is not None):
        words, its_calls = zip(*stretch, strict=True)
        program = np.frombuffer(b"".join(words), np.int64) if is_native else None
        stretches.append((program, list(its_calls)))
    return stretches


def _arrays_like(inputs: Any, n_tokens: int) -> Any:
    if not isinstance(inputs, tuple):
        return np.zeros((capacity(inputs, n_tokens), *inputs.shape[1:]), inputs.dtype)
    return tuple.__new__(type(inputs), [_arrays_like(item, n_tokens) for item in inputs])
