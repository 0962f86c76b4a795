"""Continuing a prompt, token by token, for longer than the context holds."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence

from refengine.context import Context
from refengine.errors import CacheFull, InvalidArgument
from refengine.kernels.jit import Floats
from refengine.vocab.tokenizer import Tokenizer


def generate(
    ctx: Context,
    prompt: Sequence[int],
    sample: Callable[[Floats], int],
    keep: int = 0,
    context_shift: bool = True,
) -> Iterator[int]:
    """Yield tokens for as long as the caller wants them. `keep=-1` keeps the whole prompt."""
    if not prompt:
        raise InvalidArgument("the prompt is empty, and this model has no token to begin with")
    if len(prompt) > ctx.n_ctx_seq:
        raise CacheFull(
            f"the prompt has {len(prompt)} tokens and the context {ctx.n_ctx_seq}: raise n_ctx (-c)"
        )
    # Models park spare attention on the first token, and babble without it. It always stays.
    keep = len(prompt) if keep < 0 else max(1, min(keep, len(prompt)))

    for start in range(0, len(prompt), ctx.n_batch):
        logits = ctx.decode(prompt[start : start + ctx.n_batch])
    n_past = len(prompt)
    while True:
        token = sample(logits[0])
        yield token
        if n_past == ctx.n_ctx_seq:
            if not context_shift:
                raise CacheFull(f"the context of {n_past} tokens is full: raise n_ctx (-c)")
            n_past -= shift_context(ctx, keep, n_past)
        logits = ctx.decode([token])
        n_past += 1


def shift_context(ctx: Context, keep: int, n_past: int) -> int:
    """Forget the older half of what follows the first `keep` tokens. Return how many went."""
    n_dropped = (n_past - keep + 1) // 2
    if n_dropped == 0:
        raise CacheFull(f"the {keep} kept tokens fill the context: keep fewer, or raise n_ctx (-c)")
    ctx.memory.seq_rm(0, keep, keep + n_dropped)
    ctx.memory.seq_add(0, keep + n_dropped, -1, -n_dropped)  # close the gap
    return n_dropped


def as_text(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """A token can end in the middle of a character, which then waits for the next."""
    return codecs.iterdecode(map(tokenizer.piece, tokens), "utf-8", errors="replace")
