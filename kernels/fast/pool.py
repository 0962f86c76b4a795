"""Threads for the fast kernels.

A token takes a few hundred parallel launches of some microseconds each. Numba's own layers
are either too slow for that or break under `fork` and concurrent callers, so this is a pool of
ordinary Python threads that wait in compiled code, watching a shared array, the *job queue*.
It holds one job at a time: a function, its arguments, and counts of the tasks that are left.

Each thread has a share of the tasks, which it takes in order. So it reads weights in one long
stream, and mostly meets the tokens that are in its own cache from the launch before. A thread that
has finished its share helps with the others'. The caller is such a thread, so a job finishes even
if no worker ever starts. Since tasks write separate outputs, it does not matter who does which.
"""

import os
import platform
import threading
import weakref
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from refengine.errors import InvalidArgument
from refengine.system.interrupts import uninterrupted

from ..jit import helper, kernel
from ..numba_internals import call_catching
from ..target import ARM
from .tiles import call_llvm, primitive

JobQueue = NDArray[np.int64]

# The queue's fields are in groups that do not share a cache line: two, then one for each thread.
_GROUP = 16
N_THREADS, _STOP = 0, 1
_UNFINISHED, _FAILED = _GROUP, _GROUP + 1
_UNCLAIMED, _END, _FUNCTION, _ARGUMENTS = range(2 * _GROUP, 2 * _GROUP + 4)  # those of thread 0

_SPINS_BEFORE_YIELDING = 2_000
_SPINS_BEFORE_SLEEPING = 10_000  # a few milliseconds: longer than the gap between two tokens


class Pool:
    def __init__(self, n_threads: int) -> None:
        self.queue = np.zeros((2 + n_threads) * _GROUP, np.int64)
        self.queue[N_THREADS] = n_threads
        self._workers: list[_Worker] = []
        if n_threads > 1:
            _serve(self.queue, 0, 0)  # compile here, where the caller can see it and interrupt it
        self._reset()
        _pools.add(self)
        weakref.finalize(self, _stop, self.queue, self._workers)

    def wake(self) -> None:
        """Have every worker watch the queue. If this is interrupted, the next call finishes it."""
        for worker in self._workers:
            if worker.asleep:
                worker.wake()

    def _reset(self) -> None:
        """No job, and workers whose threads start when they are first woken."""
        self.queue[_UNFINISHED:] = 0
        self._workers[:] = [_Worker(self.queue, i) for i in range(1, self.queue[N_THREADS])]


class _Worker:
    def __init__(self, queue: JobQueue, number: int) -> None:
        self.asleep = True  # only the worker's own thread changes this
        self.thread: threading.Thread | None = None
        # Unlike threading's classes this is written in C, so Ctrl-C cannot leave it locked.
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self._queue, self._number, self._has_thread = queue, number, threading.Lock()

    def wake(self) -> None:
        if self.thread is None:
            self._start()
        elif self.wakeups.empty():
            self.wakeups.put(None)

    def _start(self) -> None:
        thread = threading.Thread(target=self._run, name=f"refengine-{self._number}", daemon=True)
        with uninterrupted():
            try:
                thread.start()
            except RuntimeError as error:
                raise InvalidArgument(
                    f"n_threads is {self._queue[N_THREADS]}, but the system allows only "
                    f"{self._number} ({error}); lower n_threads"
                ) from None
            self.thread = thread

    def _run(self) -> None:
        # An exception just after a start makes the next `wake` start a second thread. That one
        # must not work, because a worker's number picks its scratch memory.
        if not self._has_thread.acquire(blocking=False):
            return
        while not self._queue[_STOP]:
            self.asleep = False
            _serve(self._queue, self._number, _SPINS_BEFORE_SLEEPING)
            self.asleep = True
            self.wakeups.get()


def _stop(queue: JobQueue, workers: list[_Worker]) -> None:
    queue[_STOP] = 1
    for worker in workers:
        worker.wakeups.put(None)
        # At exit, none may still be in compiled code when LLVM frees it.
        if worker.thread and worker.thread is not threading.current_thread():
            worker.thread.join(timeout=1)


def _reset_after_fork() -> None:
    """A child has none of its parent's threads."""
    for pool in _pools:
        pool._reset()


_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_after_fork)

_I64 = ir.IntType(64)
_TASK = ir.FunctionType(_I64, [_I64, _I64, _I64])  # (thread, index, &arguments) -> 1 if it raised


