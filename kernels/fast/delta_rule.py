"""`spec/delta_rule.py` on threads. A task works on a copy of a strip, as in `recurrence.py`."""

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from ..spec import delta_rule as spec
from ..spec.bounds import check_rows
from ..spec.scalar import f32
from .pool import N_THREADS, JobQueue, parallel
from .recurrence import STRIP, VECTORS, fetch_state, follows, leave_state
from .tiles import filled, fma, load, store, zeros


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
    if states.shape[1] % STRIP or start % STRIP or stop % STRIP:
        spec.delta_rule(start, stop, *operands)
    else:
        scratch = np.empty((queue[N_THREADS], states.shape[1], STRIP), np.float32)
        parallel(queue, (stop - start) // STRIP, _task, start, scratch, operands)


@helper
def _task(thread: int, index: int, start: int, scratch: Floats, operands: tuple) -> None:
    v, q, k, key_heads, alpha, beta, a, states, sources, targets, out = operands
    first, state, none = start + index * STRIP, scratch[thread], zeros(f32, 1, VECTORS)
    head, recalled = first // len(state), none
    for t in range(len(v)):
        query, key = q[t, key_heads[head]], k[t, key_heads[head]]
        fetch_state(states, sources, targets, t, first, state)
        if not follows(sources, targets, t):
            recalled = none
            for i in range(len(state)):
                recalled = fma(load(f32, state, (i, 0), 1, VECTORS), filled(key[i]), recalled)

        decay, rate = spec.gates(alpha[t, head], beta[t, head], a[head])
        delta = (load(f32, v, (t, first), 1, VECTORS) - recalled * decay) * rate
        # The pass that updates the state also asks it what it recalls for the next token.
        y, recalled, next_key = none, none, k[min(t + 1, len(v) - 1), key_heads[head]]
        for i in range(len(state)):
            row = fma(filled(key[i]), delta, load(f32, state, (i, 0), 1, VECTORS) * decay)
            store(f32, state, (i, 0), row)
            y, recalled = fma(row, filled(query[i]), y), fma(row, filled(next_key[i]), recalled)
        store(f32, out, (t, first), y)
        leave_state(states, sources, targets, t, first, state)
