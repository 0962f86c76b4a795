"""The kernels as the cache and the models call them: shapes checked and results allocated."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refengine.errors import InvalidArgument

from ..formats import BLOCK, F32, FORMATS, Format, Tensor
from ..jit import Bytes, Floats, Ints
from .activations import rms_norm, swiglu
from .attention import attention
from .dequantize import dequantize_rows
from .hadamard import hadamard_rows
from .matmul import matmul_float, matmul_quantized
from .quantize import quantize_rows, set_rows
from .rope import Rope, rope, rope_turns
from .shift import shift_keys


class Kernels:
    """Every array given to these methods is C-contiguous, and float32 or int32."""

    def _call(self, loop: Callable[..., Any], *arguments: Any) -> None:
        """All work passes through here, which is where `FastKernels` puts in its twins."""
        loop(*arguments)

    def run(self, forward: Callable[..., Floats], *inputs: Any) -> Floats:
        """Run a forward pass on index arrays, or tuples of them. The first has one per token.

        `forward` may reshape what it gets, but must compute with these methods alone, since
        a kernel set is free to repeat the calls without it. So a set serves one `forward`, and
        the result lasts until the next run.
        """
        return forward(*inputs)

    # --- Types

    def quantize(self, x: Floats, format: Format, *, runtime: bool) -> Tensor:
        out = Tensor.zeros(format, *x.shape)
        if x.size:
            self._call(quantize_rows, format.kind, _rows(x), _rows(out.data), runtime)
        return out

    def dequantize(self, tensor: Tensor) -> Floats:
        out = np.empty((*tensor.data.shape[:-1], tensor.row_length), np.float32)
        if out.size:
            self._call(dequantize_rows, tensor.format.kind, _rows(tensor.data), _rows(out))
        return out

    def as_activation(self, x: Floats, weights: Format) -> Floats:
        """x, rounded to the type that upstream pairs with `weights` in a dot product."""
        format = FORMATS[weights.activation]
        if format.kind == F32:
            return x
        return self.dequantize(self.quantize(x, format, runtime=True))

    def get_rows(self, table: Tensor, ids: Ints) -> Floats:
        rows = Tensor.zeros(table.format, len(ids), table.row_length)
        self._call(table.data.take, ids, 0, rows.data)
        return self.dequantize(rows)

    # --- Layers

    def matmul(self, x: Floats, matrices: tuple[Tensor, ...]) -> list[Floats]:
        """x [n_tokens, row_length] times each matrix [n_rows, row_length] -> [n_tokens, n_rows]"""
        results = []
        for matrix in matrices:
            check_row_length(x, matrix.row_length)
            format, out = matrix.format, np.empty((len(x), len(matrix.data)), np.float32)
            if format.quantized:
                quantized = self.quantize(x, FORMATS[format.activation], runtime=True)
                matmul_quantized(format.kind, _blocks(matrix), _blocks(quantized), out)
            else:
                matmul_float(format.kind, matrix.data, self.as_activation(x, format), out)
            results.append(out)
        return results

    def copy(self, x: Floats) -> Floats:
        """A contiguous copy of any view."""
        out = np.empty(x.shape, np.float32)
        self._call(np.copyto, out, x)
        return out

    def add(self, x: Floats, y: Floats) -> None:
        """x += y"""
        self._call(np.add, x, y, x)

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        check_row_length(x, len(weight))
        out = np.empty_like(x)
        self._call(rms_norm, _rows(x), weight, eps, _rows(out))
        return out

    def swiglu(self, gate: Floats, up: Floats) -> Floats:
        if gate.shape != up.shape:
            raise InvalidArgument(f"the gate is {gate.shape} and its input {up.shape}")
        out = np.empty_like(gate)
        self._call(swiglu, _rows(gate), _rows(up), _rows(out))
        return out

    def turns(self, settings: Rope, positions: Ints, gain: float | None = None) -> Floats:
        """RoPE's cosine and sine for each position and pair: [n_positions, 2, n_rot / 2]."""
        out = np.empty((len(positions), 2, settings.n_rot // 2), np.float32)
        gain = settings.gain if gain is None else gain
        self._call(rope_turns, positions, *settings.frequencies, np.float32(gain), out)
        return out

    def rope(self, x: Floats, turns: Floats, neox: bool) -> None:
        """Turn x [n_tokens, n_head, head_dim] in place."""
        if len(turns) != len(x) or 2 * turns.shape[2] > x.shape[2]:
            raise InvalidArgument(f"turns {turns.shape} do not fit heads {x.shape}")
        self._call(rope, x, turns, neox)

    def hadamard(self, x: Floats, size: int) -> Floats:
        if size == 1:
            return x
        _check_hadamard(size, x.shape[-1])
        out = self.copy(x)
        self._call(hadamard_rows, _rows(out), size)
        return out

    # --- The cache

    def set_rows(self, cache: Tensor, slots: Ints, x: Floats) -> None:
        """Write x [n_tokens, n_head, head_dim] into cache [n_head, n_cells, head_dim]."""
        if x.shape != (len(slots), len(cache.data), cache.row_length):
            raise InvalidArgument(f"rows {x.shape} do not fit the cache or {len(slots)} slots")
        self._call(set_rows, cache.format.kind, x, cache.data, slots)

    def attention(
        self, q: Floats, keys: Tensor, values: Tensor, cells: Ints, spans: Ints, scale: float
    ) -> Floats:
        """q [n_tokens, n_head, key_dim] -> [n_tokens, n_head, value_dim]"""
        n_tokens, n_head, _ = q.shape
        k, v = keys.data, values.data
        check_row_length(q, keys.row_length)
        if n_head % len(k) or k.shape[:2] != v.shape[:2] or spans.shape != (n_tokens, 2):
            raise InvalidArgument(f"queries {q.shape} do not fit the cache or the spans")
        q = self.as_activation(q, keys.format)
        out = np.empty((n_tokens, n_head, values.row_length), np.float32)
        cache = keys.format.kind, k, values.format.kind, v
        self._call(attention, q, *cache, cells, spans, scale, out)
        return out

    def shift_keys(
        self,
        keys: Tensor,
        cells: Ints,
        deltas: Ints,
        settings: Rope,
        hadamard_size: int,
        gain: float = 1.0,  # the keys got RoPE's gain when they were written
    ) -> None:
        """Move the keys in `cells` by `deltas` positions, in place."""
        head_dim = keys.row_length
        _check_hadamard(hadamard_size, head_dim)
        if len(cells) != len(deltas) or settings.n_rot > head_dim:
            raise InvalidArgument("the deltas or the RoPE settings do not fit the keys")
        distinct, turn_of = np.unique(deltas, return_inverse=True)  # usually there is one
        turns = turn_of.astype(np.int32), self.turns(settings, distinct, gain), settings.neox
        self._call(shift_keys, keys.format.kind, keys.data, head_dim, hadamard_size, cells, *turns)


def check_row_length(x: Floats, expected: int) -> None:
    if x.shape[-1] != expected:
        raise InvalidArgument(f"rows of {x.shape[-1]} values cannot meet rows of {expected}")


def _check_hadamard(size: int, row_length: int) -> None:
    if size < 1 or size & (size - 1) or row_length % size:
        raise InvalidArgument(f"no Hadamard rotation of size {size} fits rows of {row_length}")


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1], copy=False)


def _blocks(tensor: Tensor) -> Bytes:
    return tensor.data.reshape(-1, tensor.row_length // BLOCK, tensor.format.block_bytes)
