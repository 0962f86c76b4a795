"""Attention in which each head of K and V reads only the blocks that an indexer picks (MSA)."""

import math
from dataclasses import replace
from typing import cast

from refengine.kernels.formats import Tensor
from refengine.memory.attention.storage import LayerStorage
from refengine.memory.block_indexer import BlockIndexerPlacement

from .activation import Activation
from .ubatch import UbatchOps


def attend_to_blocks(
    ops: UbatchOps,
    layer: int,
    q: Activation,  # [T, H, D]
    index_q: Activation,  # [T, K, D]
    index_k: Activation,  # [T, 1, D], which is stored
    sizes: tuple[int, int, int],  # positions in a block, latest blocks that are always read, top_k
) -> Activation:
    indexer, place = cast(tuple[LayerStorage, BlockIndexerPlacement], ops._find("indexer", layer))
    indexer.store(place.slots, index_k._array)
    cells, spans = ops._kernels.select_blocks(
        index_q._array, indexer.keys, place.visible, place.positions, place.spans, sizes
    )

    (storage, _), (n_tokens, n_head, dim) = ops._cells("attention", layer), q.shape
    by_head, mixed = q.reshape(n_tokens, len(cells), -1, dim), []  # [T, K, H / K, D]
    for i in range(len(cells)):
        keys, values = (Tensor(each.format, each.data[i : i + 1]) for each in storage.tensors)
        head, its_q = replace(storage, keys=keys, values=values), ops.copy(by_head[:, i])
        mixed.append(head.attend(its_q._array, cells[i], spans[i], 1 / math.sqrt(dim)))
    joined = ops._kernels.concatenate(*(each.reshape(n_tokens, -1) for each in mixed))
    return Activation(joined.reshape(n_tokens, n_head, -1))
