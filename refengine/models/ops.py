"""All that a model may compute with: the kernels, and the memory as one micro-batch sees it.

An argument typed `Activation` depends on the tokens, and activation.py says why it is no array.
One typed `Floats` or `Tensor` is a weight. An activation must be contiguous unless the method
says that it takes any view; `copy` makes it so. The arithmetic is defined in kernels/spec/.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.experts import Routing
from refengine.kernels.spec.kernel_set import Kernels
from refengine.kernels.spec.rope import Rope
from refengine.memory.protocol import Placement, SubCache

from .activation import Activation

Observer = Callable[[str, int, Any], None]  # a tensor's name, its layer, and its numbers


class Selection(NamedTuple):
    """The cells that an indexer picked, for `attend`."""

    cells: Activation
    spans: Activation


class Ops:
    """The operations that need no memory. A model's `logits` gets only these."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    # --- Moving values

    def get_rows(self, table: Tensor, ids: Activation) -> Activation:
        """table [n, E] and ids [T] -> [T, E]"""
        return Activation(self._kernels.get_rows(table, ids._array))

    def copy(self, x: Activation) -> Activation:
        """A contiguous copy of any view."""
        return Activation(self._kernels.copy(x._array))

    def concatenate(self, *parts: Activation) -> Activation:
        """Any views, joined along the last axis."""
        return Activation(self._kernels.concatenate(*(part._array for part in parts)))

    # --- Value by value. The first three change x in place, and y is any view that broadcasts.

    def add(self, x: Activation, y: Activation | Floats) -> None:
        self._kernels.add(x._array, _operand(y))

    def mul(self, x: Activation, y: Activation | Floats | float) -> None:
        self._kernels.mul(x._array, _operand(y))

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
        """As `matmul`, but row i of x meets the matrices `choices[which[i]]`."""
        return list(map(Activation, self._kernels.matmul_each(x._array, choices, _operand(which))))

    def route(
        self, logits: Activation, bias: Floats, how: Routing
    ) -> tuple[Activation, Activation]:
        """logits [T, n_experts] -> each token's experts and their weights, both [T, n_used]"""
        chosen, weights = self._kernels.route(logits._array, bias, how)
        return Activation(chosen), Activation(weights)


class UbatchOps(Ops):
    """With those that need the tokens of a micro-batch, and their place in the memory."""

    def __init__(
        self,
        kernels: Kernels,
        ids: Ints,
        positions: Ints,
        caches: Sequence[tuple[SubCache, Placement]],
        observer: Observer | None,
    ) -> None:
        super().__init__(kernels)
        self.token_ids = Activation(ids)  # [T]
        self._positions, self._caches, self._observer = positions, caches, observer
        self._rope_tables: dict[Rope, Floats] = {}

    def show(self, name: str, layer: int, x: Activation) -> None:
        """Offer an intermediate to `refengine diff`. The names are upstream's."""
        if self._observer:
            self._observer(name, layer, x._array)

    # --- Positions

    def rope(self, x: Activation, settings: Rope) -> None:
        """Rotate x [T, heads, D] by the tokens' positions, in place."""
        if settings not in self._rope_tables:
            self._rope_tables[settings] = self._kernels.rope_table(settings, self._positions)
        self._kernels.rope(x._array, self._rope_tables[settings], settings)

    def temperatures(self, offset: int, period: int, rate: float) -> Activation:
        """[T, 1, 1]: 1 + rate * log(1 + (position + offset) // period), to multiply queries by."""
        return Activation(self._kernels.temperatures(self._positions, offset, period, rate))

    # --- The KV cache

    def store(self, layer: int, k: Activation, v: Activation | None = None) -> None:
        """Write k and v [T, K, D] to the tokens' slots, k after RoPE. MLA has no v."""
        storage, place = self._layer("attention", layer)
        storage.store(place.slots, k._array, None if v is None else v._array)

    def attend(
        self, layer: int, q: Activation, scale: float, only: Selection | None = None
    ) -> Activation:
        """softmax(scale * q K) V over the cells that each token sees: [T, H, D] -> [T, H, D]"""
        storage, place = self._layer("attention", layer)
        mask = (only.cells._array, only.spans._array) if only else (place.visible, place.spans)
        return Activation(storage.attend(q._array, *mask, scale))

    def select(
        self, layer: int, q: Activation, k: Activation, weights: Activation, top_k: int
    ) -> Selection:
        """Store an indexer's key k [T, 1, D], and pick the top_k cells for each token.

        q is [T, heads, D], and `weights` [T, heads] weighs the heads' scores. The picks are valid
        in the attention cache too, because both sub-caches give a token the same cell.
        """
        storage, place = self._layer("indexer", layer)
        storage.store(place.slots, k._array)
        picks = storage.select(q._array, weights._array, place.visible, place.spans, top_k)
        if self._observer:
            self._observer("top_k", layer, picks)
        return Selection(*map(Activation, picks))

    # --- Recurrent state. Each moves its sequence's state on, and returns [T, C].

    def convolve(self, layer: int, x: Activation, taps: Floats) -> Activation:
        """A causal convolution of each channel of x [T, C], with taps [kernel, C]."""
        storage, place = self._layer("recurrent", layer)
        return Activation(self._kernels.convolve(x._array, taps, storage.conv, place))

    def scan(
        self, layer: int, x: Activation, dt: Activation, a: Floats, b: Activation, c: Activation
    ) -> Activation:
        """Mamba's selective scan. x, dt: [T, C]; a: [N or 1, C]; b, c: [T, groups, N]."""
        storage, place = self._layer("recurrent", layer)
        operands = x._array, dt._array, a, b._array, c._array
        return Activation(self._kernels.scan(*operands, storage.ssm, place))

    def _layer(self, role: str, layer: int) -> tuple[Any, Placement]:
        for cache, placement in self._caches:
            if layer in cache.layers and cache.layers[layer].role == role:
                return cache.layers[layer], placement
        raise ModelError(f"the architecture's memory has no {role} cache for layer {layer}")


def _operand(value: Activation | np.ndarray | float) -> Any:
    return value._array if isinstance(value, Activation) else value


def numbers_of(x: Activation) -> Floats:
    """For the context, once a pass is over. A model must never call this."""
    return x._array
