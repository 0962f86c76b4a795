"""The indexer of sparse attention (DSA): a cheap score picks the cells that attention reads."""

import numpy as np

from ..jit import Bytes, Floats, Ints, helper, kernel
from .bounds import check_cells, check_spans
from .dequantize import dequantize_row
from .scalar import f32, fma


@kernel
def select_cells(
    q: Floats,  # [n_tokens, dim, n_head]
    weights: Floats,  # [n_tokens, n_head]
    kind: int,
    keys: Bytes,  # [1, n_cells, row_bytes]: all heads share one key
    cells: Ints,
    spans: Ints,  # [n_tokens, 2], as for attention
    chosen: Ints,  # [n_tokens, top_k], still in position order; any room left over holds 0
    n_chosen: Ints,  # [n_tokens]
) -> None:
    """Keep each token's top_k cells. Of equal scores, the earlier position stays."""
    check_cells(cells, keys)
    check_spans(spans, cells)
    key, dots = np.empty(q.shape[1], np.float32), np.empty(q.shape[2], np.float32)
    for token in range(len(q)):
        visible = cells[spans[token, 0] : spans[token, 1]]
        scores = np.zeros(len(visible), np.float32)
        n_chosen[token] = n = min(chosen.shape[1], len(visible))
        if n < len(visible):
            for i, cell in enumerate(visible):
                dequantize_row(kind, keys[0, cell], key)
                scores[i] = _score(q[token], weights[token], key, dots)
        keep_best(visible, scores, np.sort(scores)[-n], chosen[token, :n])
        chosen[token, n:] = 0


@helper
def _score(q: Floats, weights: Floats, key: Floats, dots: Floats) -> f32:
    """The sum over the heads of weight * relu(query . key)."""
    for head in range(len(dots)):
        dots[head] = 0
    for d in range(len(key)):
        for head in range(len(dots)):
            dots[head] = fma(q[d, head], key[d], dots[head])
    score = f32(0)
    for head in range(len(dots)):
        score = fma(max(dots[head], f32(0)), weights[head], score)
    return score if score == score else f32(-np.inf)


@helper
def keep_best(cells: Ints, scores: Floats, least: f32, out: Ints) -> None:
    room_for_ties, n = len(out), 0
    for score in scores:
        room_for_ties -= score > least
    for i in range(len(cells)):
        if scores[i] > least or (scores[i] == least and room_for_ties > 0):
            room_for_ties -= scores[i] == least
            out[n] = cells[i]
            n += 1
