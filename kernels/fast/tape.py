"""Repeating a forward pass without its Python.

For one token of a small model, the Python between the kernels takes as long as the kernels.
But it makes the same calls every time. So the first pass is recorded, buffers and all, and
later ones copy their inputs into those buffers and repeat the bare calls.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..jit import Floats, Ints

MOST_TOKENS = 16  # beyond this the kernels dwarf the Python, and a tape would only hold memory


def leaves(inputs: tuple[Any, ...]) -> Iterator[Ints]:
    for item in inputs:
        if isinstance(item, tuple):
            yield from leaves(item)
        else:
            yield item


def capacity(array: Ints, n_tokens: int) -> int:
    """Lists of cells grow with every token. Given room to double, a tape lasts that long."""
    return n_tokens if len(array) == n_tokens else max(64, 1 << len(array).bit_length())


class Tape:
    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self.inputs = _buffers_like(inputs, n_tokens=len(inputs[0]))
        self.result: Floats
        self._buffers = list(leaves(self.inputs))
        self._calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def load(self, inputs: tuple[Any, ...]) -> None:
        for buffer, array in zip(self._buffers, leaves(inputs), strict=True):
            buffer[: len(array)] = array

    def append(self, function: Any, arguments: tuple[Any, ...]) -> None:
        """Note a call that has just been made."""
        if hasattr(function, "overloads"):  # Numba's: skip its matching of argument types too
            signature = tuple(function.typeof_pyval(argument) for argument in arguments)
            if signature in function.overloads:
                function = function.overloads[signature].entry_point
        self._calls.append((function, arguments))

    def replay(self) -> None:
        for function, arguments in self._calls:
            function(*arguments)


def _buffers_like(inputs: Any, n_tokens: int) -> Any:
    if not isinstance(inputs, tuple):
        return np.zeros((capacity(inputs, n_tokens), *inputs.shape[1:]), inputs.dtype)
    return tuple.__new__(type(inputs), [_buffers_like(item, n_tokens) for item in inputs])
