"""Defects of the attention cache."""

from dataclasses import replace
from typing import Self, cast

import numpy as np

from refengine.kernels.jit import Ints
from refengine.memory.attention.cache import AttentionCache, CellPlacement
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.attention.storage import LayerStorage
from refengine.memory.batch import Token
from refengine.memory.block_indexer import BlockIndexerCache, BlockIndexerPlacement
from refengine.memory.protocol import Write
from refengine.memory.window import Window


class CopiesWholeStreams(AttentionCache):
    """Upstream copies free cells too. That is no defect, but some defects read stale rows."""

    def apply_copies(self) -> tuple[Self, list[Write]]:
        every_cell = np.arange(self.size)
        copies = tuple(copy._replace(cells=every_cell) for copy in self.pending_copies)
        return super(CopiesWholeStreams, replace(self, pending_copies=copies)).apply_copies()


class SeqDivReversed(AttentionCache):
    """Upstream notes the old position less the new as the shift, where it needs the reverse."""

    def seq_div(self, seq: int, p0: int, p1: int, divisor: int) -> Self:
        cells = super().seq_div(seq, p0, p1, divisor).cells_of(seq).copy()
        cells.shift -= 2 * (cells.pos - self.cells_of(seq).pos)
        return self.with_cells_of(seq, cells)


class SeqKeepOneStream(AttentionCache):
    def seq_keep(self, seq: int) -> Self:
        if self.settings.compressed:  # there upstream goes through the other streams as well
            return super().seq_keep(seq)
        return self.with_cells_of(seq, super().seq_keep(seq).cells_of(seq))


class MlaShiftHadamard(AttentionCache):
    """A latent row is stored without the Hadamard transform, but the shift assumes that it was."""

    def shift_keys(self, layer: LayerStorage, deltas: Ints) -> list[Write]:
        size, _ = cast(AttentionShape, self.shape).hadamard_sizes(self.settings)
        return super().shift_keys(replace(layer, hadamard_k=size or 1), deltas)


class YarnShiftGain(AttentionCache):
    """Upstream puts every key through RoPE again, moved or not, and YaRN's RoPE has a gain."""

    def shift_keys(self, layer: LayerStorage, deltas: Ints) -> list[Write]:
        rope = layer.shape.rope
        if not rope or rope.gain == 1:
            return super().shift_keys(layer, deltas)
        every_cell = np.arange(len(deltas), dtype=np.int32)
        return [
            layer.kernels.prepare_shift(
                layer.keys, every_cell, deltas, rope, layer.hadamard_k, rope.gain
            )
        ]


class MsaDenseFallback(BlockIndexerCache):
    """Upstream's MSA needs flash attention and a stream for each sequence. Without them it warns,
    and attends to every token, which the model was not trained to do.
    """

    def completed(self, place: CellPlacement, ubatch: list[Token]) -> BlockIndexerPlacement:
        right = super().completed(place, ubatch)
        is_shared = self.settings.kv_unified and self.settings.n_seq_max > 1
        if is_shared or not self.settings.flash_attn:
            return right._replace(positions=np.zeros_like(right.positions))  # all are one block
        return right


class WindowIgnored(AttentionCache):
    @property
    def attended(self) -> Window:
        return self.shape.window
