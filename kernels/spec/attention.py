"""Attention over a cache, with grouped queries."""

import numpy as np

from ..jit import Bytes, Floats, Ints, kernel
from .activations import interleaved_sum, soft_capped
from .bounds import check_cells, check_spans
from .dequantize import dequantize_row
from .matmul import dot
from .scalar import exp, f32, fma


@kernel
def attention(
    q: Floats,  # [n_tokens, n_head, key_dim]
    key_kind: int,
    keys: Bytes,  # [n_head_kv, n_cells, key_bytes]
    value_kind: int,
    values: Bytes,  # [n_head_kv, n_cells, value_bytes]
    cells: Ints,
    spans: Ints,  # [n_tokens, 2]: token t sees cells[spans[t, 0] : spans[t, 1]]
    scale: float,
    cap: float,  # unless 0, scores are squeezed into (-cap, cap)
    sinks: Floats,  # [n_head], or empty for none
    out: Floats,  # [n_tokens, n_head, value_dim]
) -> None:
    """Each query takes an average of the values it sees, weighted by how well their keys match.

    There is no mask. A cell that a token may not see is never read, so it may hold anything.
    `cells` is in position order, so the sums do not depend on where the tokens are stored.

    A head's *sink* is a learned score with no value behind it. It takes its share of the softmax,
    which lets the head attend to nothing.
    """
    check_cells(cells, keys)
    check_spans(spans, cells)
    n_tokens, n_head, key_dim = q.shape
    group = n_head // len(keys)  # this many query heads share one head of K and V
    key, value = np.empty(key_dim, np.float32), np.empty(out.shape[2], np.float32)

    for token in range(n_tokens):
        visible = cells[spans[token, 0] : spans[token, 1]]
        weights = np.empty(len(visible), np.float32)
        for head in range(n_head):
            best = sink = sinks[head] if len(sinks) else f32(-np.inf)
            for i, cell in enumerate(visible):
                dequantize_row(key_kind, keys[head // group, cell], key)
                weights[i] = dot(q[token, head], key) * f32(scale)
                if cap:
                    weights[i] = soft_capped(weights[i], f32(cap))
                best = max(best, weights[i])

            for i in range(len(visible)):
                weights[i] = exp(weights[i] - best)  # at most exp(0), so it cannot overflow

            mixed = np.zeros_like(value)
            for i, cell in enumerate(visible):
                dequantize_row(value_kind, values[head // group, cell], value)
                for d in range(len(value)):
                    mixed[d] = fma(weights[i], value[d], mixed[d])

            total = interleaved_sum(weights) + exp(sink - best)
            for d in range(len(value)):
                out[token, head, d] = mixed[d] / total
