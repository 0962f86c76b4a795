"""Speculative decoding: checking drafts of the tokens to come.

Reading the weights is most of the cost of one token, so several cost little more. We decode the
latest token together with a draft of what follows. Then we sample as ever, and for as long as the
sample is the drafted token, its logits are there already. The text is the same as without.

Several drafts form a tree. Each gets a sequence that shares the cells of the text so far, so
that a token sees its own branch and no other.

A recurrent state takes a wrong draft back by rolling back. So it tries one draft, no longer than
`n_rs_seq`.

When several jobs run, each may have one draft, in its own sequence and in their shared batch.
"""

import warnings
from contextlib import suppress

from refengine.context import Context
from refengine.errors import CacheFull
from refengine.kernels.jit import Floats
from refengine.memory.batch import MAX_POS, Batch

from .drafts import Draft, Path
from .job import TextJob
from .shares import Share
from .slot import Slot

_CHEAP_BATCH = 16  # tokens; in a larger batch a wrong draft costs as much as a right one saves


def speculate(job: TextJob, slot: Slot, draft: Draft, idle: list[Slot]) -> bool:
    """Take a step for the job. False if there was nothing to try, or no room to try it."""
    start, ctx = len(slot.tokens), slot.ctx
    if len(job.tokens) != start + 1 or not job.output:
        return False
    depth = min(_room_for_a_draft(job, slot), slot.abilities.n_undoable)
    idle = idle if slot.abilities.can_branch else []
    drafts = [path[:depth] for path in draft.propose(job.tokens) if path] if depth else []
    branches = dict(zip([slot, *idle], drafts, strict=False))

    tree: dict[Path, list[int]] = {}  # the way to a token, and the sequences that pass through it
    for owner, branch in branches.items():
        for n in range(len(branch) + 1):
            tree.setdefault(branch[:n], []).append(owner.seq)
    if not 0 < len(tree) <= ctx.n_batch:
        return False
    batch, paths = Batch(), sorted(tree, key=len)
    for path in paths:
        batch.add(path[-1] if path else job.tokens[-1], start + len(path), tree[path])

    _, *spares = branches
    logits, path = {}, ()
    try:
        for spare in spares:
            spare.rewind(0)
            spare.suit(len(job.tokens))
            ctx.memory.seq_cp(slot.seq, spare.seq)
        with suppress(CacheFull):
            logits = dict(zip(paths, ctx.decode(batch), strict=True))
        while logits and (token := job.take(logits[path])) is not None and (*path, token) in tree:
            path = (*path, token)
    finally:
        if logits:
            _keep_only(slot, tree, path, job.tokens)
        for spare in spares:
            ctx.memory.seq_rm(spare.seq)
    if logits:
        job.n_drafted, job.n_accepted = job.n_drafted + len(tree) - 1, job.n_accepted + len(path)
        draft.learn(logits)
    return bool(logits)


def drafts_beside(shares: list[Share], draft: Draft) -> list[Share]:
    """The shares, with drafts for the answers among them in what is left of a cheap batch."""
    ctx, shares = shares[0].slot.ctx, list(shares)
    if not ctx.memory.abilities.mixes_lengths:  # then drafts would cost further passes
        return shares
    room = min(_CHEAP_BATCH, ctx.n_batch) - sum(len(each.tokens) for each in shares)
    answers = [
        (place, share)
        for place, share in enumerate(shares)
        if share.job.output and len(share.job.tokens) == len(share.slot.tokens) + 1
    ][: draft.n_texts]
    for i, (place, share) in enumerate(answers):
        depth = min(_room_for_a_draft(share.job, share.slot), -(-room // (len(answers) - i)))
        if depth > 0 and not share.pauses and (paths := draft.propose(share.job.tokens)):
            shares[place] = share._replace(draft=paths[0][:depth], outputs="all")
            room -= len(shares[place].draft)
    return shares


def check_draft(job: TextJob, slot: Slot, draft: Path, logits: Floats) -> None:
    """`logits` are those of the job's latest token, and then of each that was drafted."""
    n = 0
    try:
        while job.take(logits[n]) == (draft[n] if n < len(draft) else -1):
            n += 1
    finally:
        _keep(slot, job.tokens, len(slot.tokens) + 1 + n)
    job.n_drafted, job.n_accepted = job.n_drafted + len(draft), job.n_accepted + n


def _room_for_a_draft(job: TextJob, slot: Slot) -> int:
    if job.request.sampled_in:  # checking a draft would have to wait for each of its tokens
        return 0
    # So that a shift, or LongRoPE's change of factors, comes just when it would have.
    room = min(slot.capacity, MAX_POS if slot.is_long else slot.long_above) - len(job.tokens)
    n_predict = job.request.n_predict
    return min(room, n_predict - len(job.output) - 1) if n_predict >= 0 else room


def _keep_only(slot: Slot, tree: dict[Path, list[int]], path: Path, tokens: list[int]) -> None:
    start, memory = len(slot.tokens), slot.memory
    end = start + 1 + len(path)
    if slot.seq not in tree[path]:  # another sequence had the right draft: take over its cells
        memory.seq_rm(slot.seq, start, -1)
        memory.seq_cp(tree[path][0], slot.seq, start, end)
    _keep(slot, tokens, end)


def _keep(slot: Slot, tokens: list[int], end: int) -> None:
    slot.tokens += [*tokens[len(slot.tokens) : end], -1]  # and what was drafted beyond, which goes
    slot.rewind(end)


def usable(draft: Draft, ctx: Context) -> Draft | None:
    """The draft or, with a warning, None if this memory cannot take a wrong one back."""
    draft.check(ctx)
    if ctx.memory.abilities.n_undoable:
        return draft
    advice = "; set n_rs_seq" if ctx.model.network.rolls_back else ""
    message = "this model's memory cannot take back a wrong draft, so none is used"
    warnings.warn(message + advice, stacklevel=3)
    return None
