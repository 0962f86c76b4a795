"""One micro-batch as a model sees it: its tokens, and their place in the memory."""

from collections.abc import Callable
from typing import Any

from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention_cache import Placement
from refengine.memory.memory import Memory
from refengine.memory.recurrent_cache import RecurrentCache
from refengine.memory.storage import LayerStorage

Observer = Callable[[str, int, Any], None]  # a tensor's name, its layer, and the tensor
Selection = tuple[Ints, Ints]  # cells and spans, as for attention


class Step:
    def __init__(
        self,
        ops: Kernels,
        memory: Memory,
        ids: Ints,
        positions: Ints,
        placements: tuple[Any, ...],
        observer: Observer | None,
    ) -> None:
        self.ids, self.positions, self._ops, self._observer = ids, positions, ops, observer
        self._turns: dict[Rope, Floats] = {}
        # By layer: what it keeps, and where this micro-batch lies in it.
        self._caches: dict[int, tuple[LayerStorage, Placement]] = {}
        self._indexers: dict[int, tuple[LayerStorage, Placement]] = {}
        self._states: dict[int, tuple[Any, ...]] = {}
        for leaf, place in zip(memory._leaves.values(), placements, strict=True):
            if isinstance(leaf, RecurrentCache):
                self._states |= {layer: (*arrays, place) for layer, arrays in leaf.layers.items()}
                continue
            for layer, storage in leaf.readers.items():
                table = self._indexers if storage.shape.kind == "indexer" else self._caches
                table[layer] = storage, place

    def show(self, name: str, layer: int, x: Any) -> None:
        """Offer an intermediate to whoever is watching. The names are upstream's."""
        if self._observer:
            self._observer(name, layer, x)

    def rope(self, x: Floats, settings: Rope) -> None:
        """Turn x [T, heads, D] by the tokens' positions, in place."""
        if settings not in self._turns:
            self._turns[settings] = self._ops.rope_table(settings, self.positions)
        self._ops.rope(x, self._turns[settings], settings)

    def store(self, layer: int, k: Floats, v: Floats | None = None) -> None:
        storage, place = self._caches[layer]
        storage.write(place.slots, k, v)

    def attend(self, layer: int, q: Floats, scale: float, only: Selection | None = None) -> Floats:
        storage, place = self._caches[layer]
        return storage.attend(q, *(only or (place.visible, place.spans)), scale)

    def select(self, layer: int, q: Floats, k: Floats, weights: Floats, top_k: int) -> Selection:
        """Store the indexer's key, and pick cells. The two leaves keep their cells in step."""
        storage, place = self._indexers[layer]
        storage.write(place.slots, k)
        q = self._ops.hadamard(q, storage.hadamard_k)
        return self._ops.select_cells(q, weights, storage.keys, place.visible, place.spans, top_k)

    def convolve(self, layer: int, x: Floats, taps: Floats) -> Floats:
        recent, _, rows = self._states[layer]
        return self._ops.convolve(x, taps, recent, rows)

    def scan(self, layer: int, x: Floats, dt: Floats, a: Floats, b: Floats, c: Floats) -> Floats:
        _, summary, rows = self._states[layer]
        return self._ops.scan(x, dt, a, b, c, summary, rows)
