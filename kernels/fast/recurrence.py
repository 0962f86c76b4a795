"""The loops of `spec/recurrence.py` on threads. Each task takes a strip of channels."""

from ..jit import Floats, Ints, helper, kernel
from ..spec import recurrence
from ..spec.bounds import check_rows
from .pool import JobQueue, parallel

_STRIP = (
    256  # channels: so few that their state stays in the CPU's cache from one token to the next
)


@kernel
def convolve(
    queue: JobQueue,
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
    parallel(queue, -((start - stop) // _STRIP), _convolve, start, stop, operands)


@helper
def _convolve(_: int, i: int, start: int, stop: int, operands: tuple) -> None:
    recurrence.convolve(start + i * _STRIP, min(start + (i + 1) * _STRIP, stop), *operands)


@kernel
def scan(
    queue: JobQueue,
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
    parallel(queue, -((start - stop) // _STRIP), _scan, start, stop, operands)


@helper
def _scan(_: int, i: int, start: int, stop: int, operands: tuple) -> None:
    recurrence.scan(start + i * _STRIP, min(start + (i + 1) * _STRIP, stop), *operands)
