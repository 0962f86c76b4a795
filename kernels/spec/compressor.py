"""DeepSeek V4's compressor, which sums up each block of a few tokens in one row of the cache."""

import numpy as np

from refengine.errors import InvalidArgument

from ..jit import Floats, Ints, helper, kernel
from .bounds import check_spans
from .checks import check_shapes
from .kernel_set import Kernels
from .scalar import exp, f32, fma


def compress(
    kernels: Kernels,
    kv: Floats,
    scores: Floats,
    bias: Floats,
    states: Floats,
    streams: Ints,
    positions: Ints,
) -> Floats:
    """`_compress` has the shapes, and returns [n_tokens, dim]."""
    (ratio, width), n_tokens = bias.shape, len(positions)
    n_blocks = max(states.shape[2] // ratio, 1)
    check_shapes(
        (kv, (n_tokens, width)),
        (scores, kv.shape),
        (streams, positions.shape),
        (states, (2, states.shape[1], n_blocks * ratio, width)),
    )
    out = kernels.empty((n_tokens, width // n_blocks))
    kernels.call(_compress, kv, scores, bias, states, streams, positions, out)
    return out


@kernel
def _compress(
    kv: Floats,  # [n_tokens, width]
    scores: Floats,  # [n_tokens, width]
    bias: Floats,  # [ratio, width]: added to the scores, by the token's place in its block
    states: Floats,  # [2, n_streams, depth, width]: the last tokens' kv, then their scores
    streams: Ints,
    positions: Ints,
    out: Floats,  # [n_tokens, dim]: a row for each token that ends a block, and otherwise zeros
) -> None:
    """Every token goes through the state, so it does not matter where a batch was cut."""
    ratio, depth = len(bias), states.shape[2]
    for token in range(len(kv)):
        stream, pos = streams[token], positions[token]
        if not 0 <= stream < states.shape[1] or pos < 0:
            raise InvalidArgument("a token lies outside the compressor's state")
        for i in range(kv.shape[1]):
            states[0, stream, pos % depth, i] = kv[token, i]
            states[1, stream, pos % depth, i] = scores[token, i] + bias[pos % ratio, i]
        out[token] = 0
        if (pos + 1) % ratio == 0:
            _pool(states[0, stream], states[1, stream], pos + 1, ratio, out[token])


@helper
def _pool(kv: Floats, scores: Floats, end: int, ratio: int, out: Floats) -> None:
    """Each value is an average over the tokens before `end`, by a softmax of its own scores.

    If the state is two blocks deep, rows overlap. A token is then twice as wide as a row: its
    second half counts towards its own block's row, and its first half towards the next.
    """
    depth, dim = len(kv), len(out)
    start = end - depth
    for d in range(dim):
        best, total, mixed = f32(-np.inf), f32(0), f32(0)
        for pos in range(max(start, 0), end):
            best = max(best, scores[pos % depth, (pos - start) // ratio * dim + d])
        for pos in range(max(start, 0), end):
            at = pos % depth, (pos - start) // ratio * dim + d
            weight = exp(scores[at] - best)
            total, mixed = total + weight, fma(weight, kv[at], mixed)
        out[d] = mixed / total


def append_blocks(
    kernels: Kernels,
    window: tuple[Ints, Ints],
    blocks: tuple[Ints, Ints],
    counts: Ints,
    most: int,
    offset: int,
) -> tuple[Ints, Ints]:
    """The `cells` and `spans` for attention: each token's window, and then its blocks.

    Both come as cells and spans too. Token t takes no more than `counts[t]` blocks, and none
    takes more than `most`. The blocks' rows start at `offset` in the window's tensor.
    """
    check_shapes((window[1], (len(counts), 2)), (blocks[1], (len(counts), 2)))
    cells = kernels.empty((len(counts), len(window[0]) + most), np.int32)
    spans = kernels.empty((len(counts), 2), np.int32)
    kernels.call(_append_blocks, *window, *blocks, counts, offset, cells, spans)
    return cells.reshape(-1), spans


@kernel
def _append_blocks(
    window: Ints,
    window_spans: Ints,
    blocks: Ints,
    block_spans: Ints,
    counts: Ints,
    offset: int,
    cells: Ints,  # [n_tokens, room]; any room left over holds 0
    spans: Ints,
) -> None:
    check_spans(window_spans, window)
    check_spans(block_spans, blocks)
    room = cells.shape[1]
    for token in range(len(cells)):
        near = window[window_spans[token, 0] : window_spans[token, 1]]
        far = blocks[block_spans[token, 0] : block_spans[token, 1]][: counts[token]]
        if len(near) + len(far) > room:
            raise InvalidArgument("a token sees more blocks than there is room for")
        cells[token] = 0
        for i in range(len(near)):
            cells[token, i] = near[i]
        for i in range(len(far)):
            cells[token, len(near) + i] = offset + far[i]
        spans[token, 0] = token * room
        spans[token, 1] = token * room + len(near) + len(far)
