"""The one thread that computes. Routes run in the event loop, and wait for its news."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from refengine.text.job import Job, TextJob
from refengine.text.scheduler import Scheduler

from .metrics import Metrics
from .refusals import Refusal


class _Watch:
    """A route that is waiting for some jobs: for each of their tokens, or only for their ends."""

    def __init__(self, jobs: Sequence[Job], each_token: bool) -> None:
        self.jobs, self.news = jobs, asyncio.Event()
        self._each_token, self._told, self._loop = each_token, 0, asyncio.get_running_loop()

    def tell(self) -> None:
        progress = sum(bool(job.finish_reason) for job in self.jobs)
        if self._each_token:
            progress += sum(len(job.pieces) for job in self.jobs if isinstance(job, TextJob))
        if progress != self._told:
            self._told = progress
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.news.set)


class Worker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.metrics = scheduler, Metrics(scheduler)
        self._watches: set[_Watch] = set()
        self._has_work, self._refusing, self._ending = threading.Event(), False, False
        self._thread = threading.Thread(target=self._run, name="refengine worker")

    def __enter__(self) -> "Worker":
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

    async def follow(self, jobs: Sequence[Job], each_token: bool) -> AsyncGenerator[None, None]:
        """Yield whenever they have got further. If one fails, raise its error and end the rest."""
        watch = _Watch(jobs, each_token)
        self._watches.add(watch)
        self._has_work.set()
        try:
            have_ended = False
            while not have_ended:
                await watch.news.wait()
                watch.news.clear()
                have_ended = all(job.finish_reason for job in watch.jobs)
                if failed := next((job.error for job in watch.jobs if job.error), None):
                    raise failed
                yield
        finally:
            self._watches.discard(watch)
            for job in jobs:
                job.cancel()
                if isinstance(job, TextJob):
                    self.metrics.count(job)

    async def finish(self, jobs: Sequence[Job]) -> None:
        async for _ in self.follow(jobs, each_token=False):
            pass

    def _run(self) -> None:
        while not self._ending:
            self._has_work.clear()
            if self._scheduler.jobs:
                self._step()
            for watch in tuple(self._watches):  # a copy, since the event loop changes the set
                watch.tell()
            if not self._scheduler.jobs and not self._ending:
                self._has_work.wait()

    def _step(self) -> None:
        for job in self._scheduler.jobs if self._refusing else ():
            job.finish("error", Refusal("the server is shutting down", 503))
        try:
            self._scheduler.step()
        except Exception as error:  # the batch as a whole has failed, so no one job is to blame
            logging.getLogger(__name__).exception("a batch failed")
            for job in self._scheduler.running:
                job.finish("error", Refusal(f"the batch failed: {error}", 500))
