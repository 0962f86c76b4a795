"""The operations on a pooled indexer's sub-cache: picking blocks, and embedding n-grams."""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec import ngrams, pooling
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.pooled import PooledPlacement
from refengine.memory.attention.storage import LayerStorage

from .activation import Activation
from .ubatch import Selection, UbatchOps


def select_blocks(
    ops: UbatchOps,
    layer: int,
    q: Activation,  # [T, heads, D]
    k: Activation,  # [T, D], before its norm and RoPE
    norm_weight: Floats,
    norm_eps: float,
    rope: Rope,
    n_blocks: int,
) -> Selection:
    """Store k, and pick each token's best blocks and its cells that do not yet fill a block."""
    kernels, (n_tokens, n_head, dim) = ops._kernels, q.shape
    storage, place = _indexer(ops, layer)
    row = kernels.concatenate(k._array, np.zeros(k.shape, np.float32))
    storage.store(place.slots, row[:, None])

    pooled = pooling.pool(kernels, storage.keys, place.blocks, dim)  # [B, D]
    pooled = kernels.rms_norm(pooled, norm_weight, norm_eps)
    kernels.rope(pooled[:, None], kernels.rope_table(rope, place.block_positions), rope)
    # Upstream reads the pooled keys back from the cache, so they are rounded to its type.
    keys = kernels.quantize(pooled[None], storage.keys.format, runtime=True)

    weights = np.full((n_tokens, n_head), 1 / math.sqrt(dim), np.float32)
    every_block = np.arange(len(pooled), dtype=np.int32)
    picks = kernels.select_cells(q._array, weights, keys, every_block, place.block_spans, n_blocks)
    cells = pooling.expand(kernels, place.blocks, picks, (place.visible, place.spans))
    if ops._observer:
        ops._observer("top_k", layer, cells)
    return Selection(*map(Activation, cells))


class NgramTable(NamedTuple):
    """`hash_ngrams`, in kernels/spec/ngrams.py, explains the fields."""

    rows: Tensor
    eos: int
    multipliers: NDArray[np.uint64]
    offsets: Ints
    sizes: Ints


def embed_ngrams(ops: UbatchOps, layer: int, table: NgramTable) -> Activation:
    """The rows for the n-grams that end with each token, side by side: [T, heads * D].

    layer: any that has an indexer, whose cells know the earlier tokens.
    """
    kernels, (_, place) = ops._kernels, _indexer(ops, layer)
    rows = ngrams.find_rows(
        kernels, place.ngrams, table.eos, table.multipliers, table.offsets, table.sizes
    )
    return Activation(kernels.get_rows(table.rows, rows.reshape(-1)).reshape(len(rows), -1))


def _indexer(ops: UbatchOps, layer: int) -> tuple[LayerStorage, PooledPlacement]:
    return cast(tuple[LayerStorage, PooledPlacement], ops._find("indexer", layer))
