"""Calling a function in a child process, whose memory, stack and CPU time are limited.

One step of a template, or of native code that compiles a schema, can fill the memory, overflow the
stack or never return. Python cannot stop such a step, but the system can stop a process. One child
serves all calls. It starts at the first, and again after one has ended it.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from refengine.errors import Error, InvalidArgument

from .forks import fork_safe_lock

MAX_MEMORY = 2**30
MAX_STACK = 2**22

_OUT_OF_MEMORY = f"it is over the limit of {MAX_MEMORY >> 20} MiB of memory"
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_lock = fork_safe_lock()
_child: "subprocess.Popen[bytes] | None" = None

T = TypeVar("T")


class Overrun(Error):
    """A call needed more than the child is allowed."""


def confined(call: Callable[[], T], seconds: float) -> T:
    """What `call` returns or raises. It is pickled, so the child imports its module."""
    try:
        request = pickle.dumps(call)
    except (pickle.PickleError, TypeError, AttributeError, RecursionError) as error:
        raise _not_data(error) from None
    with _lock:
        child, is_reusable = _running_child(), False
        assert child.stdin and child.stdout
        try:
            pickle.dump((request, seconds), child.stdin)
            child.stdin.flush()
            result, failure, is_reusable = pickle.load(child.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            causes = {
                -signal.SIGPROF: f"it is over the limit of {seconds:g} seconds of CPU time",
                -signal.SIGSEGV: f"it is over the limit of {MAX_STACK >> 20} MiB of stack",
                -signal.SIGABRT: _OUT_OF_MEMORY,  # as Rust ends when an allocation fails
            }
            status = child.wait()
            raise Overrun(causes.get(status, f"its process ended with status {status}")) from None
        finally:
            if not is_reusable:  # after Ctrl-C too, or the next call would get this one's answer
                _stop()
    if failure:
        raise failure
    return cast(T, result)


def _running_child() -> "subprocess.Popen[bytes]":
    global _child
    # After a fork it is another process's child. Popen then takes it for ended, and kills nothing.
    if _child is None or _child.poll() is not None:
        _stop()
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        try:
            _child = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C at a terminal does not reach it
            )
        except OSError as error:
            raise Error(f"cannot start {sys.executable}: {error.strerror}") from None
    return _child


@atexit.register
def _stop() -> None:
    global _child
    child, _child = _child, None
    if child:
        child.kill()
        with suppress(BrokenPipeError), child:  # which closes the pipes, and waits
            pass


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
