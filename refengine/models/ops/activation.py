"""The values that pass between a model's operations.

A forward pass of a few tokens is run once and *captured*: the kernel calls are noted, and later
passes replay those calls without the model's Python. A line of NumPy in a model would run during
the capture and never again, so it would be right for the first token and stale from then on.

That is why a model never gets an array. It gets an `Activation`, which tells its shape and gives
views of itself, but whose numbers only `Ops` can reach.
"""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np

Index = int | slice | EllipsisType | None


class Activation:
    __slots__ = ("_array",)

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        return f"<Activation {list(self.shape)}>"

    # --- Views. They share the numbers, so they stay right in a replay.

    def reshape(self, *shape: int) -> "Activation":
        """Raises ValueError if this needs a copy. Make one with `ops.copy` first."""
        return Activation(self._array.reshape(shape, copy=False))

    def as_heads(self, head_size: int) -> "Activation":
        """[T, heads * D] -> [T, heads, D]"""
        return self.reshape(len(self), -1, head_size)

    def swapaxes(self, a: int, b: int) -> "Activation":
        return Activation(self._array.swapaxes(a, b))

    def broadcast_to(self, *shape: int) -> "Activation":
        return Activation(np.broadcast_to(self._array, shape))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "Activation":
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, bool) or not isinstance(part, Index) for part in parts):
            self._refuse()  # indexing with a list, an array or a flag copies
        # With an ellipsis, even a single number comes as a view.
        return Activation(self._array[parts if ... in parts else (*parts, ...)])

    def __iter__(self) -> Iterator["Activation"]:
        return (self[i] for i in range(len(self)))

    # --- Anything that would read or write the numbers

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "a model must compute through `ops` (models/ops/): NumPy or Python arithmetic on an "
            "activation would be skipped when the captured graph is replayed"
        )

    __array__ = __array_ufunc__ = __array_function__ = __setitem__ = _refuse
    __bool__ = __int__ = __float__ = __index__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __rpow__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def numbers_of(x: Activation) -> np.ndarray:
    """For the context, once a pass is over. A model must never call this."""
    return x._array
