"""Speculative decoding: checking drafts of the tokens to come.

Reading the weights is most of the cost of one token, so several cost little more. We decode the
latest token together with a draft of what follows. Then we sample as ever, and for as long as the
sample is the drafted token, its logits are there already. The text is the same as without.

Several drafts form a tree. Each gets a sequence that shares the cells of the text so far, so
that a token sees its own branch and no other.

A recurrent state takes a wrong draft back by rolling back. So it tries one draft, no longer than
`n_rs_seq`.
"""

from contextlib import suppress

from refengine.errors import CacheFull
from refengine.memory.batch import Batch

from .completion import Job
from .drafts import Draft, Path
from .slot import Slot


def speculate(job: Job, slot: Slot, draft: Draft, idle: list[Slot]) -> bool:
    """Take a step for the job. False if there was nothing to try, or no room to try it."""
    start, ctx = len(slot.tokens), slot.ctx
    if len(job.tokens) != start + 1 or not job.output:
        return False
    depth = slot.capacity - len(job.tokens)  # so that a shift comes just when it would have
    if job.n_predict >= 0:
        depth = min(depth, job.n_predict - len(job.output) - 1)
    if slot.is_recurrent:
        depth, idle = min(depth, ctx.n_rs_seq), []
    drafts = [path[:depth] for path in draft._propose(job.tokens) if path] if depth else []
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
        draft._learn(logits)
    return bool(logits)


def _keep_only(slot: Slot, tree: dict[Path, list[int]], path: Path, tokens: list[int]) -> None:
    start, memory = len(slot.tokens), slot.memory
    end = start + 1 + len(path)
    if slot.seq not in tree[path]:  # another sequence had the right draft: take over its cells
        memory.seq_rm(slot.seq, start, -1)
        memory.seq_cp(tree[path][0], slot.seq, start, end)
    slot.tokens += [*tokens[start:end], -1]  # and whatever was drafted beyond, which now goes
    slot.rewind(end)
