"""The operations of a compressed cache. memory/compressed/ explains csa, hca and lid."""

from typing import cast

import numpy as np

from refengine.kernels.jit import Floats
from refengine.kernels.spec import compressor
from refengine.kernels.spec.rope import Rope
from refengine.memory.compressed.cache import CompressedPlacement
from refengine.memory.compressed.storage import CompressedLayer

from .activation import Activation
from .ubatch import Selection, UbatchOps


def compress(
    ops: UbatchOps, layer: int, name: str, kv: Activation, scores: Activation, bias: Floats
) -> Activation:
    """Move the compressor's state on. [T, D] has a row for each token that ends a block."""
    storage, place = _compressed(ops, layer)
    states = storage.compressors[name].states
    rows = compressor.compress(
        ops._kernels, kv._array, scores._array, bias, states, place.streams, place.positions
    )
    return Activation(rows)


def store_blocks(ops: UbatchOps, layer: int, name: str, rows: Activation, rope: Rope) -> None:
    """Rotate rows [T, 1, D] in place, by where their blocks start, and write them."""
    storage, place = _compressed(ops, layer)
    blocks = getattr(place, name)
    ops._kernels.rope(rows._array, ops._kernels.rope_table(rope, blocks.starts), rope)
    storage.compressors[name].blocks.store(blocks.slots, rows._array)


def window_and_all_blocks(ops: UbatchOps, layer: int) -> Selection:
    """What hca attends to."""
    storage, place = _compressed(ops, layer)
    window, blocks = (place.visible, place.spans), (place.hca.visible, place.hca.spans)
    counts, most = place.hca.counts, len(place.hca.visible)
    joined = compressor.append_blocks(ops._kernels, window, blocks, counts, most, storage.n_cells)
    return Selection(*map(Activation, joined))


def window_and_best_blocks(
    ops: UbatchOps, layer: int, q: Activation, weights: Activation, top_k: int
) -> Selection:
    """What csa attends to. The arguments are those of `UbatchOps.select`."""
    storage, place = _compressed(ops, layer)
    keys, blocks = storage.compressors["lid"].blocks, place.csa
    picks = keys.select(q._array, weights._array, blocks.visible, blocks.spans, top_k)
    window, counts = (place.visible, place.spans), blocks.counts
    most = min(top_k, len(blocks.visible))
    joined = compressor.append_blocks(ops._kernels, window, picks, counts, most, storage.n_cells)
    return Selection(*map(Activation, joined))


def rope_back(ops: UbatchOps, x: Activation, rope: Rope) -> None:
    """Undo `UbatchOps.rope`, in place."""
    kernels, backwards = ops._kernels, ops._kernels.empty((len(x),), np.int32)
    kernels.call(np.negative, ops._positions, backwards)
    kernels.rope(x._array, kernels.rope_table(rope, backwards), rope)


def _compressed(ops: UbatchOps, layer: int) -> tuple[CompressedLayer, CompressedPlacement]:
    return cast(tuple[CompressedLayer, CompressedPlacement], ops._find("attention", layer))
