"""Continuous batching: which tokens of each running job go into the next batch.

An answer needs one token a step, and a prompt needs many. Every answer waits for the whole batch,
so a long prompt is cut into pieces that go in beside them, one piece a step (chunked prefill).

A server must also be ready for requests that have yet to come, so it takes short steps. Their room
is counted in tokens at the start of a text, and a token that costs more takes more of it.
"""

import math
from typing import Literal, NamedTuple

from refengine.context import Context
from refengine.memory.batch import Batch
from refengine.models.model import token_cost

from .job import TextJob
from .slot import Slot

BESIDE_ANSWERS = 128  # tokens of prompts in a batch for which an answer is waiting too
MOST_SCORED = 128  # tokens of one prompt whose logits are wanted, since a row can be a megabyte
SHORT_STEP = 256
FEWEST = 16  # tokens of a prompt that are worth a pass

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


def shares_of(running: dict[TextJob, Slot], ctx: Context, short_steps: bool) -> list[Share]:
    """`running` has the oldest job first."""
    n_left = {job: len(job.tokens) - len(slot.tokens) for job, slot in running.items()}
    room = min(ctx.n_batch, max(ctx.n_ubatch, len(running)))
    if n_answers := sum(bool(job.output) and n == 1 for job, n in n_left.items()):
        room = min(room, n_answers + BESIDE_ANSWERS)
    budget = min(room, n_answers + SHORT_STEP) if short_steps else math.inf

    # Those with least to do go first. But short prompts may keep coming, so a part of the room is
    # set aside for the oldest one.
    oldest = next((job for job, n in n_left.items() if n > 1), None)
    reserved = min(n_left[oldest], max(room - n_answers, 0) // 4) if oldest else 0
    shares, has_first_token = [], False
    for job in sorted(running, key=n_left.__getitem__):
        slot, reserved = running[job], 0 if job is oldest else reserved
        start, pause = len(slot.tokens), slot.next_pause(() if job.output else job.checkpoints)
        end = min(len(job.tokens), start + room - reserved, pause)
        if job.prompt_cache:  # which holds the state before the last token
            end = min(end, len(job.tokens) - 1)
        if job.is_scoring:
            end = min(end, start + MOST_SCORED)
        if short_steps and n_left[job] > 1:
            cost = _cost_of_a_token(job, slot)
            affordable = int(budget / cost)
            if has_first_token and affordable < n_left[job]:  # which somebody is waiting for
                affordable = 0
            end = min(end, start + max(affordable, FEWEST if job is oldest else 0))
            budget -= max(end - start, 0) * cost
            has_first_token |= end == len(job.tokens)
        if end > start and not job.finish_reason:
            outputs: _Outputs = "last" if end == len(job.tokens) else "none"
            outputs = "all" if job.is_scoring else outputs
            shares.append(Share(job, slot, job.tokens[start:end], outputs, end == pause))
            room -= end - start
    return sorted(shares, key=lambda share: share.slot.seq)  # streams share a pass only if in order


def _cost_of_a_token(job: TextJob, slot: Slot) -> float:
    n_attended = slot.abilities.share_attending * len(slot.tokens)
    return token_cost(slot.ctx.model, n_attended) + 2 * job.is_scoring


def batch_of(shares: list[Share]) -> Batch:
    batch = Batch()
    for _, slot, tokens, outputs, _, draft in shares:
        batch.add([*tokens, *draft], slot.position(len(slot.tokens)), slot.seq, outputs)
    return batch