@primitive
def parallel(typing: Any, queue: Any, n_tasks: Any, task: Any, *arguments: Any) -> Any:
    """Call the helper `task(thread, index, *arguments)` for each index, and wait for them all.

    If a task raises, so does this, but without the task's message. So check its operands first.
    """
    packed = types.StarArgTuple.from_types(arguments)
    task_signature = task.get_call_type(typing, (types.int64, types.int64, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        shared = cgutils.alloca_once_value(builder, values[3])  # on our stack until the job ends

        entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        thread, index, address = entry.args
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(address, shared.type)))
        raised = call_catching(context, inner, task, task_signature, [thread, index, *unpacked])
        inner.ret(inner.zext(raised, _I64))

        post = types.void(queue, types.int64, types.int64, types.int64)
        job = [builder.ptrtoint(entry, _I64), builder.ptrtoint(shared, _I64)]
        context.compile_internal(builder, _post.py_func, post, [*values[:2], *job])

    return types.void(queue, types.int64, task, packed), generate


@helper
def share(n: int, n_tasks: int, index: int) -> tuple[int, int]:
    """Task `index`'s part of range(n)."""
    return n * index // n_tasks, n * (index + 1) // n_tasks


@helper
def _post(queue: JobQueue, n_tasks: int, function: int, arguments: int) -> None:
    if n_tasks == 1:
        n_failed = _call(function, 0, 0, arguments)
    else:
        n_failed = _share_out(queue, n_tasks, function, arguments)
    if n_failed:
        raise InvalidArgument("a kernel's task refused its operands")


@helper
def _share_out(queue: JobQueue, n_tasks: int, function: int, arguments: int) -> int:
    queue[_UNFINISHED], queue[_FAILED] = n_tasks, 0
    for thread in range(queue[N_THREADS]):
        # Shares are counted from the end, so that the caller has one even if there are few tasks.
        first, last = share(n_tasks, queue[N_THREADS], queue[N_THREADS] - 1 - thread)
        at = thread * _GROUP
        queue[at + _END] = n_tasks - first
        queue[at + _FUNCTION], queue[at + _ARGUMENTS] = function, arguments
        _write(queue, at + _UNCLAIMED, last - first)
    _work(queue, 0)
    spins = 0
    while _read(queue, _UNFINISHED) > 0:
        spins = _idle(spins)
    return queue[_FAILED]


@kernel
def _serve(queue: JobQueue, thread: int, patience: int) -> None:
    spins = 0
    while spins < patience and not _read(queue, _STOP):
        if _read(queue, thread * _GROUP + _UNCLAIMED) > 0:
            _work(queue, thread)
            spins = 0
        else:
            spins = _idle(spins)


@helper
def _work(queue: JobQueue, thread: int) -> None:
    for turn in range(queue[N_THREADS]):
        at, n_done = (thread + turn) % queue[N_THREADS] * _GROUP, 0
        while _read(queue, at + _UNCLAIMED) > 0:
            n_left = _add(queue, at + _UNCLAIMED, -1)
            if n_left > 0:  # the job cannot end before our task does, so its fields are current
                index = queue[at + _END] - n_left
                if _call(queue[at + _FUNCTION], thread, index, queue[at + _ARGUMENTS]):
                    _add(queue, _FAILED, 1)
                n_done += 1
        if n_done:
            _add(queue, _UNFINISHED, -n_done)


_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@helper
def _idle(spins: int) -> int:
    if spins < _SPINS_BEFORE_YIELDING:
        _pause()
    else:  # the thread we wait for may need this very core
        _sched_yield()
    return spins + 1


def _field(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    queue = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(queue.data, [values[1]])


@intrinsic
def _add(_: Any, queue: Any, field: Any, value: Any) -> Any:
    """Return what the field held before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        field = _field(context, builder, signature, values)
        return builder.atomic_rmw("add", field, values[2], "acq_rel")

    return types.int64(queue, types.int64, types.int64), generate


@intrinsic
def _write(_: Any, queue: Any, field: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[2], _field(context, builder, signature, values), "release", 8)

    return types.void(queue, types.int64, types.int64), generate


@intrinsic
def _read(_: Any, queue: Any, field: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_field(context, builder, signature, values), "acquire", 8)

    return types.int64(queue, types.int64), generate


@intrinsic
def _call(_: Any, function: Any, thread: Any, index: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), values[1:])

    return types.int64(*[types.int64] * 4), generate


@intrinsic
def _pause(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        """Tell the CPU that this is a loop that waits."""
        if platform.machine() == "x86_64":
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif platform.machine() in ARM:
            call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), ir.IntType(32)(1))  # yield

    return types.void(), generate
