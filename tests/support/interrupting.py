"""Stopping a call at each point in turn, as SQLite's tests do with failed writes."""

import signal
import sys
from itertools import count
from pathlib import Path

import refengine

_SOURCE = str(Path(refengine.__file__).parent)
_FINALIZED = "<genexpr>", "close"  # Python ignores what these raise when they are collected


def _raise():
    raise KeyboardInterrupt


def ctrl_c():
    """As a real Ctrl-C, which a program can hold back."""
    signal.getsignal(signal.SIGINT)(signal.SIGINT, None)


def stopped_at(point, call, how=_raise, most_visits=3):
    """Run `call`, and interrupt it at the `point`th line or return of our source.

    A line in a loop counts only for its first few visits. Returns whether the point was reached.
    """
    points, visits, reached = count(), {}, []

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(_SOURCE) or "/kernels/" in file or file.endswith("interrupts.py"):
            return None
        if event in ("line", "return") and frame.f_code.co_name not in _FINALIZED:
            place = frame.f_code, frame.f_lineno, event
            visits[place] = visits.get(place, 0) + 1
            if visits[place] <= most_visits and next(points) == point:
                reached.append(place)
                how()
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert not reached, f"an interruption was lost at {reached[0]}"
    return False
