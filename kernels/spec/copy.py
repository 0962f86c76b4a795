"""Copying between strided 4-D views, with the meaning of ggml's `cpy`.

Both views are read in row-major order, so their shapes may differ if their sizes agree.
Between two views of one type, whole blocks move and nothing is requantized.
"""

import math
import operator
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from refengine.errors import InvalidArgument

from ..formats import FORMATS, Format, Tensor, format_named
from ..jit import Bytes, Ints, helper, kernel
from .kernel_set import Kernels


@dataclass(frozen=True)
class View:
    """A tensor in a flat byte buffer. Axes are in NumPy's order: ggml's `ne` and `nb` reversed."""

    buffer: Bytes
    type: str
    shape: tuple[int, ...]  # in values; up to four axes
    strides: tuple[int, ...] | None = None  # in bytes, the last from block to block; None: packed
    offset: int = 0  # in bytes


def copy(source: View, target: View, simd: Callable[..., None] | None = None) -> None:
    """`simd`, if given, is called in place of `move_pieces`."""
    source, target = _checked(source, "source"), _checked(target, "target")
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
    if n_values >= 2**60:  # strides of 0 allow this, and the compiled loop counts in 64 bits
        raise InvalidArgument(f"the source's shape {source.shape} has too many values")
    if n_values == 0:
        return

    if source_format is not target_format:
        read = _convert(read, source_format, target_format)
    elif np.may_share_memory(read.span, write.span):
        read = _gather(read)  # copy it first, or writing could change bytes not yet read
    _move(read, write, simd or move_pieces)


def _checked(view: View, side: str) -> View:
    """The same view in Python's integers. NumPy's would wrap around in the bounds checks."""
    if not isinstance(view, View):
        raise InvalidArgument(f"the {side} must be a View, not {type(view).__name__}")

    def integers(values: Any, field: str, expected: str) -> tuple[int, ...]:
        try:
            return tuple(map(operator.index, values))
        except TypeError:
            found = reprlib.repr(getattr(view, field))
            raise InvalidArgument(f"the {side}'s {field} must be {expected}, not {found}") from None

    shape = integers(view.shape, "shape", "a tuple of integers")
    strides = None if view.strides is None else integers(view.strides, "strides", "integers")
    (offset,) = integers([view.offset], "offset", "an integer")
    return View(view.buffer, view.type, shape, strides, offset)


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
        counts = list(view.shape)
        if not 1 <= len(counts) <= 4 or min(counts) < 0:
            raise InvalidArgument(f"the {side} needs 1 to 4 sizes, none negative: {view.shape}")
        counts[-1] = format.row_bytes(counts[-1]) // format.block_bytes

        if view.strides is None:
            strides = [format.block_bytes * math.prod(counts[i + 1 :]) for i in range(len(counts))]
        else:
            strides = list(view.strides)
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


def _convert(read: _Walk, source: Format, target: Format) -> _Walk:
    data = _gather(read).span
    if target.name == "f32":
        return _Walk.packed(Kernels().dequantize(Tensor(source, data)))
    return _Walk.packed(Kernels().quantize(data.view(np.float32), target, runtime=True).data)


def _gather(read: _Walk) -> _Walk:
    packed = _Walk.packed(np.empty(read.n_bytes, np.uint8))
    _move(read, packed, move_pieces)
    return packed


def _move(read: _Walk, write: _Walk, loop: Callable[..., None]) -> None:
    if not read.counts and not write.counts:
        np.copyto(write.span, read.span)  # both contiguous: one plain memory copy
        return
    piece = math.gcd(read.run, write.run)  # the most that is contiguous on both sides

    def axes(walk: _Walk) -> Ints:
        counts, strides = (*walk.counts, walk.run // piece), (*walk.strides, piece)
        return np.array([*zip(counts, strides, strict=True)][::-1], np.int64)

    loop(read.span, axes(read), write.span, axes(write), piece, read.n_bytes // piece)


@kernel
def move_pieces(
    source: Bytes, source_axes: Ints, target: Bytes, target_axes: Ints, piece: int, n_pieces: int
) -> None:
    """The axes are rows of (count, stride), innermost first."""
    read_index, write_index = np.zeros(5, np.int64), np.zeros(5, np.int64)
    read = write = 0
    for _ in range(n_pieces):
        copy_bytes(target[write:], source[read:], piece)
        read += advance(source_axes, read_index)
        write += advance(target_axes, write_index)


@helper
def advance(axes: Ints, index: Ints) -> int:
    """Step `index` on as an odometer does, and return how many bytes that moves."""
    moved = 0
    for axis in range(len(axes)):
        count, stride = axes[axis, 0], axes[axis, 1]
        if index[axis] + 1 < count:
            index[axis] += 1
            return int(moved + stride)
        index[axis] = 0
        moved -= (count - 1) * stride
    return moved


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, n: Any) -> Any:
    """C's memcpy, from the start of one array to the start of another."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = zip((target, source), values, strict=False)
        starts = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        cgutils.raw_memcpy(builder, *starts, values[2], 1)

    return types.void(target, source, types.int64), generate
