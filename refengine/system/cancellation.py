"""Stopping another thread's work once nobody wants its result.

Python cannot stop a thread from outside. So a loop that can take long asks whether to go on.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_unwanted: ContextVar[threading.Event | None] = ContextVar("unwanted", default=None)


class Cancelled(BaseException):
    """It is no `Exception`, so that nothing on the way takes it for a fault of the input."""


def cancellable(call: Callable[[], T], unwanted: threading.Event) -> T:
    """Once the event is set, `check_cancelled` raises within the call."""
    token = _unwanted.set(unwanted)
    try:
        return call()
    finally:
        _unwanted.reset(token)


def check_cancelled() -> None:
    if (unwanted := _unwanted.get()) and unwanted.is_set():
        raise Cancelled
