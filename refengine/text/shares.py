"""Continuous batching: which tokens of each running job go into the next batch.

An answer needs one token a step, and a prompt needs many. Every answer waits for the whole batch,
so a long prompt is cut into pieces that go in beside them, one piece a step (chunked prefill).
"""

from typing import Literal, NamedTuple

from refengine.context import Context
from refengine.memory.batch import Batch

from .job import TextJob
from .slot import Slot

BESIDE_ANSWERS = 128  # tokens of prompts in a batch for which an answer is waiting too
MOST_SCORED = 128  # tokens of one prompt whose logits are wanted, since a row can be a megabyte

_Outputs = Literal["none", "last", "all"]


class Share(NamedTuple):
    job: TextJob
    slot: Slot
    tokens: list[int]
    outputs: _Outputs  # which of them need logits
    pauses: bool  # whether the slot is due a checkpoint after them
    draft: tuple[int, ...] = ()  # tokens that may follow, to be checked in the same batch

    @property
    def end(self) -> int:
        """How many tokens the slot holds once these are decoded."""
        return len(self.slot.tokens) + len(self.tokens)

    @property
    def n_rows(self) -> int:
        return {"none": 0, "last": 1, "all": len(self.tokens) + len(self.draft)}[self.outputs]


def shares_of(running: dict[TextJob, Slot], ctx: Context) -> list[Share]:
    """`running` has the oldest job first."""
    n_left = {job: len(job.tokens) - len(slot.tokens) for job, slot in running.items()}
    room = min(ctx.n_batch, max(ctx.n_ubatch, len(running)))
    if n_answers := sum(bool(job.output) and n == 1 for job, n in n_left.items()):
        room = min(room, n_answers + BESIDE_ANSWERS)

    # Those with least to do go first. But short prompts may keep coming, so a part of the room is
    # set aside for the oldest one.
    oldest = next((job for job, n in n_left.items() if n > 1), None)
    reserved = min(n_left[oldest], max(room - n_answers, 0) // 4) if oldest else 0
    shares = []
    for job in sorted(running, key=n_left.__getitem__):
        slot, reserved = running[job], 0 if job is oldest else reserved
        start, pause = len(slot.tokens), slot.next_pause(() if job.output else job.checkpoints)
        end = min(len(job.tokens), start + room - reserved, pause)
        if job.prompt_cache:  # which holds the state before the last token
            end = min(end, len(job.tokens) - 1)
        if job.is_scoring:
            end = min(end, start + MOST_SCORED)
        if end > start and not job.finish_reason:
            outputs: _Outputs = "last" if end == len(job.tokens) else "none"
            outputs = "all" if job.is_scoring else outputs
            shares.append(Share(job, slot, job.tokens[start:end], outputs, end == pause))
            room -= end - start
    return sorted(shares, key=lambda share: share.slot.seq)  # streams share a pass only if in order


def batch_of(shares: list[Share]) -> Batch:
    batch = Batch()
    for _, slot, tokens, outputs, _, draft in shares:
        batch.add([*tokens, *draft], slot.position(len(slot.tokens)), slot.seq, outputs)
    return batch
