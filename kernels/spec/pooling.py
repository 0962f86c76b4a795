"""An indexer that picks blocks of neighbouring cells, each by the mean of its keys (Qwen's QSA)."""

import numpy as np

from refengine.errors import InvalidArgument

from ..formats import Tensor
from ..jit import Bytes, Floats, Ints, kernel
from .bounds import check_cells, check_spans
from .checks import check_shapes, kind_of_cache
from .dequantize import dequantize_row
from .kernel_set import Kernels
from .scalar import f32


@kernel
def mean_keys(
    kind: int,
    keys: Bytes,  # [1, n_cells, row_bytes]: a row starts with its key
    blocks: Ints,  # [n_blocks, block_size]: cells
    key: Floats,  # [dim]: room for one key
    out: Floats,  # [n_blocks, dim]
) -> None:
    for block in range(len(blocks)):
        check_cells(blocks[block], keys)
        out[block] = 0
        for cell in blocks[block]:
            dequantize_row(kind, keys[0, cell], key)
            for d in range(len(key)):
                out[block, d] += key[d]
        for d in range(len(key)):
            out[block, d] *= f32(1) / f32(blocks.shape[1])


@kernel
def cells_of_blocks(
    blocks: Ints,  # [n_blocks, block_size]
    picks: Ints,  # blocks
    pick_spans: Ints,  # [n_tokens, 2]: each token's part of `picks`
    visible: Ints,
    spans: Ints,  # [n_tokens, 2]: each token's part of `visible`, which ends with its own cell
    cells: Ints,  # [n_tokens * room], in position order; any room left over holds 0
    cell_spans: Ints,  # [n_tokens, 2]
) -> None:
    """The cells of each token's picks, and then those that do not yet fill a block."""
    check_spans(pick_spans, picks)
    check_spans(spans, visible)
    size, room = blocks.shape[1], len(cells) // len(spans)
    cells[:] = 0
    for token in range(len(spans)):
        start, stop = spans[token, 0], spans[token, 1]
        its_picks = picks[pick_spans[token, 0] : pick_spans[token, 1]]
        n_picks = len(its_picks) if stop - start >= size else 0  # there is no full block
        n_tail, at = (stop - start) % size, token * room
        if n_picks * size + n_tail > room:
            raise InvalidArgument("a token's picks do not fit the room for them")
        for block in its_picks[:n_picks]:
            if not 0 <= block < len(blocks):
                raise InvalidArgument("a pick lies outside the list of blocks")
            for i in range(size):
                cells[at + i] = blocks[block, i]
            at += size
        for i in range(n_tail):
            cells[at + i] = visible[stop - n_tail + i]
        cell_spans[token, 0], cell_spans[token, 1] = token * room, at + n_tail


def pool(kernels: Kernels, keys: Tensor, blocks: Ints, dim: int) -> Floats:
    """Call `mean_keys` for keys of `dim` values."""
    if dim > keys.row_length or dim % keys.format.block_size:
        raise InvalidArgument(f"keys of {dim} values do not fit the cache's rows")
    key, out = kernels.empty((dim,)), kernels.empty((len(blocks), dim))
    kernels.call(mean_keys, kind_of_cache(keys), keys.data, blocks, key, out)
    return out


def expand(
    kernels: Kernels, blocks: Ints, picks: tuple[Ints, Ints], mask: tuple[Ints, Ints]
) -> tuple[Ints, Ints]:
    """Call `cells_of_blocks`. `picks`, `mask` and the result are each a list and its spans."""
    n_tokens, size = len(mask[1]), blocks.shape[1]
    check_shapes((picks[1], (n_tokens, 2)), (mask[1], (n_tokens, 2)))
    cells = kernels.empty(((len(picks[0]) + n_tokens) * size,), np.int32)
    spans = kernels.empty((n_tokens, 2), np.int32)
    kernels.call(cells_of_blocks, blocks, *picks, *mask, cells, spans)
    return cells, spans
