"""The types of `spec/low_bit.py`, stored again in one layout that a single tile can read.

Grid lookups, sign bits and base-3 digits are slow to unpack, so that is done once, when the
weights are packed. No type has more than 16 different quants. Each quant becomes a *code* of 1 to
4 bits: its place among them, in rising order. The I-quants then take more room than in the file.

A packed block has each d in 16 bits, a signed byte for each group's scale if the type has scales,
then the codes. A run of 32 codes of n bits fills n words, and byte j of a word serves the values
4w + j. Three bits do not divide a byte, so the third bits have the first word to themselves.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from ..formats import FORMATS, FP4_QUANTS, IQ1_S, IQ2_XS, IQ2_XXS, K_BLOCK, MXFP4, TQ1_0, Format
from ..jit import Bytes, Ints, helper, kernel
from ..spec.i_quants import grid_of, unit
from ..spec.low_bit import n_ds, unpack
from ..spec.scalar import float_to_bfloat, float_to_half
from .k_layout import field
from .lowerings import look_up
from .pool import N_THREADS, JobQueue, parallel, share
from .tiles import Tile, primitive


class Layout(NamedTuple):
    block_size: int
    group_size: int  # the values that are summed before a scale or a d is applied
    width: int  # the bits of a code
    bias: int  # `dot_bytes` is given each quant plus this, which makes the lowest 0
    scales_at: int
    codes_at: int
    n_bytes: int


def _signed(*magnitudes: int) -> list[int]:
    return sorted({sign * int(magnitude) for magnitude in magnitudes for sign in (-1, 1)})


# Types that differ only in the file are packed alike, and share a compiled kernel.
PACKED_AS = {IQ2_XXS: "iq2_s", IQ2_XS: "iq2_s", TQ1_0: "tq2_0"}

# For each type: its quants, the size of a group, and whether a group has a scale.
_TYPES = {
    "iq1_s": ([-7, 1, 9], 32, True),  # `_move_shifts_to_scales` leaves only these
    "iq1_m": (_signed(1, 7, 9), 16, True),
    "iq2_s": (_signed(8, 25, 43), 16, True),
    "iq3_xxs": (_signed(4, 12, 20, 28, 36, 44, 52, 62), 32, True),
    "iq3_s": (_signed(1, 3, 5, 7, 9, 11, 13, 15), 32, True),
    "tq2_0": ([-1, 0, 1, 2], 32, False),
    "q1_0": ([-1, 1], 32, False),
    "q2_0": ([-1, 0, 1, 2], 32, False),
    "mxfp4": (_signed(*FP4_QUANTS), 32, False),
    "nvfp4": (_signed(*FP4_QUANTS), 16, False),
}


def _layout(name: str) -> Layout:
    (quants, group_size, has_scales), format = _TYPES[name], FORMATS[name]
    size, width = format.block_size, (len(quants) - 1).bit_length()
    scales_at = 2 * n_ds.py_func(format.kind)
    codes_at = scales_at + has_scales * size // group_size
    n_bytes = codes_at + size * width // 8
    return Layout(size, group_size, width, -quants[0], scales_at, codes_at, n_bytes)


_NAMES = {FORMATS[name].kind: name for name in _TYPES} | PACKED_AS
QUANTS = {kind: _TYPES[name][0] for kind, name in _NAMES.items()}
LAYOUTS = {kind: _layout(name) for kind, name in _NAMES.items()}


@primitive
def layout_of(_: Any, kind: Any) -> Any:
    """LAYOUTS[kind] as a constant, so that a tile's loops unroll and its branches vanish."""
    layout = LAYOUTS[kind.literal_value]
    result = numba.typeof(layout)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_constant_generic(builder, result, layout)

    return result(kind), generate


@primitive
def biased_quants(_: Any, codes: Any, kind: Any) -> Any:
    """Replace each byte, a code, by its quant plus the bias."""
    quants = QUANTS[kind.literal_value]
    result, generate = look_up([quant - quants[0] for quant in quants], codes)
    return result(codes, kind), generate


