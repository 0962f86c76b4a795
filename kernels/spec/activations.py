"""What happens to a token's vector between matrix products."""

import numpy as np

from ..jit import Floats, helper, kernel
from .scalar import exp, f32

N_SUMS = 16


@helper
def interleaved_sum(values: Floats) -> f32:
    """Sum every 16th value, from each of 16 starts, then add those sums in order.

    A norm or a softmax has one long sum and no others to work on beside it, so its
    definition is the order that a vector unit can follow.
    """
    total = f32(0)
    for start in range(N_SUMS):
        partial = f32(0)
        for i in range(start, len(values), N_SUMS):
            partial += values[i]
        total += partial
    return total


@kernel
def rms_norm(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    """Scale each row of x [n, width] to a root mean square of 1, then by weight [width]."""
    for row in range(len(x)):
        for i in range(len(weight)):
            out[row, i] = x[row, i] * x[row, i]
        mean_square = interleaved_sum(out[row]) / f32(len(weight))
        scale = f32(1) / np.sqrt(mean_square + f32(eps))
        for i in range(len(weight)):
            out[row, i] = x[row, i] * scale * weight[i]


@kernel
def swiglu(gate: Floats, up: Floats, out: Floats) -> None:
    """silu(gate) * up, all [n, width]."""
    for row in range(gate.shape[0]):
        for i in range(gate.shape[1]):
            out[row, i] = gate[row, i] / (f32(1) + exp(-gate[row, i])) * up[row, i]
