"""The kernel set with the fast twins in place."""

from functools import partial
from itertools import groupby

import numpy as np

from ..formats import Tensor
from ..jit import Floats
from ..spec.kernel_set import Kernels, check_row_length
from . import rowwise
from .attention import attention
from .matmul import matmul_for
from .packing import Packed, pack
from .pool import Pool
from .tiles import LANES


class FastKernels(Kernels):
    """One caller at a time: the threads serve a single job."""

    def __init__(self, n_threads: int) -> None:
        super().__init__()
        self._pool = Pool(n_threads)
        board = self._pool.board
        self._quantize_rows = partial(rowwise.quantize_rows, board)
        self._swiglu = partial(rowwise.swiglu, board)
        self._rope = partial(rowwise.rope, board)
        self._hadamard_rows = partial(rowwise.hadamard_rows, board)
        self._shift_keys = partial(rowwise.shift_keys, board)
        self._set_rows = partial(rowwise.set_rows, board)
        self._attention = partial(attention, board)

    def wake(self) -> None:
        self._pool.wake()

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        if len(weight) % LANES:
            return super().rms_norm(x, weight, eps)
        check_row_length(x, len(weight))
        out = np.empty_like(x)
        rowwise.rms_norm(self._pool.board, x, weight, eps, out)
        return out

    def matmul(self, x: Floats, matrices: tuple[Tensor, ...]) -> list[Floats]:
        self._pool.wake()
        n_tokens, results = len(x), []
        for packed in matrices[0].derived.get(matrices[1:]) or _pack(matrices):
            check_row_length(x, packed.row_length)
            format = packed.format
            rounded = x if format.quantized else self.as_activation(x, format)
            out = np.empty(n_tokens * packed.columns[-1][1], np.float32)
            if n_tokens:
                matmul_for(format)(self._pool.board, packed.panels, packed.first_panels, rounded, out)
            for first, last, n_rows in packed.columns:
                result = out[n_tokens * first : n_tokens * last].reshape(n_tokens, last - first)
                results.append(result if n_rows == last - first else result[:, :n_rows].copy())
        return results


def _pack(matrices: tuple[Tensor, ...]) -> list[Packed]:
    """Pack on first use, and keep the result with the weights, for every context to share."""
    alike = groupby(matrices, lambda matrix: (matrix.format, matrix.row_length))
    matrices[0].derived[matrices[1:]] = packs = [pack(list(group)) for _, group in alike]
    return packs