@helper
def codes(layout: Layout, panel: Bytes, b: int, run: int, w: int) -> Tile:
    """The codes of values 4w to 4w + 3 in a run of 32, a byte each."""
    width = layout.width
    at = layout.codes_at + 4 * width * run
    if width == 3:
        third = field(panel, b, at, w, 1)
        return third << 2 | field(panel, b, at + 4 + 4 * (w >> 2), 2 * w & 7, 3)
    return field(panel, b, at + 4 * (w * width >> 3), w * width & 7, (1 << width) - 1)


def recode(queue: JobQueue, format: Format, rows: Bytes) -> Bytes:
    """rows [n_rows, row_bytes] -> the same rows, with each block in its packed layout"""
    layout, quants = LAYOUTS[format.kind], np.array(QUANTS[format.kind])
    code_of = np.zeros(256, np.uint8)  # indexed by a quant's low byte
    code_of[quants & 255] = range(len(quants))
    blocks = rows.reshape(-1, format.block_bytes)
    out = np.empty((len(blocks), layout.n_bytes), np.uint8)
    _recode(queue, format.kind, layout, grid_of(format), code_of, blocks, out)
    out.flags.writeable = False  # as `pack` makes all rows, so that one compilation serves them
    return out.reshape(len(rows), -1)


@kernel
def _recode(
    queue: JobQueue, kind: int, layout: Layout, grid: Ints, code_of: Bytes, old: Bytes, new: Bytes
) -> None:
    n_tasks = min(len(old), queue[N_THREADS])
    scratch = np.empty((n_tasks, 4, K_BLOCK), np.int32)
    parallel(queue, n_tasks, _recode_task, n_tasks, kind, layout, grid, code_of, old, new, scratch)


@helper
def _recode_task(
    _: int,
    index: int,
    n_tasks: int,
    kind: int,
    layout: Layout,
    grid: Ints,
    code_of: Bytes,
    old: Bytes,
    new: Bytes,
    scratch: Ints,
) -> None:
    ds, scales, quants = scratch[index, 0].view(np.float32), scratch[index, 1], scratch[index, 2]
    scales, quants = scales[: layout.block_size // 16], quants[: layout.block_size]
    for b in range(*share(len(old), n_tasks, index)):
        unpack(kind, grid, old[b], ds, scales, quants)
        if kind == IQ1_S:
            _move_shifts_to_scales(scales, quants)
        halves = new[b, : layout.scales_at].view(np.uint16)
        for i in range(len(halves)):  # both are exact; MXFP4's d needs the wider exponent
            halves[i] = (
                float_to_bfloat(ds[i]) if kind == MXFP4 else float_to_half(ds[i] / unit(kind))
            )
        for group in range(layout.codes_at - layout.scales_at):
            new[b, layout.scales_at + group] = scales[group * layout.group_size // 16]
        _put_codes(layout.width, code_of, quants, new[b, layout.codes_at :].view(np.uint32))


@helper
def _move_shifts_to_scales(scales: Ints, quants: Ints) -> None:
    """Negate both the quants and the scale of each group that is shifted down, to save a bit."""
    for group in range(len(scales)):
        sign = 2 - (quants[16 * group] & 3)  # a quant is a multiple of 8, plus or minus 1
        scales[group] *= sign
        for i in range(16):
            quants[16 * group + i] *= sign


@helper
def _put_codes(width: int, code_of: Bytes, quants: Ints, words: Ints) -> None:
    for i in range(len(words)):
        words[i] = 0
    for run in range(len(quants) // 32):
        for w in range(8):
            at, four = width * run, 0
            for j in range(4):
                four |= code_of[quants[32 * run + 4 * w + j] & 255] << 8 * j
            if width == 3:
                words[at] |= (four >> 2 & 0x01010101) << w
                words[at + 1 + (w >> 2)] |= (four & 0x03030303) << (2 * w & 7)
            else:
                words[at + (w * width >> 3)] |= four << (w * width & 7)
