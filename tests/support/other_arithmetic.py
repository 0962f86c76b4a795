"""Our engine with arithmetic that is right, and is not upstream's.

It dequantizes the weights and never rounds an activation to suit them. With F16 or BF16 sums it
rounds the weights, and what each operation takes and gives, to that type, as PyTorch does.
"""

import ml_dtypes
import numpy as np

from refengine.kernels.fast.kernel_set import FastKernels
from refengine.kernels.formats import Tensor

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_GIVE_A_RESULT = "rms_norm layer_norm swiglu geglu clamped_swiglu squared_relu sigmoid get_rows"
_GIVE_A_RESULT += " attention hadamard rope_table convolve scan"
_CHANGE_AN_ARGUMENT = "add mul rope soft_cap"


class ExactKernels(FastKernels):
    def __init__(self, sums, n_threads=1):
        super().__init__(n_threads)
        self.sums = sums
        for name in _GIVE_A_RESULT.split() if sums != "f32" else ():
            setattr(self, name, self._rounding(getattr(self, name), in_place=False))
        for name in _CHANGE_AN_ARGUMENT.split() if sums != "f32" else ():
            setattr(self, name, self._rounding(getattr(self, name), in_place=True))

    def _rounding(self, kernel, in_place):
        def rounded(*arguments, **options):
            result = kernel(*arguments, **options)
            changed = arguments[0] if in_place else result
            changed[...] = self._round(changed)
            return result

        return rounded

    def _round(self, x):
        return x.astype(TYPES[self.sums]).astype(np.float32)

    def run(self, forward, *inputs):
        return forward(*inputs)  # a captured graph would leave the roundings out

    def as_activation(self, x, weights):
        return x

    def matmul(self, x, matrices):
        return [self._times(self._round(x), matrix) for matrix in matrices]

    def _times(self, x, matrix):
        if self.sums not in matrix.derived:
            matrix.derived[self.sums] = Tensor.of(self._round(self.dequantize(matrix)))
        weights = matrix.derived[self.sums]
        if self.sums != "f16":
            return self._round(super().matmul(x, (weights,))[0])
        # GPUs can keep the running sum itself in F16, and round it after every 16 products.
        values, total = weights.data.view(np.float32), np.float32(0)
        for i in range(0, x.shape[1], 16):
            total = self._round(total + x[:, i : i + 16] @ values[:, i : i + 16].T)
        return total


def kernel_sets(sums):
    """A stand-in for `kernel_set`."""
    return lambda name, n_threads: ExactKernels(sums, n_threads)
