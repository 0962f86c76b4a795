"""A job as Python's callers see it. Reading it takes the scheduler's steps."""

import weakref
from collections.abc import Iterator

from refengine.system.interrupts import uninterrupted

from .job import Usage
from .request import Request
from .sampling import Logprobs
from .scheduler import Scheduler


class Completion:
    """Iterate over it for the text as it comes, or call `read`. Nothing is computed until then.

    Leaving the loop early, calling `close` or dropping it ends it.
    """

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._n_shown = scheduler, 0
        with uninterrupted():  # or Ctrl-C could leave a job that nobody is there to end
            self.job = scheduler.submit(request)
            weakref.finalize(self, self.job.cancel)

    def _step(self) -> None:
        self._scheduler.step(wanted=self.job)

    def __iter__(self) -> Iterator[str]:
        job = self.job
        try:
            while not job.finish_reason or self._n_shown < len(job.pieces):
                if self._n_shown == len(job.pieces):
                    self._step()
                    continue
                self._n_shown += 1
                if piece := job.pieces[self._n_shown - 1]:
                    yield piece
        finally:
            self.close()
        if job.error:
            raise job.error

    def read(self) -> str:
        """Generate to the end, and return all the text."""
        for _ in self:
            pass
        return self.text

    def close(self) -> None:
        self.job.cancel()

    @property
    def text(self) -> str:
        """So far, and without any stop string."""
        return self.job.text

    @property
    def tokens(self) -> list[int]:
        return list(self.job.output)

    @property
    def logprobs(self) -> list[Logprobs]:
        """One for each token, if they were asked for."""
        return list(self.job.logprobs)

    @property
    def prompt_logprobs(self) -> list[Logprobs]:
        """One for each token of the prompt but the first, if they were asked for."""
        return list(self.job.prompt_logprobs)

    @property
    def finish_reason(self) -> str | None:
        """None so far, then "eos", "stop" (a stop string), "length", "closed" or "error"."""
        return self.job.finish_reason

    @property
    def seed(self) -> int | None:
        return self.job.sampler.seed

    @property
    def is_random(self) -> bool:
        """Whether the seed matters."""
        return self.job.sampler.is_random

    @property
    def usage(self) -> Usage:
        return self.job.usage
