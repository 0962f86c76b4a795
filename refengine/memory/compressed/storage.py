"""The tensors of one layer of a compressed cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from refengine.kernels.jit import Bytes, Floats

from ..attention.storage import LayerStorage
from ..layer_shape import LayerShape
from ..settings import Settings, padded


@dataclass(frozen=True)
class CompressorShape:
    ratio: int  # the positions in a block
    overlap: bool  # whether a row sums up the block before its own as well
    row: LayerShape
    layers: tuple[int, ...]

    @property
    def state(self) -> tuple[int, int]:
        """The tokens that a state holds, and the values of each."""
        n_blocks = 2 if self.overlap else 1
        return n_blocks * self.ratio, n_blocks * self.row.key_dim

    def n_rows(self, settings: Settings) -> int:
        """In one stream."""
        return padded(-(-settings.n_ctx_seq // self.ratio))


@dataclass(frozen=True, eq=False)
class CompressorStorage:
    # The rows of all streams, and then a spare one. A captured graph makes the same calls for
    # every token, so a token that ends no block writes to the spare row, which nothing reads.
    blocks: LayerStorage
    states: Floats  # [2, n_streams, depth, width]: kv, then scores. Position p is at p % depth.

    @property
    def rows(self) -> Bytes:
        """[n_streams, n_rows, row_bytes]"""
        data = self.blocks.keys.data[0, :-1]
        return data.reshape(self.states.shape[1], -1, data.shape[1])

    @property
    def by_stream(self) -> list[Bytes]:
        """The rows, the state's kv and its scores, each [n_streams, n, row_bytes]."""
        return [self.rows, *self.states.view(np.uint8)]


@dataclass(frozen=True, eq=False)
class CompressedLayer(LayerStorage):
    """`keys` has the window's cells and then the blocks' rows, so one softmax can read both."""

    n_cells: int = 0  # the window's, in all streams
    compressors: Mapping[str, CompressorStorage] = field(default_factory=dict)

    @property
    def arrays(self) -> list[Bytes]:
        others = [array for each in self.compressors.values() for array in each.by_stream]
        return [self.keys.data[:, : self.n_cells], *others]
