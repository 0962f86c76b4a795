"""Copying between strided 4-D views, with the meaning of ggml's `cpy`.

Both views are read in row-major order, so their shapes may differ if their sizes agree.
Between two views of one type, whole blocks move and nothing is requantized.
"""

import math
import operator
from dataclasses import dataclass

import numpy as np

from refengine.errors import InvalidArgument

from ..formats import FORMATS, Format, format_named
from ..jit import Bytes, Ints, helper, kernel
from .dequantize import dequantize_rows
from .quantize import quantize_rows


@dataclass(frozen=True)
class View:
    """A window on a flat byte buffer. Axes are in NumPy's order: ggml's `ne` and `nb` reversed."""

    buffer: Bytes
    type: str
    shape: tuple[int, ...]  # in values; up to four axes
    strides: tuple[int, ...] | None = None  # in bytes, the last from block to block; None: packed
    offset: int = 0  # in bytes


def copy(source: View, target: View) -> None:
    """Copy `source` into `target`: a type to itself, or F32 to or from any type."""
    source_format, target_format = format_named(source.type), format_named(target.type)
    if source_format is not target_format and FORMATS["f32"] not in (source_format, target_format):
        raise InvalidArgument(
            f"cannot copy {source_format.name} to {target_format.name}: go through f32"
        )
    read, write = _Walk.of(source, "source"), _Walk.of(target, "target")
    n_values = math.prod(source.shape)
    if n_values != math.prod(target.shape):
        raise InvalidArgument(
            f"the source has {n_values} values and the target {math.prod(target.shape)}"
        )
    if not target.buffer.flags.writeable:
        raise InvalidArgument("the target is read-only")
    if n_values == 0:
        return

    if source_format is not target_format:
        read = _convert(read, source_format, target_format, n_values)
    elif np.may_share_memory(read.span, write.span):
        read = _gather(read)  # or early writes could reach what is still to be read
    _move(read, write)


@dataclass(frozen=True)
class _Walk:
    """A view reduced to runs of adjacent bytes."""

    span: Bytes  # from the view's first byte to its last
    run: int  # bytes in a run
    counts: tuple[int, ...]  # runs along each axis, outermost first
    strides: tuple[int, ...]

    @property
    def n_bytes(self) -> int:
        return self.run * math.prod(self.counts)

    @classmethod
    def packed(cls, array: np.ndarray) -> "_Walk":
        return cls(array.reshape(-1).view(np.uint8), array.nbytes, (), ())

    @classmethod
    def of(cls, view: View, side: str) -> "_Walk":
        """Check a view thoroughly, since the compiled loop checks nothing."""
        format, buffer = format_named(view.type), view.buffer
        if not (
            isinstance(buffer, np.ndarray)
            and (buffer.dtype, buffer.ndim, buffer.flags.c_contiguous) == (np.uint8, 1, True)
        ):
            raise InvalidArgument(f"the {side}'s buffer must be a flat, contiguous uint8 array")
        counts = [operator.index(n) for n in view.shape]
        if not 1 <= len(counts) <= 4 or min(counts) < 0:
            raise InvalidArgument(f"the {side} needs 1 to 4 sizes, none negative: {view.shape}")
        counts[-1] = format.row_bytes(counts[-1]) // format.block_bytes

        if view.strides is None:
            strides = [format.block_bytes * math.prod(counts[i + 1 :]) for i in range(len(counts))]
        else:
            strides = [operator.index(stride) for stride in view.strides]
        if len(strides) != len(counts) or min(*strides, view.offset) < 0:
            raise InvalidArgument(f"the {side} needs a stride for each axis, and none negative")
        if any(n_bytes % format.block_bytes for n_bytes in (*strides, view.offset)):
            raise InvalidArgument(
                f"the {side}'s offset {view.offset} or strides {tuple(strides)} cut a "
                f"{format.name} block of {format.block_bytes} bytes"
            )

        axes = [(n, stride) for n, stride in zip(counts, strides, strict=True) if n != 1]
        end = view.offset + sum((n - 1) * stride for n, stride in axes) + format.block_bytes
        if 0 not in counts and end > len(buffer):
            raise InvalidArgument(f"the {side} ends at byte {end} of a buffer of {len(buffer)}")
        run = format.block_bytes
        while axes and axes[-1][1] == run:  # no gap along this axis: it joins the run
            run *= axes.pop()[0]
        outer_counts, outer_strides = zip(*axes, strict=True) if axes else ((), ())
        return cls(buffer[view.offset : end], run, outer_counts, outer_strides)


def _convert(read: _Walk, source: Format, target: Format, n_values: int) -> _Walk:
    data = _gather(read).span.reshape(1, -1)
    if target.name == "f32":
        values = np.empty((1, n_values), np.float32)
        dequantize_rows(source.kind, data, values)
        return _Walk.packed(values)
    blocks = np.empty((1, target.row_bytes(n_values)), np.uint8)
    quantize_rows(target.kind, data.view(np.float32), blocks, True)
    return _Walk.packed(blocks)


def _gather(read: _Walk) -> _Walk:
    packed = _Walk.packed(np.empty(read.n_bytes, np.uint8))
    _move(read, packed)
    return packed


def _move(read: _Walk, write: _Walk) -> None:
    if not read.counts and not write.counts:
        np.copyto(write.span, read.span)  # both contiguous: one plain memory copy
        return
    piece = math.gcd(read.run, write.run)  # the most that is contiguous on both sides

    def axes(walk: _Walk) -> Ints:
        return np.array([(*walk.counts, walk.run // piece), (*walk.strides, piece)], np.int64)

    _move_pieces(read.span, axes(read), write.span, axes(write), piece, read.n_bytes // piece)


@kernel
def _move_pieces(
    source: Bytes, source_axes: Ints, target: Bytes, target_axes: Ints, piece: int, n_pieces: int
) -> None:
    for n in range(n_pieces):
        read, write = source[_offset(source_axes, n) :], target[_offset(target_axes, n) :]
        for i in range(piece):
            write[i] = read[i]


@helper
def _offset(axes: Ints, n: int) -> int:
    """Where piece n starts, counting in row-major order. axes is [counts, strides]."""
    offset = 0
    for axis in range(axes.shape[1] - 1, -1, -1):
        n, index = divmod(n, axes[0, axis])
        offset += index * axes[1, axis]
    return offset
