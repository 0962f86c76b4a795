"""The loop that serves all requests, with one batch a step.

A job lists the tokens that its sequence should hold, and a slot those that it does hold. Each
step decodes the difference, for all jobs in one batch, and samples for those with none left.
Everything else, from reusing a prompt to shifting, only changes one of the two lists.
"""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import overload

from refengine.errors import CacheFull, Error, InvalidArgument
from refengine.kernels.jit import Floats
from refengine.system.forks import fork_safe_lock
from refengine.system.interrupts import uninterrupted

from .drafts import Draft
from .job import EmbeddingJob, Job, TextJob
from .request import EmbeddingRequest, Request
from .reuse import Slots
from .shares import Share, batch_of, shares_of
from .slot import Slot
from .speculation import check_draft, drafts_beside, speculate


class Scheduler:
    """A `Generator` has one. One that is made without arguments serves only embeddings.

    Nothing is computed until somebody calls `step`. Any thread may do that, or submit.
    """

    def __init__(self, slots: Slots | None = None, draft: Draft | None = None) -> None:
        self._slots, self._draft = slots, draft
        self.waiting: list[TextJob] = []
        self.running: dict[TextJob, Slot] = {}  # the oldest first
        self.embedding: deque[EmbeddingJob] = deque()
        self.n_batches = self.n_shares = 0  # so far; a share is one job's part of a batch
        self._is_crowded = False  # nobody joins until somebody leaves
        self._lock = fork_safe_lock()

    @property
    def slots(self) -> Slots:
        if self._slots is None:
            raise InvalidArgument("this scheduler has no context, so it serves only embeddings")
        return self._slots

    @property
    def jobs(self) -> list[Job]:
        """Those for which another step is due."""
        return [*self.running, *self.waiting, *self.embedding]

    @overload
    def submit(self, request: Request) -> TextJob: ...
    @overload
    def submit(self, request: EmbeddingRequest) -> EmbeddingJob: ...
    def submit(self, request: Request | EmbeddingRequest) -> Job:
        """It does not wait for the lock, which another thread may hold for a long step."""
        if isinstance(request, EmbeddingRequest):
            self.embedding.append(embedding := EmbeddingJob(request))
            return embedding
        self.slots.check(request)
        self.waiting.append(job := TextJob(request, self.slots.ctx.model))
        return job

    def step(self, wanted: Job | None = None) -> None:
        """One batch of text and one of embeddings. `wanted` is a job that somebody waits for."""
        # Stopped halfway, a slot might not know what its sequence holds. The forward pass, which
        # takes nearly all of the time, lets signals through again.
        with self._lock, uninterrupted():
            self._retire()
            self._admit(wanted)
            progress = self._advance()
            self._embed()
            messages = self._slots.new_warnings() if self._slots else []
        # A warning can raise, and so can the caller's own code. So both wait until here.
        for message in messages:
            warnings.warn(message, stacklevel=2)
        for job, done, total in progress:
            job.report(done, total)

    def save_conversations(self) -> None:
        with self._lock, uninterrupted():
            self.slots.save_all()
        for message in self.slots.new_warnings():
            warnings.warn(message, stacklevel=2)

    # --- Leaving and joining

    def _retire(self) -> None:
        for job in [job for job in self.running if job.finish_reason]:
            self.slots.release(self.running.pop(job))
            self._is_crowded = False

    def _admit(self, wanted: Job | None) -> None:
        # A completion that is open but unread must not keep the one being read waiting.
        for job in sorted(self.waiting, key=lambda job: job is not wanted):
            if job.finish_reason:
                self.waiting.remove(job)
            elif self.slots.idle and not self._is_crowded and not self._had_better_wait(job):
                self.waiting.remove(job)
                self.running[job] = slot = self.slots.take(job)
                with _failing_alone(job):
                    self.slots.fill(slot, job)

    def _had_better_wait(self, job: TextJob) -> bool:
        """Whether a running job is about to decode the start of this one's prompt."""
        for other, slot in self.running.items() if self.slots.can_share else ():
            if (n_shared := other.n_shared_with(job)) > len(slot.tokens):
                other.checkpoints.add(n_shared)
                return True
        return False

    # --- One batch

    def _advance(self) -> list[tuple[TextJob, int, int]]:
        """Return how far each prompt has got: the tokens done, and the total."""
        for job, slot in self.running.items():
            with _failing_alone(job):
                self.slots.prepare(slot, job)
        active = {job: slot for job, slot in self.running.items() if not job.finish_reason}
        if self._draft and len(active) == 1:
            ((job, slot),) = active.items()
            with _failing_alone(job):
                if speculate(job, slot, self._draft, self.slots.idle):
                    return []
        shares = shares_of(active, self.slots.ctx) if active else []
        progress = [(s.job, s.end, len(s.job.tokens)) for s in shares if not s.job.output]
        try:
            for share, logits in self._decode(shares):
                with _failing_alone(share.job):
                    _deliver(share, logits)
        except CacheFull as error:
            self._relieve(list(active), error)
            return []
        return progress

    def _decode(self, shares: list[Share]) -> list[tuple[Share, Floats]]:
        """Each share with its rows of the logits. Drafts go along if there is room for them."""
        if not shares:
            return []
        ctx, is_alone = self.slots.ctx, len(self.running) == 1
        drafted = drafts_beside(shares, self._draft) if self._draft and not is_alone else shares
        try:
            logits = ctx.decode(batch_of(drafted))
        except CacheFull:
            if not any(share.draft for share in drafted):
                raise
            logits = ctx.decode(batch_of(drafted := shares))
        self.n_batches, self.n_shares = self.n_batches + 1, self.n_shares + len(shares)
        results = []
        for share in drafted:
            results.append((share, logits[: share.n_rows]))
            logits = logits[share.n_rows :]
        return results

    def _relieve(self, jobs: list[TextJob], error: CacheFull) -> None:
        """A unified cache has run out of cells. Idle sequences go first, then the newest job.

        That job waits and is computed again, which changes none of its bits.
        """
        if self.slots.evict_oldest():
            return
        if len(jobs) > 1:
            self.slots.release(slot := self.running.pop(jobs[-1]))
            self.slots.evict(slot)
            self.waiting.insert(0, jobs[-1])
            self._is_crowded = True
        elif len(self.running) == 1:
            jobs[0].finish("error", error)

    def _embed(self) -> None:
        """Jobs take turns, but not in the middle of an input, which has the embedder's cache."""
        if not self.embedding:
            return
        job = self.embedding[0]
        if not job.finish_reason and job.advance() and not job.finish_reason:
            self.embedding.rotate(-1)
        if job.finish_reason:
            self.embedding.remove(job)


def _deliver(share: Share, logits: Floats) -> None:
    """Note what the slot now holds, and sample if that is all of the job's tokens."""
    job, slot = share.job, share.slot
    if share.draft:
        return check_draft(job, slot, share.draft, logits)
    slot.tokens += share.tokens
    if share.pauses:
        slot.pause()
    if not job.output:
        job.n_decoded += len(share.tokens)
    if job.is_scoring:
        job.score(len(slot.tokens) - len(share.tokens), logits)
    if len(slot.tokens) == len(job.tokens):
        job.take(logits[-1])


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """Keep an error for whoever reads this job, so that the others go on."""
    try:
        yield
    except Error as error:
        job.finish("error", error)
