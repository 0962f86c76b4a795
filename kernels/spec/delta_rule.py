"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): a KV cache of fixed size.

A head's state is a matrix S that maps a key to a value. Each token lets S fade, asks what it now
recalls for the token's key, and corrects that towards the token's value:

    S = decay * S;  S += k (beta * (v - k S));  out = q S

`states`, `sources` and `targets` are as in recurrence.py. A head has `depth` channels, the columns
of its S. Columns never meet, so threads can share them.
"""

import numpy as np

from refengine.errors import InvalidArgument

from ..jit import Floats, Ints, helper, kernel
from .bounds import check_rows
from .checks import check_shapes
from .kernel_set import Kernels
from .scalar import exp, f32, fma, sigmoid, softplus


@kernel
def delta_rule(
    start: int,
    stop: int,
    v: Floats,  # [n_tokens, n_channels]
    q: Floats,  # [n_tokens, n_key_heads, depth]
    k: Floats,  # [n_tokens, n_key_heads, depth]
    key_heads: Ints,  # [n_heads]: the head of q and k that each head of v uses
    alpha: Floats,  # [n_tokens, n_heads]: how far each token moves time on
    beta: Floats,  # [n_tokens, n_heads]: how much of the error it corrects
    a: Floats,  # [n_heads], negative: how fast the state fades
    states: Floats,  # [n_rows, depth, n_channels]
    sources: Ints,
    targets: Ints,
    out: Floats,  # [n_tokens, n_channels]
) -> None:
    check_rows(sources, targets, states)
    depth = states.shape[1]
    for token in range(len(v)):
        old, new = states[sources[token]], states[targets[token]]
        for channel in range(start, stop):
            head = channel // depth
            query, key = q[token, key_heads[head]], k[token, key_heads[head]]
            decay, rate = gates(alpha[token, head], beta[token, head], a[head])
            recalled = f32(0)
            for i in range(depth):
                recalled = fma(old[i, channel], key[i], recalled)
            delta = (v[token, channel] - recalled * decay) * rate
            y = f32(0)
            for i in range(depth):
                new[i, channel] = fma(key[i], delta, old[i, channel] * decay)
                y = fma(new[i, channel], query[i], y)
            out[token, channel] = y


@helper
def gates(alpha: f32, beta: f32, a: f32) -> tuple[f32, f32]:
    """The share of the state that stays, and the share of the error that is corrected."""
    return exp(softplus(alpha) * a), sigmoid(beta)


def run_delta_rule(
    kernels: Kernels,
    qkv: tuple[Floats, Floats, Floats],
    key_heads: Ints,
    gating: tuple[Floats, Floats, Floats],
    states: Floats,
    rows: tuple[Ints, Ints],
) -> Floats:
    """Check the shapes, and call the kernel. `gating` is its alpha, beta and a."""
    (q, k, v), (alpha, beta, a) = qkv, gating
    n_heads, depth = len(key_heads), states.shape[1]
    check_shapes(
        (q, (len(v), q.shape[1], depth)),
        (k, q.shape),
        (v, (len(v), n_heads * depth)),
        (alpha, (len(v), n_heads)),
        (beta, alpha.shape),
        (a, (n_heads,)),
    )
    if np.any((key_heads < 0) | (key_heads >= q.shape[1])):
        raise InvalidArgument("a value head names a key head that does not exist")
    return kernels._recur(delta_rule, v, (q, k, key_heads, *gating), states, rows)
