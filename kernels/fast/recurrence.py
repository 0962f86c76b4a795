"""The twins of `spec/recurrence.py`: the definitions themselves, a strip of channels to a task."""

from ..jit import Floats, Ints, helper, kernel
from ..spec import recurrence
from ..spec.bounds import check_rows
from .pool import Board, parallel

_STRIP = 256  # its state stays in the CPU's cache from one token to the next


@kernel
def convolve(
    board: Board,
    start: int,
    stop: int,
    x: Floats,
    taps: Floats,
    states: Floats,
    sources: Ints,
    targets: Ints,
    out: Floats,
) -> None:
    check_rows(sources, targets, states)  # here too, because a task cannot raise
    operands = x, taps, states, sources, targets, out
    parallel(board, -((start - stop) // _STRIP), _convolve, start, stop, operands)


@helper
def _convolve(_: int, i: int, start: int, stop: int, operands: tuple) -> None:
    recurrence.convolve(start + i * _STRIP, min(start + (i + 1) * _STRIP, stop), *operands)


@kernel
def scan(
    board: Board,
    start: int,
    stop: int,
    x: Floats,
    dt: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    states: Floats,
    sources: Ints,
    targets: Ints,
    out: Floats,
) -> None:
    check_rows(sources, targets, states)
    operands = x, dt, a, b, c, states, sources, targets, out
    parallel(board, -((start - stop) // _STRIP), _scan, start, stop, operands)


@helper
def _scan(_: int, i: int, start: int, stop: int, operands: tuple) -> None:
    recurrence.scan(start + i * _STRIP, min(start + (i + 1) * _STRIP, stop), *operands)
