"""The threads. Routes run in the event loop, where nothing may take long.

One thread computes, a step at a time, for all models. Whatever else may be slow, such as reading a
body or tokenizing it, gets a thread of its own, and Python shares its time among those.
"""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from refengine.system.cancellation import cancellable
from refengine.text.job import Job, TextJob
from refengine.text.scheduler import Scheduler

from .metrics import Metrics
from .refusals import Refusal, refusal_for

# After each kernel, a step waits this long for a busy thread to let go of the interpreter's lock.
# A step has hundreds of kernels, and Python's own setting is 5 ms.
_SWITCH_SECONDS = 5e-5

T = TypeVar("T")


class _Watch:
    """A route that is waiting for some jobs: for each of their tokens, or only for their ends."""

    def __init__(self, jobs: Sequence[Job], each_token: bool) -> None:
        self.jobs, self.news = jobs, asyncio.Event()
        self._each_token, self._told, self._loop = each_token, 0, asyncio.get_running_loop()

    def tell(self) -> None:
        progress = sum(bool(job.finish_reason) for job in self.jobs)
        if self._each_token:
            texts = (job for job in self.jobs if isinstance(job, TextJob))
            progress += sum(job.n_decoded + len(job.pieces) for job in texts)
        if progress != self._told:
            self._told = progress
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.news.set)


class Worker:
    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._seconds = dict.fromkeys(schedulers, 0.0)  # that the steps of each have taken
        self.metrics = Metrics(schedulers)
        self._watches: set[_Watch] = set()
        self._asides: set[asyncio.Future[Any]] = set()
        self._has_work, self._refusing, self._ending = threading.Event(), False, False
        self._thread = threading.Thread(target=self._run, name="refengine worker")

    def __enter__(self) -> "Worker":
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending = True
        self._has_work.set()
        self._thread.join()

    def refuse_all(self) -> None:
        """Fail whatever is under way, and whatever comes from now on."""
        self._refusing = True
        self._has_work.set()
        for aside in self._asides:
            if not aside.done():
                aside.set_exception(_shutting_down())

    async def aside(self, call: Callable[[], T]) -> T:
        """Call it in a thread of its own, which is told to stop if nobody waits for it any more."""
        outcome, unwanted = Future[T](), threading.Event()

        def run() -> None:
            try:
                outcome.set_result(cancellable(call, unwanted))
            except BaseException as error:
                outcome.set_exception(error)

        def deliver() -> None:
            if not awaited.done():
                awaited.set_result(None)

        def notify(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                awaited.get_loop().call_soon_threadsafe(deliver)

        self._asides.add(awaited := asyncio.get_running_loop().create_future())
        outcome.add_done_callback(notify)
        try:
            threading.Thread(target=run, name="refengine request", daemon=True).start()
            await awaited
        finally:
            self._asides.discard(awaited)
            unwanted.set()
        return outcome.result()

    async def follow(
        self, scheduler: Scheduler, jobs: Sequence[Job], each_token: bool, seconds: float | None
    ) -> AsyncGenerator[None, None]:
        """Start the jobs, and yield whenever they have got further, or after so many seconds.

        If one fails, raise its error. However this ends, they end too.
        """
        self._watches.add(watch := _Watch(jobs, each_token))
        try:
            for job in jobs:
                scheduler.start(job)
            self._has_work.set()
            have_ended = False
            while not have_ended:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await watch.news.wait()
                watch.news.clear()
                have_ended = all(job.finish_reason for job in jobs)
                if failed := next((job.error for job in jobs if job.error), None):
                    raise failed
                yield
        finally:
            self._watches.discard(watch)
            for job in jobs:
                job.cancel()
                if isinstance(job, TextJob):
                    self.metrics.count(job)

    async def finish(self, scheduler: Scheduler, jobs: Sequence[Job]) -> None:
        async for _ in self.follow(scheduler, jobs, each_token=False, seconds=None):
            pass

    def _run(self) -> None:
        while not self._ending:
            self._has_work.clear()
            if busy := [each for each in self._seconds if each.jobs]:
                self._step(min(busy, key=self._seconds.__getitem__))
            for watch in tuple(self._watches):  # a copy, since the event loop changes the set
                watch.tell()
            if not busy and not self._ending:
                self._has_work.wait()

    def _step(self, scheduler: Scheduler) -> None:
        """Models that are busy get equal time. One that was idle has saved none up."""
        least, started = self._seconds[scheduler], time.perf_counter()
        self._seconds = {each: max(seconds, least) for each, seconds in self._seconds.items()}
        for job in scheduler.jobs if self._refusing else ():
            job.finish("error", _shutting_down())
        try:
            scheduler.step()
        except Exception as error:  # the batch as a whole has failed, so no one job is to blame
            refusal = Refusal(f"the batch failed: {refusal_for(error)}", 500)
            for job in scheduler.running:
                job.finish("error", refusal)
        self._seconds[scheduler] += time.perf_counter() - started


def _shutting_down() -> Refusal:
    return Refusal("the server is shutting down", 503)
