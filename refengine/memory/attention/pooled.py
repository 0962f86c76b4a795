"""The sub-cache of an indexer that picks blocks of cells (Qwen's QSA).

It is an attention cache, whose placements also group each sequence's cells into blocks: the first
`block_size` in position order, the next, and so on. A block is scored by its *pooled key*, the mean
of its cells' keys.

Upstream stores a pooled key beside the key of the block's last cell, and tracks which of those each
`seq_*` call has made stale. We pool afresh in every pass, so nothing can be stale. That half of a
row stays zero, which suits upstream too: it pools again after it loads a state.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from refengine.kernels.jit import Ints
from refengine.kernels.spec.kernel_set import Kernels

from ..batch import UNKNOWN_TOKEN, Token
from ..protocol import AttentionPlacement
from ..settings import Settings
from .cache import AttentionCache, SlotSearch
from .cells import Cells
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

    def place(
        self, ubatches: list[list[Token]], find_slots: SlotSearch = Cells.find_slots
    ) -> tuple[Self, list[PooledPlacement]]:
        placed, placements = super().place(ubatches, find_slots)
        positions = np.concatenate([cells.pos for cells in placed.streams])
        ids = np.concatenate([cells.token for cells in placed.streams])
        return placed, [self._pooled(place, positions, ids) for place in placements]

    def _pooled(self, place: AttentionPlacement, positions: Ints, ids: Ints) -> PooledPlacement:
        """`positions` and `ids` are those of every cell."""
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

    @property
    def saves_extras(self) -> bool:
        return True  # the n-grams need the tokens

    def hadamard_sizes(self, settings: Settings) -> tuple[int, int]:
        """Saved state records a size for quantized keys, though they are stored as they are."""
        return super().hadamard_sizes(settings) if settings.type_k.quantized else (0, 0)

    def allocate(self, settings: Settings, kernels: Kernels) -> PooledCache:
        for row in self.layers.values():  # each half of a row must be whole blocks of its type
            replace(row, key_dim=row.value_dim).row_bytes(settings)
        cache = super().allocate(settings, kernels)
        layers = {i: replace(layer, hadamard_k=1) for i, layer in cache.layers.items()}
        return PooledCache(self, settings, layers, cache.streams)
