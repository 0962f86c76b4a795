"""Manifold-constrained hyper-connections (mHC): n residual streams in place of one.

A sublayer reads a weighted sum of the streams (*pre*). Its result is added to each with a weight
(*post*), while the streams are mixed among themselves by a matrix (*comb*). Each token computes
all three for itself. The rows and columns of comb add up to 1, so no depth makes the streams grow.
"""

import numpy as np

from ..jit import Floats, helper, kernel
from .checks import check_shapes
from .kernel_set import Kernels
from .scalar import exp, f32, fma, sigmoid


def read_streams(kernels: Kernels, streams: Floats, logits: Floats, eps: float) -> Floats:
    """streams [n_tokens, n, width] -> [n_tokens, width]. The first n logits are pre's."""
    n_tokens, n, width = streams.shape
    check_shapes((logits, (n_tokens, max(n, logits.shape[1]))))
    out = kernels.empty((n_tokens, width))
    kernels.call(_read_streams, streams, logits, eps, out)
    return out


@kernel
def _read_streams(streams: Floats, logits: Floats, eps: float, out: Floats) -> None:
    for token in range(len(streams)):
        out[token] = 0
        for source in range(streams.shape[1]):
            pre = sigmoid(logits[token, source]) + f32(eps)
            _add_scaled(pre, streams[token, source], out[token])


def write_streams(
    kernels: Kernels, streams: Floats, x: Floats, logits: Floats, eps: float, n_iterations: int
) -> Floats:
    """The new streams, with x [n_tokens, width] in them. The logits are pre's, post's, comb's."""
    n_tokens, n, width = streams.shape
    check_shapes((x, (n_tokens, width)), (logits, (n_tokens, (2 + n) * n)))
    out = kernels.empty(streams.shape)
    kernels.call(_write_streams, streams, x, logits, eps, n_iterations, out)
    return out


@kernel
def _write_streams(
    streams: Floats, x: Floats, logits: Floats, eps: float, n_iterations: int, out: Floats
) -> None:
    n = streams.shape[1]
    comb = np.empty((n, n), np.float32)  # [source, target]
    for token in range(len(streams)):
        for source in range(n):
            _softmax(logits[token, (2 + source) * n :][:n], f32(eps), comb[source])
        _sinkhorn(comb, f32(eps), n_iterations)
        out[token] = 0
        for target in range(n):
            _add_scaled(f32(2) * sigmoid(logits[token, n + target]), x[token], out[token, target])
            for source in range(n):
                _add_scaled(comb[source, target], streams[token, source], out[token, target])


@helper
def _softmax(logits: Floats, eps: f32, out: Floats) -> None:
    best, total = f32(-np.inf), f32(0)
    for logit in logits:
        best = max(best, logit)
    for i in range(len(out)):
        out[i] = exp(logits[i] - best)
        total += out[i]
    for i in range(len(out)):
        out[i] = out[i] / total + eps


@helper
def _sinkhorn(comb: Floats, eps: f32, n_iterations: int) -> None:
    """Normalize the rows and the columns by turns. The softmax was the first turn of the rows."""
    for iteration in range(n_iterations):
        for i in range(len(comb) if iteration else 0):
            _normalize(comb[i], eps)
        for i in range(len(comb)):
            _normalize(comb[:, i], eps)


@helper
def _normalize(values: Floats, eps: f32) -> None:
    total = f32(0)
    for i in range(len(values)):
        total += values[i]
    for i in range(len(values)):
        values[i] /= total + eps


@helper
def _add_scaled(weight: f32, x: Floats, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = fma(weight, x[i], out[i])
