"""`spec/delta_rule.py` on threads. Each task takes a strip of one head's columns.

The rows of a state lie a power of two apart, so in place they would compete for a few lines of
the CPU's cache. A task therefore works on a compact copy of its strip.
"""

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from ..spec import delta_rule as spec
from ..spec.bounds import check_rows
from ..spec.scalar import f32
from .pool import JobQueue, parallel
from .tiles import LANES, filled, fma, load, store, zeros

_VECTORS = 2
_STRIP = _VECTORS * LANES  # columns, whose sums all fit in registers


@kernel
def delta_rule(
    queue: JobQueue,
    start: int,
    stop: int,
    v: Floats,
    q: Floats,
    k: Floats,
    key_heads: Ints,
    alpha: Floats,
    beta: Floats,
    a: Floats,
    states: Floats,
    sources: Ints,
    targets: Ints,
    out: Floats,
) -> None:
    check_rows(sources, targets, states)  # here too, because a task cannot raise
    operands = v, q, k, key_heads, alpha, beta, a, states, sources, targets, out
    if states.shape[1] % _STRIP or start % _STRIP or stop % _STRIP:
        spec.delta_rule(start, stop, *operands)
    else:
        parallel(queue, (stop - start) // _STRIP, _task, start, operands)


@helper
def _task(_: int, i: int, start: int, operands: tuple) -> None:
    _strip(start + i * _STRIP, operands)


@kernel
def _strip(first: int, operands: tuple) -> None:
    v, q, k, key_heads, alpha, beta, a, states, sources, targets, out = operands
    depth = states.shape[1]
    head, state = first // depth, np.empty((depth, _STRIP), np.float32)
    key_head = key_heads[head]
    for t in range(len(v)):
        if t == 0 or sources[t] != targets[t - 1]:
            for i in range(depth):
                store(f32, state, (i, 0), load(f32, states, (sources[t], i, first), 1, _VECTORS))

        decay, rate = spec.gates(alpha[t, head], beta[t, head], a[head])
        recalled = zeros(f32, 1, _VECTORS)
        for i in range(depth):
            row = load(f32, state, (i, 0), 1, _VECTORS)
            recalled = fma(row, filled(k[t, key_head, i]), recalled)
        delta = (load(f32, v, (t, first), 1, _VECTORS) - recalled * decay) * rate
        y = zeros(f32, 1, _VECTORS)
        for i in range(depth):
            row = load(f32, state, (i, 0), 1, _VECTORS)
            row = fma(filled(k[t, key_head, i]), delta, row * decay)
            store(f32, state, (i, 0), row)
            y = fma(row, filled(q[t, key_head, i]), y)
        store(f32, out, (t, first), y)

        if t + 1 == len(v) or not sources[t + 1] == targets[t + 1] == targets[t]:
            for i in range(depth):
                store(f32, states, (targets[t], i, first), load(f32, state, (i, 0), 1, _VECTORS))
