"""The sub-cache of an indexer that picks blocks of positions (MiniMax's MSA).

It is an attention cache, whose placements also give each visible cell's position.
"""

from typing import NamedTuple

import numpy as np

from refengine.kernels.jit import Ints

from .attention.cache import AttentionCache, CellPlacement
from .attention.shape import AttentionShape
from .batch import Token


class BlockIndexerPlacement(NamedTuple):
    slots: Ints  # these three are as in `AttentionPlacement`
    visible: Ints
    spans: Ints
    positions: Ints  # of the visible cells


class BlockIndexerCache(AttentionCache):
    def completed(self, place: CellPlacement, ubatch: list[Token]) -> BlockIndexerPlacement:
        positions = np.concatenate([cells.pos for cells in self.streams]).take(place.visible)
        return BlockIndexerPlacement(place.slots, place.visible, place.spans, positions)


class BlockIndexerShape(AttentionShape):
    cache_class = BlockIndexerCache
