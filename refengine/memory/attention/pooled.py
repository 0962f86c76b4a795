"""The sub-cache of an indexer that picks blocks of cells (Qwen's QSA).

It is an attention cache, whose placements also group each sequence's cells into blocks: the first
`block_size` in position order, the next, and so on. A block is scored by its *pooled key*, the mean
of its cells' keys.

Upstream stores a pooled key beside the key of the block's last cell, and tracks which of those each
`seq_*` call has made stale. We pool afresh in every pass, so nothing can be stale. That half of a
row stays zero, which suits upstream too: it pools again after it loads a state.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refengine.kernels.jit import Ints

from ..batch import UNKNOWN_TOKEN, Token
from .cache import AttentionCache, CellPlacement
from .shape import AttentionShape


class PooledPlacement(NamedTuple):
    slots: Ints  # these three are as in `AttentionPlacement`
    visible: Ints
    spans: Ints
    blocks: Ints  # [n_blocks, block_size]: cells, for one sequence after another
    block_positions: Ints  # [n_blocks]: of each block's first cell
    # [n_tokens, 2]: the full blocks that each token sees. A span cannot be empty, so a token that
    # sees none is given its sequence's first.
    block_spans: Ints
    ngrams: Ints  # [n_tokens, ngram_size]: each token's id, and then those before it


@dataclass(frozen=True, eq=False)
class PooledCache(AttentionCache):
    shape: "PooledShape"

    def completed(self, place: CellPlacement, ubatch: list[Token]) -> PooledPlacement:
        positions = np.concatenate([cells.pos for cells in self.streams])
        ids = np.concatenate([cells.token for cells in self.streams])
        size, spans = self.shape.block_size, place.spans.copy()
        for span, slot in zip(spans, place.slots, strict=True):
            while place.visible[span[1] - 1] != slot:  # later tokens at the same position
                span[1] -= 1

        blocks, block_spans = np.empty((0, size), np.int32), np.empty_like(spans)
        ngrams = np.empty((len(spans), self.shape.ngram_size), np.int32)
        for start in np.unique(spans[:, 0]):  # each sequence
            tokens = spans[:, 0] == start
            cells = place.visible[start : spans[tokens, 1].max()]
            block_spans[tokens, 0] = len(blocks)
            block_spans[tokens, 1] = len(blocks) + np.maximum((spans[tokens, 1] - start) // size, 1)
            blocks = np.vstack([blocks, np.resize(cells, (max(len(cells) // size, 1), size))])

            # Where positions skip, the token before the gap stands in for the missing ones.
            wanted = positions.take(place.slots[tokens])[:, None] - np.arange(self.shape.ngram_size)
            found = np.searchsorted(positions.take(cells), wanted, "right") - 1
            ngrams[tokens] = np.where(found < 0, UNKNOWN_TOKEN, ids.take(cells[found]))
        ngrams[:, 0] = ids.take(place.slots)
        starts = positions.take(blocks[:, 0])
        return PooledPlacement(
            place.slots, place.visible, spans, blocks, starts, block_spans, ngrams
        )


@dataclass(frozen=True)
class PooledShape(AttentionShape):
    """Its layers are indexers whose rows have room for two keys, and whose keys have no RoPE."""

    block_size: int = 2
    ngram_size: int = 1

    cache_class = PooledCache

    @property
    def saves_extras(self) -> bool:
        return True  # the n-grams need the tokens
