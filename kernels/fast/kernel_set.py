"""The kernel set with the fast twins in place."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

from ..formats import Tensor
from ..jit import Floats
from ..spec import activations, hadamard, indexer, quantize, rope, shift
from ..spec import attention as spec_attention
from ..spec import recurrence as spec_recurrence
from ..spec.kernel_set import Kernels, check_row_length
from . import recurrence, rowwise
from .attention import attention
from .matmul import matmul_for
from .packing import Packed, pack
from .pool import Pool
from .tape import MOST_TOKENS, Tape, capacity, leaves

# A twin takes the pool's board, then its definition's arguments.
_TWINS = {
    activations.geglu: rowwise.geglu,
    indexer.select_cells: rowwise.select_cells,
    spec_recurrence.convolve: recurrence.convolve,
    spec_recurrence.scan: recurrence.scan,
    activations.rms_norm: rowwise.rms_norm,
    activations.swiglu: rowwise.swiglu,
    hadamard.hadamard_rows: rowwise.hadamard_rows,
    quantize.quantize_rows: rowwise.quantize_rows,
    quantize.set_rows: rowwise.set_rows,
    rope.rope: rowwise.rope,
    shift.shift_keys: rowwise.shift_keys,
    spec_attention.attention: attention,
}
_MOST_TAPES = 8


class FastKernels(Kernels):
    """One caller at a time: the threads serve a single job."""

    def __init__(self, n_threads: int) -> None:
        self._pool = Pool(n_threads)
        self._tapes: dict[Any, Tape] = {}  # the most recently used comes last
        self._recording: Tape | None = None

    def _call(self, loop: Callable[..., Any], *arguments: Any) -> None:
        if loop in _TWINS:
            loop, arguments = _TWINS[loop], (self._pool.board, *arguments)
        self._pool.wake()
        tape, self._recording = self._recording, None  # any calls that `loop` makes are its own
        loop(*arguments)
        if tape:
            tape.append(loop, arguments)
            self._recording = tape

    def run(self, forward: Callable[..., Floats], *inputs: Any) -> Floats:
        n_tokens = len(inputs[0])
        if n_tokens > MOST_TOKENS:
            return forward(*inputs)
        key = tuple(capacity(array, n_tokens) for array in leaves(inputs))
        if tape := self._tapes.pop(key, None):
            tape.load(inputs)
            self._pool.wake()
            tape.replay()
        else:
            tape = self._record(forward, inputs)
        self._tapes[key] = tape
        if len(self._tapes) > _MOST_TAPES:
            del self._tapes[next(iter(self._tapes))]
        return tape.result

    def _record(self, forward: Callable[..., Floats], inputs: tuple[Any, ...]) -> Tape:
        self._recording = tape = Tape(inputs)
        try:
            tape.load(inputs)
            tape.result = forward(*tape.inputs)
        finally:
            self._recording = None
        return tape

    def matmul(self, x: Floats, matrices: tuple[Tensor, ...]) -> list[Floats]:
        n_tokens, results = len(x), []
        for packed in matrices[0].derived.get(matrices[1:]) or _pack(matrices):
            check_row_length(x, packed.row_length)
            format, weights = packed.format, (packed.panels, packed.first_panels)
            rounded = x if format.quantized else self.as_activation(x, format)
            out = np.empty(n_tokens * packed.columns[-1][1], np.float32)
            if n_tokens:
                self._call(matmul_for(format), self._pool.board, *weights, rounded, out)
            for first, last, n_rows in packed.columns:
                result = out[n_tokens * first : n_tokens * last].reshape(n_tokens, last - first)
                results.append(result if n_rows == last - first else self.copy(result[:, :n_rows]))
        return results


def _pack(matrices: tuple[Tensor, ...]) -> list[Packed]:
    """Pack on first use, and keep the result with the weights, for every context to share."""
    alike = groupby(matrices, lambda matrix: (matrix.format, matrix.row_length))
    matrices[0].derived[matrices[1:]] = packs = [pack(list(group)) for _, group in alike]
    return packs
