"""Continuous batching: which tokens of each running job go into the next batch.

An answer needs one token a step, and a prompt needs many. Every answer waits for the whole batch,
so a long prompt is cut into pieces that go in beside them, one piece a step (chunked prefill).
"""

from typing import Literal, NamedTuple

from refengine.context import Context

from .completion import Job
from .slot import Slot

BESIDE_ANSWERS = 128  # tokens of prompts in a batch for which an answer is waiting too
MOST_SCORED = 128  # tokens of one prompt whose logits are wanted, since a row can be a megabyte


class Share(NamedTuple):
    job: Job
    slot: Slot
    tokens: list[int]
    outputs: Literal["none", "last", "all"]  # which of them need logits
    pauses: bool  # whether the slot is due a checkpoint after them


def shares_of(running: dict[Job, Slot], ctx: Context) -> list[Share]:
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
            outputs = "all" if job.is_scoring else "last" if end == len(job.tokens) else "none"
            shares.append(Share(job, slot, job.tokens[start:end], outputs, end == pause))  # type: ignore[arg-type]
            room -= end - start
    return sorted(shares, key=lambda share: share.slot.seq)  # streams share a pass only if in order
