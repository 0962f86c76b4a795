"""Calling a function in a child process, whose memory, stack and CPU time are limited.

One step of a template, or of native code that compiles a schema, can fill the memory, overflow the
stack or never return. Python cannot stop such a step, but the system can stop a process. A child
serves one call after another. If all are busy another starts, so no call waits for a slow one.
"""

import atexit
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from refengine.errors import Error, InvalidArgument

from .cancellation import check_cancelled
from .forks import fork_safe_lock
from .interrupts import interruptible, uninterrupted

MAX_CHILDREN = 8
MAX_MEMORY = 2**30
MAX_STACK = 2**22

_OUT_OF_MEMORY = f"it is over the limit of {MAX_MEMORY >> 20} MiB of memory"
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import {}; " + f"{__name__}.serve()"
_POLL_SECONDS = 0.02  # how often a caller that waits asks whether it has been cancelled

T = TypeVar("T")


class Overrun(Error):
    """A call needed more than the child is allowed."""


def confined(call: Callable[[], T], seconds: float) -> T:
    """What `call` returns or raises. It is pickled, so the child imports its module."""
    try:
        request = pickle.dumps(call)
    except (pickle.PickleError, TypeError, AttributeError, RecursionError) as error:
        raise _not_data(error) from None
    with uninterrupted():
        child, is_reusable = _pool.take(), False
        try:
            with interruptible():
                result, failure, is_reusable = child.answer(request, seconds)
        finally:  # a child that was left halfway would give this call's answer to the next
            _pool.give_back(child, is_reusable)
    if failure:
        raise failure
    return cast(T, result)


def keep_ready(n: int) -> None:
    """Start n children now, with Jinja imported, and replace any that a call ends."""
    with uninterrupted():
        _pool.keep_ready(min(n, MAX_CHILDREN))


class _Child:
    def __init__(self, *modules: str) -> None:
        program = _PROGRAM.format(", ".join([__name__, *modules]))
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C at a terminal does not reach it
            )
        except OSError as error:
            raise Error(f"cannot start {sys.executable}: {error.strerror}") from None
        self._requests: Any = self.process.stdin
        self._answers: Any = self.process.stdout

    def answer(self, request: bytes, seconds: float) -> Any:
        """The result, the exception, and whether it can take another call."""
        answers = select.poll()
        answers.register(self._answers, select.POLLIN)
        try:
            pickle.dump((request, seconds), self._requests)
            self._requests.flush()
            while not answers.poll(1000 * _POLL_SECONDS):
                check_cancelled()
            return pickle.load(self._answers)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            causes = {
                -signal.SIGPROF: f"it is over the limit of {seconds:g} seconds of CPU time",
                -signal.SIGSEGV: f"it is over the limit of {MAX_STACK >> 20} MiB of stack",
                -signal.SIGABRT: _OUT_OF_MEMORY,  # as Rust ends when an allocation fails
            }
            status = self.process.wait()
            raise Overrun(causes.get(status, f"its process ended with status {status}")) from None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        """Close the pipes, and do not send what is left of a request."""
        self._requests.raw.close()
        self._answers.raw.close()


class _Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition(fork_safe_lock())
        self._children: set[_Child] = set()
        self._idle: deque[_Child] = deque()  # in rotation, so that each has compiled what is in use
        self._callers: deque[object] = deque()  # in the order of their coming
        self._n_ready, self._has_ended = 0, False

    def take(self) -> _Child:
        with self._changed:
            self._callers.append(caller := object())
            try:
                while True:
                    check_cancelled()
                    self._end_if_daemon()
                    if self._callers[0] is caller and (child := self._free_child()):
                        return child
                    with interruptible():
                        self._changed.wait(_POLL_SECONDS)
            finally:
                self._callers.remove(caller)
                self._changed.notify_all()

    def _free_child(self) -> _Child | None:
        while self._idle:
            if (child := self._idle.popleft()).process.poll() is None:
                return child
            self._drop(child)
        return self._started() if len(self._children) < MAX_CHILDREN else None

    def give_back(self, child: _Child, is_reusable: bool) -> None:
        if not is_reusable:
            child.kill()
        with self._changed:
            if is_reusable:
                self._idle.append(child)
            else:
                self._drop(child)
            with suppress(Error):  # whoever next needs a child is told why none starts
                self.keep_ready(self._n_ready)
            self._changed.notify_all()
            self._end_if_daemon()

    def keep_ready(self, n: int) -> None:
        with self._changed:
            self._n_ready = n
            while len(self._children) < n:
                self._idle.append(self._started())

    def _started(self) -> _Child:
        self._children.add(child := _Child("jinja2.sandbox") if self._n_ready else _Child())
        return child

    def _drop(self, child: _Child) -> None:
        self._children.remove(child)
        child.close()

    def end(self) -> None:
        with self._changed:
            self._n_ready, self._has_ended = 0, True
            for child in self._children:
                child.kill()
            while self._idle:  # the others' pipes are in use
                self._drop(self._idle.pop())

    def _end_if_daemon(self) -> None:
        """Daemon threads go on while Python exits. A child that one started then would be left."""
        if self._has_ended and threading.current_thread().daemon:
            raise SystemExit  # which ends a thread without a word

    def forget(self) -> None:
        """After a fork, the children and the callers are the parent's."""
        for child in list(self._children):
            child.process.poll()  # Popen then takes it for ended, and does not warn of it
            self._drop(child)
        self._idle.clear()
        self._callers.clear()
        self._n_ready = 0


_pool = _Pool()
atexit.register(_pool.end)
os.register_at_fork(after_in_child=_pool.forget)


def serve() -> None:
    """The child's loop. It ends when the parent closes the pipe."""
    limits = {resource.RLIMIT_AS: MAX_MEMORY, resource.RLIMIT_STACK: MAX_STACK}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        with suppress(ValueError):  # the user's own limit is lower still
            resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which is to end the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    while True:
        try:
            request, seconds = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        result, failure = _outcome(request, seconds)
        # What one call leaves in a cache must not make a later one run out of memory.
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        pickle.dump((result, failure, size < MAX_MEMORY // 4), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _outcome(request: bytes, seconds: float) -> tuple[Any, Exception | None]:
    try:
        call = pickle.loads(request)
    except Exception as error:  # such as an object of a class that only the parent has
        return None, _not_data(error)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return call(), None
    except MemoryError:
        return None, Overrun(_OUT_OF_MEMORY)
    except Exception as error:
        return None, error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _not_data(error: Exception) -> InvalidArgument:
    return InvalidArgument(f"expected plain data, such as text, numbers, lists and dicts: {error}")
