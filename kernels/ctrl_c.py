"""Letting Ctrl-C stop a compilation.

Python raises KeyboardInterrupt wherever it happens to be. In LLVM's callbacks and in finalizers
that is printed and dropped, and elsewhere it can leave Numba half set up. So the signal is held
back, and handled just before the compiler's next pass.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from numba.core import event


@contextmanager
def ctrl_c_between_passes() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not _is_main_thread() or not callable(handler):
        yield  # Python would not raise KeyboardInterrupt here anyway
        return
    held = _HeldSignal(handler)
    try:
        signal.signal(signal.SIGINT, held.hold)
        with event.install_listener("numba:run_pass", held):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        held.handle()


class _HeldSignal(event.Listener):
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._handler, self._arrived = handler, False

    def hold(self, *_: Any) -> None:
        self._arrived = True

    def handle(self) -> None:
        if self._arrived and _is_main_thread():  # we hear of other threads' passes too
            self._arrived = False
            self._handler(signal.SIGINT, None)

    def on_start(self, _: Any) -> None:
        self.handle()

    def on_end(self, _: Any) -> None:
        pass


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
