"""What happens to a token's vector between matrix products."""

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from .scalar import exp, f32, float_to_half, half_to_float, log, sigmoid, tanh

N_SUMS = 16


@helper
def interleaved_sum(values: Floats) -> f32:
    """Sum every 16th value, from each of 16 starts, then add those sums in order.

    A matmul is fast because each SIMD lane takes a sum of its own. A norm or a softmax has only
    one long sum, so it is defined in an order that 16 lanes can share.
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


@kernel
def clamped_swiglu(
    gate: Floats, up: Floats, limit: float, sharpness: float, offset: float, out: Floats
) -> None:
    """As `swiglu`, with the gate at most `limit` and `up` within it on both sides."""
    for row in range(gate.shape[0]):
        for i in range(gate.shape[1]):
            x, y = min(gate[row, i], f32(limit)), min(max(up[row, i], -f32(limit)), f32(limit))
            out[row, i] = x / (f32(1) + exp(f32(sharpness) * -x)) * (y + f32(offset))


@kernel
def squared_relu(x: Floats, out: Floats) -> None:
    for i in range(len(x)):
        out[i] = max(x[i], f32(0)) * max(x[i], f32(0))


@kernel
def geglu(gate: Floats, up: Floats, table: Floats, out: Floats) -> None:
    """gelu(gate) * up, all [n, width]. Upstream looks GELU up in half precision, so we do."""
    for row in range(gate.shape[0]):
        for i in range(gate.shape[1]):
            x = gate[row, i]
            gelu = x if x >= 10 else table[float_to_half(x)]
            out[row, i] = f32(0) if x <= -10 else gelu * up[row, i]


@kernel
def gelu_table() -> Floats:
    """GELU of every half, by its bits."""
    table = np.empty(1 << 16, np.float32)
    for bits in range(len(table)):
        x = half_to_float(bits)
        inner = f32(np.sqrt(2 / np.pi)) * x * (f32(1) + f32(0.044715) * x * x)
        table[bits] = half_to_float(float_to_half(f32(0.5) * x * (f32(1) + tanh(inner))))
    return table


@kernel
def layer_norm(x: Floats, eps: float, out: Floats) -> None:
    """Give each row of x [n, width] a mean of 0 and a variance of 1."""
    width = x.shape[1]
    for row in range(len(x)):
        mean = interleaved_sum(x[row]) / f32(width)
        for i in range(width):
            out[row, i] = (x[row, i] - mean) * (x[row, i] - mean)
        scale = f32(1) / np.sqrt(interleaved_sum(out[row]) / f32(width) + f32(eps))
        for i in range(width):
            out[row, i] = (x[row, i] - mean) * scale


@kernel
def sigmoids(x: Floats, out: Floats) -> None:
    for i in range(len(x)):
        out[i] = sigmoid(x[i])


@kernel
def soft_cap(x: Floats, cap: float) -> None:
    """Squeeze x [n] smoothly into (-cap, cap), in place."""
    for i in range(len(x)):
        x[i] = soft_capped(x[i], f32(cap))


@helper
def soft_capped(x: f32, cap: f32) -> f32:
    return tanh(x * (f32(1) / cap)) * cap


@kernel
def temperatures(positions: Ints, offset: int, period: int, rate: float, out: Floats) -> None:
    """The factor that scales each query. It grows with the position, once every `period`."""
    for i in range(len(positions)):
        n_periods = np.floor((f32(positions[i]) + f32(offset)) / f32(period))
        out[i] = log(n_periods + f32(1)) * f32(rate) + f32(1)
