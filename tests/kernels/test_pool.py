import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import Context, Error
from refengine.kernels.fast.pool import Pool, parallel
from refengine.kernels.jit import helper


def talk(ctx):
    ctx.memory.clear()
    ctx.decode(range(40))
    return [ctx.decode([token]) for token in range(30)][-1]


def test_contexts_in_several_threads_share_a_model(model):
    expected = talk(Context(model, n_threads=1))
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(talk, [Context(model, n_threads=2) for _ in range(8)]):
            assert_same_bits(found, expected)


def test_a_forked_child_goes_on_with_its_parents_context(model):
    ctx, fork = Context(model, n_threads=2), multiprocessing.get_context("fork")
    expected, (ours, theirs) = talk(ctx), fork.Pipe()
    child = fork.Process(target=lambda: theirs.send(talk(ctx)), daemon=True)
    child.start()
    assert ours.poll(60)
    assert_same_bits(ours.recv(), expected)
    child.join()


def test_workers_end_with_their_context(model):
    before = set(threading.enumerate())
    ctx = Context(model, n_threads=3)
    talk(ctx)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    del ctx
    assert not any(worker.is_alive() for worker in workers)


def test_no_more_threads(model, monkeypatch):
    expected, ctx = talk(Context(model, n_threads=1)), Context(model, n_threads=3)
    start = threading.Thread.start

    def start_only_one(thread):
        if thread.name != "refengine-1":
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as limited, pytest.raises(Error, match="n_threads is 3"):
        limited.setattr(threading.Thread, "start", start_only_one)
        ctx.decode([1])
    assert ctx.memory.seq_pos_max(0) == -1
    assert_same_bits(talk(ctx), expected)


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_each_task_runs_once_however_few_there_are(n_threads):
    pool = Pool(n_threads)
    for n_tasks in [*range(12), 1000] * 50:
        pool.wake()
        counts = np.zeros(n_tasks + 2, np.int64)
        _count_tasks(pool.queue, counts)
        assert counts.tolist() == [0, *[1] * n_tasks, 0]


@numba.njit(nogil=True)
def _count_tasks(queue, counts):
    parallel(queue, len(counts) - 2, _count, counts)


@helper
def _count(thread, index, counts):
    counts[index + 1] += 1


@pytest.mark.parametrize("n_tasks", [1, 50])
def test_an_error_in_a_task_is_not_lost(n_tasks):
    pool = Pool(2)
    pool.wake()
    with pytest.raises(Error, match="task"):
        _refuse_one(pool.queue, n_tasks, n_tasks - 1)
    _refuse_one(pool.queue, n_tasks, -1)


@numba.njit(nogil=True)
def _refuse_one(queue, n_tasks, refused):
    parallel(queue, n_tasks, _refuse, refused)


@helper
def _refuse(thread, index, refused):
    if index == refused:
        raise ValueError("not this one")
