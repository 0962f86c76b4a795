"""When two results of a kernel count as the same."""

from functools import partial

import numpy as np

from refengine.kernels import View, copy, dequantize, quantize
from refengine.kernels.formats import format_named
from refengine.kernels.jit import Bytes, Floats
from refengine.oracle.engines import our_kernels
from refengine.oracle.formats import kernel_cases as cases
from refengine.oracle.formats.arithmetic import UPSTREAM, Arithmetic
from refengine.oracle.formats.protocol import from_base64

from .bounds import kernel_bound, with_need
from .results import Result
from .verdicts import float_difference, nmse

_NUDGE = 2.0**-20  # of a block's largest value: a few roundings of float32


def kernel_result(name: str, case: cases.Case, found: Bytes, arithmetic: Arithmetic) -> Result:
    status, detail = kernel_difference(case, found, arithmetic)
    expected = from_base64(case.expect or "")
    if kernel_bound(case) is None or len(found) != len(expected):
        return Result(name, status, detail)
    error = nmse(found.view("<f4"), expected.view("<f4"))
    if status == "failed":
        return Result(name, status, detail, error=error)
    return Result(name, status, with_need(detail, error, partial(kernel_bound, case)))


def kernel_difference(
    case: cases.Case, found: Bytes, arithmetic: Arithmetic = UPSTREAM
) -> tuple[str, str]:
    """A status, and what differs."""
    expected = from_base64(case.expect or "")
    if len(found) != len(expected):
        return "failed", f"the result has {len(found)} bytes, expected {len(expected)}"
    if np.array_equal(found, expected):
        return "passed", ""
    i = int(np.flatnonzero(found != expected)[0])
    first = f"byte {i} is {found[i]:#04x}, expected {expected[i]:#04x}"
    if (bound := kernel_bound(case, arithmetic)) is None:
        if n_ties := _count_ties(case, found, expected):
            return "tie", f"{n_ties} values on a rounding tie went the other way; {first}"
        return "failed", first
    if difference := float_difference(found.view("<f4"), expected.view("<f4"), bound):
        return "failed", f"the result is {difference}"
    if isinstance(case, cases.Matmul) and case.repacked:
        return "layout", f"it sums in another order; {first}"
    return "passed", ""


def _count_ties(case: cases.Case, found: Bytes, expected: Bytes) -> int:
    """0 unless every difference is a value that the slightest nudge would round so too."""
    if isinstance(case, cases.Quantize):
        x, type, runtime = case.x.floats(), case.type, case.runtime
    elif isinstance(case, cases.Copy) and case.source.type == "f32":
        x, type, runtime = np.empty(np.prod(case.source.shape), np.float32), case.target.type, True
        source = our_kernels.view(case.source.values().view(np.uint8), case.source)
        copy(source, View(x.view(np.uint8), "f32", x.shape))
        n_changed = np.count_nonzero(found != expected)
        found, expected = _written(found, case.target), _written(expected, case.target)
        if np.count_nonzero(found != expected) != n_changed:  # it wrote outside the view
            return 0
    else:
        return 0
    if not (format := format_named(type)).quantized:  # IEEE 754 leaves no choice
        return 0

    values, usual = dequantize(found, type), dequantize(expected, type)
    explained = same = values.view("u4") == usual.view("u4")
    for nudged in _nudged(x.reshape(-1, format.block_size)):
        explained = explained | (
            values == dequantize(quantize(nudged, type, runtime=runtime), type).ravel()
        )
    blocks_differ = (found != expected).reshape(-1, format.block_bytes).any(axis=1)
    values_differ = ~same.reshape(-1, format.block_size).all(axis=1)
    return int((~same).sum()) if explained.all() and (blocks_differ == values_differ).all() else 0


def _nudged(blocks: Floats) -> list[Floats]:
    """Up and down, but for the values that set a block's scale."""
    low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    largest = np.maximum(-low, high)
    nudge = np.where((low < blocks) & (blocks < high), largest * np.float32(_NUDGE), np.float32(0))
    return [blocks + nudge, blocks - nudge]


def _written(buffer: Bytes, view: cases.BufferView) -> Bytes:
    size = int(np.prod(view.shape))
    out = np.empty(format_named(view.type).row_bytes(size), np.uint8)
    copy(our_kernels.view(buffer, view), View(out, view.type, (size,)))
    return out
