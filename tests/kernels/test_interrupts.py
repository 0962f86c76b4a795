"""An interrupt at every line in turn must leave the threads and the graphs fit for use."""

import itertools
import queue
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import Context
from refengine.kernels.api import kernel_set
from refengine.kernels.fast import pool
from refengine.kernels.formats import FORMATS, Tensor
from refengine.oracle.tiny import seeded

SPEC = kernel_set("spec")


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_outright():
    raise KeyboardInterrupt


def interrupted(call, line, how, within="/kernels/"):
    """Interrupt `call` at its nth line in these files. False if it has fewer lines."""
    n_lines, fired, caught = itertools.count(), [], False

    def trace(frame, event, _):
        if within not in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
            return None
        if event == "line" and next(n_lines) == line:
            fired.append(True)
            how()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        # In a generator, which ends any `except` block that the interrupt leaves unfinished.
        list(call() for _ in range(1))  # noqa: C400
    except KeyboardInterrupt:
        caught = True
    finally:
        sys.settrace(previous)
    assert caught == bool(fired)
    return caught


def wait_until_all_sleep(threads):
    deadline = time.monotonic() + 30
    while not all(worker.asleep and worker.wakeups.empty() for worker in threads._workers):
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("started", [False, True], ids=["starting", "waking"])
@pytest.mark.parametrize(("how", "within"), [(press_ctrl_c, ""), (raise_outright, "/kernels/")])
def test_waking_the_workers(monkeypatch, started, how, within):
    for line in itertools.count():
        served = queue.SimpleQueue()

        def serve(jobs, number, _, served=served):
            served.put((jobs, number, threading.current_thread()))

        monkeypatch.setattr(pool, "_serve", serve)
        threads, seen = pool.Pool(3), set()
        if started:
            threads.wake()
            wait_until_all_sleep(threads)
        was_interrupted = interrupted(threads.wake, line, how, within)

        for _ in range(2):  # each time, both workers must come back to the queue
            waiting = {1, 2}
            while waiting:
                threads.wake()
                jobs, number, thread = served.get(timeout=30)
                if jobs is threads.queue and number:
                    waiting.discard(number)
                    seen.add((number, thread))
            wait_until_all_sleep(threads)
            while not served.empty():
                served.get()
        assert len(seen) == 2  # no two threads share a number
        del threads  # here, since its finalizer would drop an interrupt
        if not was_interrupted:
            break
    assert line > 5


def test_a_context_goes_on_after_ctrl_c_in_the_pool(model):
    expected = Context(model, n_threads=1).decode(range(20))
    for line in itertools.count():
        ctx = Context(model, n_threads=3)
        if not interrupted(lambda c=ctx: c.decode(range(20)), line, press_ctrl_c, "threading.py"):
            break
        ctx.memory.clear()
        assert_same_bits(ctx.decode(range(20)), expected)
        assert all(worker.thread.is_alive() for worker in ctx.kernels.pool._workers)
    assert line > 5


def test_packing_capturing_and_replaying():
    values = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    table, stored = Tensor.of(values), seeded.stored(values, FORMATS["q4_0"]).data
    batches = [np.int32([i, i + 5]) for i in range(3)]

    def passes(ops, matrix):
        def forward(ids):
            x = ops.get_rows(table, ids)
            ops.add(x, ops.matmul(ops.copy(x), (matrix,))[0])
            return x

        return [ops.run(forward, ids).copy() for ids in batches]

    expected = np.array(passes(SPEC, Tensor(FORMATS["q4_0"], stored)))
    passes(kernel_set("fast", 1), Tensor(FORMATS["q4_0"], stored))  # so that all is compiled
    for line in itertools.count():
        ops, matrix = kernel_set("fast", 1), Tensor(FORMATS["q4_0"], stored)
        if not interrupted(lambda o=ops, m=matrix: passes(o, m), line, raise_outright):
            break
        assert ops.copy(values).flags.owndata  # not memory that a replay will overwrite
        assert_same_bits(np.array(passes(ops, matrix)), expected)
    assert line > 300
