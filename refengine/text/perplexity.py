"""How surprised a model is by a text, counted as llama-perplexity counts it."""

from collections.abc import Iterator

from refengine.context import Context
from refengine.errors import InvalidArgument

from .sampling import log_softmax

_OUTPUTS_AT_ONCE = 128  # a row of logits can be a megabyte


def chunks_of(tokens: list[int], size: int, opening: list[int]) -> list[list[int]]:
    """Whole chunks only. `opening` is BOS, for a model that expects it: it replaces the first."""
    if size < 4 or len(tokens) < size:
        raise InvalidArgument(f"{len(tokens)} tokens make no chunk of {size}: -c must be 4 to that")
    starts = range(0, len(tokens) - size + 1, size)
    return [opening + tokens[start + len(opening) : start + size] for start in starts]


def surprises(ctx: Context, chunk: list[int]) -> Iterator[float]:
    """-log p of each token in the chunk's second half. The first half only gives it context."""
    ctx.memory.clear()
    half = len(chunk) // 2
    for start in range(0, half, ctx.n_batch):
        ctx.decode(chunk[start : min(start + ctx.n_batch, half)], logits="none")
    for start in range(half, len(chunk) - 1, _OUTPUTS_AT_ONCE):
        part = chunk[start : start + _OUTPUTS_AT_ONCE + 1]
        for logits, following in zip(ctx.decode(part[:-1], logits="all"), part[1:], strict=True):
            yield -float(log_softmax(logits)[following])
