"""The children that run templates and compile schemas."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from refengine.system import confinement
from refengine.system.cancellation import Cancelled, cancellable
from refengine.system.confinement import Overrun, confined, keep_ready

CRASH = partial(signal.raise_signal, signal.SIGSEGV)


@pytest.fixture(autouse=True)
def pool():
    """The module's own, which forks know of, with no children before or after."""

    def empty():
        confinement._pool.end()
        confinement._pool._has_ended = False

    empty()
    yield confinement._pool
    empty()


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def exists(pid):
    return Path(f"/proc/{pid}").exists()


def slow(folder):
    """A call that names a file after its process, and lasts until that file is removed."""
    program = f"""import os, time
open(name := {str(folder)!r} + f'/{{os.getpid()}}', 'w').close()
while os.path.exists(name): time.sleep(0.01)"""
    return partial(exec, program, {})


def in_thread(threads, call):
    unwanted = threading.Event()
    return threads.submit(cancellable, partial(confined, call, 60), unwanted), unwanted


def test_a_child_is_kept_until_a_call_ends_it():
    first = confined(os.getpid, 1)
    assert confined(os.getpid, 1) == first != os.getpid()
    with pytest.raises(Overrun, match="stack"):
        confined(CRASH, 1)
    assert confined(os.getpid, 1) != first


def test_a_child_that_was_killed_while_idle_fails_no_call():
    os.kill(first := confined(os.getpid, 1), signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert confined(os.getpid, 1) != first


def test_an_interrupted_call_leaves_no_answer_for_the_next():
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            confined(partial(time.sleep, 60), 1)
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert confined(partial(abs, -3), 1) == 3


def test_a_slow_call_holds_up_neither_a_quick_one_nor_a_fork_and_can_be_cancelled(tmp_path):
    with ThreadPoolExecutor() as threads:
        call, unwanted = in_thread(threads, slow(tmp_path))
        busy = int(until(lambda: list(tmp_path.iterdir()))[0].name)
        try:
            assert (ours := confined(os.getpid, 1)) != busy
            if not (fork := os.fork()):
                try:
                    is_its_own = confined(os.getppid, 1) == os.getpid()
                    confinement._pool.end()
                    os._exit(not is_its_own)
                finally:
                    os._exit(1)
            assert os.waitpid(fork, 0)[1] == 0 and confined(os.getpid, 1) == ours
            assert not call.done()
        finally:
            unwanted.set()
        assert isinstance(call.exception(), Cancelled) and not exists(busy)


def test_callers_beyond_the_limit_wait_and_can_leave(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(confinement, "MAX_CHILDREN", 1)
    with ThreadPoolExecutor(4) as threads:
        in_thread(threads, slow(tmp_path))
        busy = until(lambda: list(tmp_path.iterdir()))[0].name
        try:
            (leaving, unwanted), (staying, _) = (in_thread(threads, os.getpid) for _ in range(2))
            until(lambda: len(pool._callers) == 2)
            unwanted.set()
            assert isinstance(leaving.exception(), Cancelled) and not staying.done()
        finally:
            (tmp_path / busy).unlink()
        assert staying.result() == int(busy)
        assert list(threads.map(lambda n: confined(partial(abs, -n), 1), range(99))) == [*range(99)]


def test_children_that_are_kept_ready_take_turns_and_are_replaced(pool):
    keep_ready(2)
    pids = [confined(os.getpid, 1) for _ in range(4)]
    assert pids[0] != pids[1] and pids[:2] == pids[2:]
    with pytest.raises(Overrun):
        confined(CRASH, 1)
    assert len({child.process.pid for child in pool._idle} - {pids[0]}) == 2
    for _ in range(2):
        assert confined(partial(eval, "'jinja2' in __import__('sys').modules", {}), 1)


def test_children_end_with_the_program_though_daemon_threads_are_in_calls(tmp_path):
    program = """if True:
        import atexit, functools, os, sys, threading, time
        atexit.register(time.sleep, 0.2)  # in which the threads see what has happened
        from refengine.system import confinement
        confinement.MAX_CHILDREN = 1
        confinement.keep_ready(1)
        call = functools.partial(exec, sys.argv[1], {})
        for _ in range(2):
            threading.Thread(target=confinement.confined, args=(call, 60), daemon=True).start()
        while not os.listdir(sys.argv[2]):
            time.sleep(0.01)
    """
    command = [sys.executable, "-c", program, slow(tmp_path).args[0], tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (pid,) = (file.name for file in tmp_path.iterdir())
    assert (done.returncode, done.stderr) == (0, "") and not exists(pid)
