"""The sub-cache of an indexer that picks blocks of positions (MiniMax's MSA).

It is an attention cache, whose placements also give each visible cell's position.
"""

from typing import Literal, NamedTuple, Self

import numpy as np

from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels

from .attention.cache import AttentionCache, SlotSearch
from .attention.cells import Cells
from .attention.shape import AttentionShape
from .attention.storage import LayerStorage
from .batch import Token
from .settings import Settings


class BlockIndexerPlacement(NamedTuple):
    slots: Ints  # these three are as in `AttentionPlacement`
    visible: Ints
    spans: Ints
    positions: Ints  # of the visible cells


class BlockIndexerStorage(LayerStorage):
    @property
    def role(self) -> Literal["indexer"]:
        return "indexer"

    def select_blocks(
        self, q: Floats, place: BlockIndexerPlacement, sizes: tuple[int, int, int]
    ) -> tuple[Ints, Ints]:
        """The cells and spans that each head of K and V reads."""
        return self.kernels.select_blocks(
            q, self.keys, place.visible, place.positions, place.spans, sizes
        )


class BlockIndexerCache(AttentionCache):
    def place(
        self, ubatches: list[list[Token]], find_slots: SlotSearch = Cells.find_slots
    ) -> tuple[Self, list[BlockIndexerPlacement]]:
        placed, placements = super().place(ubatches, find_slots)
        positions = np.concatenate([cells.pos for cells in placed.streams])
        return placed, [
            BlockIndexerPlacement(
                each.slots, each.visible, each.spans, positions.take(each.visible)
            )
            for each in placements
        ]


class BlockIndexerShape(AttentionShape):
    def allocate(self, settings: Settings, kernels: Kernels) -> BlockIndexerCache:
        cache = super().allocate(settings, kernels)
        layers = {  # upstream stores these keys without the Hadamard transform
            i: BlockIndexerStorage(each.shape, kernels, each.keys, each.values, 1, 1)
            for i, each in cache.layers.items()
        }
        return BlockIndexerCache(self, settings, layers, cache.streams)
