"""The layers of a compressed cache, and how large it comes out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from refengine.kernels.formats import Tensor
from refengine.kernels.spec.kernel_set import Kernels
from refengine.system.pages import sparse_zeros

from ..attention.cells import Cells
from ..attention.shape import AttentionShape
from ..attention.storage import LayerStorage
from ..settings import Settings
from .cache import CompressedCache
from .storage import CompressedLayer, CompressorShape, CompressorStorage


@dataclass(frozen=True)
class CompressedShape(AttentionShape):
    """`layers` and `window` are the window's. A row is one head, which is both key and value."""

    compressors: Mapping[str, CompressorShape] = field(default_factory=dict)  # csa, hca and lid

    compressed = True

    def n_bytes(self, settings: Settings) -> int:
        """As upstream counts them, so without the spare rows."""
        total = super().n_bytes(settings)
        for each in self.compressors.values():
            rows = each.n_rows(settings) * each.row.row_bytes(settings)[0]
            total += len(each.layers) * settings.n_streams * (rows + 2 * 4 * math.prod(each.state))
        return total

    def allocate(self, settings: Settings, kernels: Kernels) -> CompressedCache:
        layers = {layer: self._allocate_layer(layer, settings, kernels) for layer in self.layers}
        streams = tuple(Cells(self.stream_size(settings)) for _ in range(settings.n_streams))
        return CompressedCache(self, settings, layers, streams, compressor_shapes=self.compressors)

    def _allocate_layer(self, layer: int, settings: Settings, kernels: Kernels) -> CompressedLayer:
        own = {name: each for name, each in self.compressors.items() if layer in each.layers}
        row, n_cells = self.layers[layer], self.n_cells(settings)
        # A layer has csa and lid, which have equally many rows, or hca, or no compressor.
        n_rows = max((settings.n_streams * c.n_rows(settings) + 1 for c in own.values()), default=0)
        data = sparse_zeros(1, n_cells + n_rows, row.row_bytes(settings)[0])
        hadamard = self.hadamard_sizes(settings)[0] or 1

        compressors = {}
        for name, each in own.items():
            if each.row.kind == "indexer":
                sizes = each.row.key_dim, 0
                blocks = LayerStorage.allocate(each.row, n_rows, settings, sizes, kernels)
            else:
                rows = Tensor(settings.type_k, data[:, n_cells:])
                blocks = LayerStorage(each.row, kernels, rows, rows, hadamard, hadamard)
            states = np.zeros((2, settings.n_streams, *each.state), np.float32)
            compressors[name] = CompressorStorage(blocks, states)
        keys = Tensor(settings.type_k, data)
        return CompressedLayer(row, kernels, keys, keys, hadamard, hadamard, n_cells, compressors)
