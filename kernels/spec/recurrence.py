"""Layers that remember by updating a state of fixed size, where attention keeps every token.

`states` is [n_rows, depth, n_channels]. Token t starts from the row `sources[t]` and leaves its
state in the row `targets[t]`. Channels are independent, so threads can share them: a call covers
those from `start` to `stop`. With the channel as the innermost loop, the compiler makes these plain
loops SIMD by itself.
"""

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from .bounds import check_rows
from .scalar import exp, f32, fma, softplus


@kernel
def convolve(
    start: int,
    stop: int,
    x: Floats,  # [n_tokens, n_channels]
    taps: Floats,  # [depth + 1, n_channels], the oldest input's first
    states: Floats,  # the conv state: the last `depth` inputs
    sources: Ints,
    targets: Ints,
    out: Floats,  # [n_tokens, n_channels]
) -> None:
    check_rows(sources, targets, states)
    depth = states.shape[1]
    for token in range(len(x)):
        _carry(states, sources[token], targets[token], start, stop)
        state, now, y = states[targets[token]], x[token, start:stop], out[token, start:stop]
        y[:] = 0
        for age in range(depth + 1):
            inputs, tap = state[age, start:stop] if age < depth else now, taps[age, start:stop]
            for c in range(len(y)):
                y[c] = fma(inputs[c], tap[c], y[c])
            if age:
                _copy(inputs, state[age - 1, start:stop])


@kernel
def scan(
    start: int,
    stop: int,
    x: Floats,  # [n_tokens, n_channels]
    dt: Floats,  # [n_tokens, n_channels]: how far each token moves time on
    a: Floats,  # [depth, n_channels], negative: how fast the state fades. Mamba-2 has one row
    b: Floats,  # [n_tokens, n_groups, depth]: how x is written into the state
    c: Floats,  # [n_tokens, n_groups, depth]: how the state is read out
    states: Floats,  # the SSM state
    sources: Ints,
    targets: Ints,
    out: Floats,  # [n_tokens, n_channels]
) -> None:
    """Mamba's selective scan: state = state * exp(dt * a) + b * dt * x, and out = state . c"""
    check_rows(sources, targets, states)
    scratch = np.empty((3, stop - start), np.float32)
    step, decay, written = scratch[0], scratch[1], scratch[2]
    group_size = x.shape[1] // b.shape[1]
    for token in range(len(x)):
        _carry(states, sources[token], targets[token], start, stop)
        for group in range(start // group_size, (stop - 1) // group_size + 1):
            first, last = max(start, group * group_size), min(stop, (group + 1) * group_size)
            raw, now, y = dt[token, first:last], x[token, first:last], out[token, first:last]
            for i in range(len(y)):
                step[i] = softplus(raw[i])
            for i in range(len(y)):
                written[i], y[i] = now[i] * step[i], f32(0)
            for n in range(states.shape[1]):
                if n < len(a):
                    rate = a[n, first:last]
                    for i in range(len(y)):
                        decay[i] = exp(step[i] * rate[i])
                state = states[targets[token], n, first:last]
                write, read = b[token, group, n], c[token, group, n]
                for i in range(len(y)):
                    state[i] = fma(write, written[i], state[i] * decay[i])
                    y[i] = fma(state[i], read, y[i])


@helper
def _carry(states: Floats, source: int, target: int, start: int, stop: int) -> None:
    for n in range(states.shape[1] if source != target else 0):
        _copy(states[source, n, start:stop], states[target, n, start:stop])


@helper
def _copy(source: Floats, target: Floats) -> None:
    for i in range(len(source)):
        target[i] = source[i]
