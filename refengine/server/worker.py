"""The one thread that computes. Routes run in the event loop, and wait for its news."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from refengine.text.completion import Completion, Job
from refengine.text.generator import Generator

from .metrics import Metrics
from .refusals import Refusal


class _Watch:
    """A route that is waiting for some jobs: for each of their tokens, or only for their ends."""

    def __init__(self, jobs: list[Job], each_token: bool) -> None:
        self.jobs, self.news = jobs, asyncio.Event()
        self._each_token, self._told, self._loop = each_token, 0, asyncio.get_running_loop()

    def tell(self) -> None:
        progress = sum(
            bool(job.finish_reason) + len(job.pieces) * self._each_token for job in self.jobs
        )
        if progress != self._told:
            self._told = progress
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.news.set)


class Worker:
    """generator: None for a model that only embeds."""

    def __init__(self, generator: Generator | None) -> None:
        self._generator, self.metrics = generator, Metrics(generator)
        self._watches: set[_Watch] = set()
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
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

    async def follow(
        self, completions: Sequence[Completion], each_token: bool
    ) -> AsyncGenerator[None, None]:
        """Yield whenever they have got further. If one fails, raise its error and end the rest."""
        watch = _Watch([each._job for each in completions], each_token)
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
            for each in completions:
                each.close()
                self.metrics.count(each)

    async def finish(self, completions: Sequence[Completion]) -> None:
        async for _ in self.follow(completions, each_token=False):
            pass

    async def call(self, function: Callable[[], Any]) -> Any:
        """Run other work between two steps, so that it does not compete for the cores."""
        future: Future[Any] = Future()
        self._calls.append((future, function))
        self._has_work.set()
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        while not self._ending:
            self._has_work.clear()
            if self._calls:
                self._call(*self._calls.popleft())
            if self._generator and self._generator._is_busy:
                self._step(self._generator)
            for watch in tuple(self._watches):  # a copy, since the event loop changes the set
                watch.tell()
            is_busy = self._calls or (self._generator and self._generator._is_busy)
            if not is_busy and not self._ending:
                self._has_work.wait()

    def _call(self, future: Future[Any], function: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                if self._refusing:
                    raise _shutting_down()
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def _step(self, generator: Generator) -> None:
        if self._refusing:
            for job in [*generator._running, *generator._waiting]:
                job.finish("error", _shutting_down())
        try:
            generator._step()
        except Exception as error:  # the batch as a whole has failed, so no one job is to blame
            logging.getLogger(__name__).exception("a batch failed")
            for job in generator._running:
                job.finish("error", Refusal(f"the batch failed: {error}", 500))


def _shutting_down() -> Refusal:
    return Refusal("the server is shutting down", 503)
