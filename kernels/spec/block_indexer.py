"""The indexer of MiniMax sparse attention (MSA): it picks whole blocks of positions."""

import numpy as np

from ..jit import Bytes, Floats, Ints, kernel
from .bounds import check_cells, check_spans
from .dequantize import dequantize_row
from .matmul import dot


@kernel
def select_blocks(
    q: Floats,  # [n_tokens, n_head, dim]: one head for each head of K and V
    kind: int,
    keys: Bytes,  # [1, n_cells, row_bytes]: all heads share one key
    cells: Ints,
    positions: Ints,  # of each of `cells`
    spans: Ints,  # [n_tokens, 2], as for attention
    block_size: int,
    n_local: int,
    top_k: int,
    chosen: Ints,  # [n_head, n_tokens * len(cells)]: each head's cells, token after token
    chosen_spans: Ints,  # [n_head, n_tokens, 2]
) -> None:
    """Each head of each token keeps top_k blocks. A block scores as its best cell does.

    The n_local blocks up to the token's own come first. Of equal scores, the earlier block stays.
    """
    check_cells(cells, keys)
    check_spans(spans, cells)
    n_head, key = q.shape[1], np.empty(q.shape[2], np.float32)
    chosen[:] = 0
    n_chosen = np.zeros(n_head, np.int32)
    for token in range(len(q)):
        start, stop = spans[token]
        blocks = positions[start:stop] // block_size
        # Number the blocks that hold any cell from 0, since positions can have gaps.
        ranks = np.zeros(len(blocks), np.int64)
        for i in range(1, len(blocks)):
            ranks[i] = ranks[i - 1] + (blocks[i] != blocks[i - 1])

        scores = np.full((n_head, ranks[-1] + 1), -np.inf, np.float32)
        for i in range(len(blocks)):
            dequantize_row(kind, keys[0, cells[start + i]], key)
            is_local = blocks[i] > blocks[-1] - n_local
            for head in range(n_head):
                score = np.inf if is_local else dot(q[token, head], key)
                scores[head, ranks[i]] = max(scores[head, ranks[i]], score)

        for head in range(n_head):
            is_kept = np.zeros(scores.shape[1], np.bool_)
            for _ in range(min(top_k, len(is_kept))):
                best = -1
                for block in range(len(is_kept)):
                    if not is_kept[block] and (
                        best < 0 or scores[head, block] > scores[head, best]
                    ):
                        best = block
                is_kept[best] = True

            chosen_spans[head, token, 0] = n_chosen[head]
            for i in range(len(blocks)):
                if is_kept[ranks[i]]:
                    chosen[head, n_chosen[head]] = cells[start + i]
                    n_chosen[head] += 1
            chosen_spans[head, token, 1] = n_chosen[head]
