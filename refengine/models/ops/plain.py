"""The operations that need no memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.experts import Routing
from refengine.kernels.spec.kernel_set import Kernels

from .activation import Activation


class Ops:
    """A model's `logits` gets only these."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def call(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function of kernels/spec/ that takes the kernel set first."""
        if not kernel.__module__.startswith("refengine.kernels.spec."):
            raise TypeError("a model must compute through `ops`, which calls only kernels")
        result = kernel(self._kernels, *map(_operand, arguments))
        return tuple(map(Activation, result)) if isinstance(result, tuple) else Activation(result)

    # --- Moving values

    def get_rows(self, table: Tensor, ids: Activation) -> Activation:
        """table [n, E] and ids [T] -> [T, E]"""
        return Activation(self._kernels.get_rows(table, ids._array))

    def ones(self, *shape: int) -> Activation:
        return Activation(np.ones(shape, np.float32))

    def copy(self, x: Activation) -> Activation:
        """A contiguous copy of any view."""
        return Activation(self._kernels.copy(x._array))

    def repeat(self, x: Activation, n: int) -> Activation:
        """[T, E] -> [T, n, E]"""
        return self.copy(x[:, None].broadcast_to(len(x), n, x.shape[1]))

    def concatenate(self, *parts: Activation) -> Activation:
        """Any views, joined along the last axis."""
        return Activation(self._kernels.concatenate(*(part._array for part in parts)))

    # --- Value by value. The first four change x in place, and y is any view that broadcasts.

    def add(self, x: Activation, y: Activation | Floats) -> None:
        self._kernels.add(x._array, _operand(y))

    def mul(self, x: Activation, y: Activation | Floats | float) -> None:
        self._kernels.mul(x._array, _operand(y))

    def add_rows(self, x: Activation, table: Floats, ids: Activation) -> None:
        """x [T, E] += table[ids]"""
        self._kernels.add_rows(x._array, table, ids._array)

    def soft_cap(self, x: Activation, cap: float) -> None:
        """x = cap * tanh(x / cap)"""
        self._kernels.soft_cap(x._array, cap)

    def sigmoid(self, x: Activation) -> Activation:
        return Activation(self._kernels.sigmoid(x._array))

    def swiglu(self, gate: Activation, up: Activation) -> Activation:
        """SiLU(gate) * up"""
        return Activation(self._kernels.swiglu(gate._array, up._array))

    def geglu(self, gate: Activation, up: Activation) -> Activation:
        """GELU(gate) * up"""
        return Activation(self._kernels.geglu(gate._array, up._array))

    def clamped_swiglu(
        self,
        gate: Activation,
        up: Activation,
        limit: float,
        sharpness: float = 1,
        offset: float = 0,
    ) -> Activation:
        """gate * sigmoid(sharpness * gate) * (up + offset), after both are clamped to the limit."""
        gated = self._kernels.clamped_swiglu(gate._array, up._array, limit, sharpness, offset)
        return Activation(gated)

    def gelu(self, x: Activation) -> Activation:
        return Activation(self._kernels.geglu(x._array, np.ones(x.shape, np.float32)))

    def squared_relu(self, x: Activation) -> Activation:
        return Activation(self._kernels.squared_relu(x._array))

    # --- Norms, over the last axis

    def rms_norm(self, x: Activation, weight: Floats, eps: float) -> Activation:
        return Activation(self._kernels.rms_norm(x._array, weight, eps))

    def layer_norm(self, x: Activation, eps: float) -> Activation:
        """To a mean of 0 and a variance of 1, with no weights."""
        return Activation(self._kernels.layer_norm(x._array, eps))

    # --- Matrices

    def matmul(self, x: Activation, matrices: tuple[Tensor, ...]) -> list[Activation]:
        """x [T, n_in] times each matrix [n_out, n_in] -> each [T, n_out]"""
        return list(map(Activation, self._kernels.matmul(x._array, matrices)))

    def matmul_each(
        self, x: Activation, choices: Sequence[tuple[Tensor, ...]], which: Activation | Ints
    ) -> list[Activation]:
        """As `matmul`, but each row of x meets the matrices of its own U choices, in turn.

        x [T, n_in] and which [T * U] -> each [T * U, n_out]
        """
        return list(map(Activation, self._kernels.matmul_each(x._array, choices, _operand(which))))

    def route(
        self, logits: Activation, bias: Floats, how: Routing
    ) -> tuple[Activation, Activation]:
        """logits [T, n_experts] -> each token's experts and their weights, both [T, n_used]"""
        chosen, weights = self._kernels.route(logits._array, bias, how)
        return Activation(chosen), Activation(weights)

    def weighted_sum(self, x: Activation, weights: Activation) -> Activation:
        """x [T, U, E] and weights [T, U] -> [T, E]"""
        return Activation(self._kernels.weighted_sum(x._array, weights._array))


def _operand(value: Activation | np.ndarray | float) -> Any:
    return value._array if isinstance(value, Activation) else value
