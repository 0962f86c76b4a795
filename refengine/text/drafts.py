"""Ways to draft the next few tokens. A wrong draft costs time, and never changes the text."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from numbers import Real

import numpy as np

from refengine.context import Context
from refengine.errors import InvalidArgument
from refengine.kernels.jit import Floats
from refengine.options import whole

from .sampling import log_softmax
from .slot import Slot

Path = tuple[int, ...]  # tokens that follow the text so far

MAX_DRAFT = 1024


class Draft:
    n_texts: int | None = None  # how many it can draft for when several run; None for all

    def check(self, ctx: Context) -> None:
        """Raise if it cannot draft for this context."""

    def propose(self, tokens: list[int]) -> list[Path]:
        raise NotImplementedError

    def learn(self, logits: Mapping[Path, Floats]) -> None:
        """See what the model predicted after each part of each draft."""


class Lookup(Draft):
    """Prompt lookup: find the latest tokens earlier in the text, and draft what followed there.

    It pays when the answer copies from the prompt. `n_max` is the most tokens in a draft.
    """

    def __init__(self, n_max: int = 15) -> None:
        self._n_max = whole("n_max", n_max, 1, MAX_DRAFT)

    def propose(self, tokens: list[int]) -> list[Path]:
        text = np.array(tokens)
        ends, n_matched = np.arange(1, len(text)), 0
        while n_matched < 8:  # narrow the places down, one token further back each time
            longer = ends[ends > n_matched]
            longer = longer[text[longer - 1 - n_matched] == text[-1 - n_matched]]
            if not len(longer):
                break
            ends, n_matched = longer, n_matched + 1
        if n_matched < 2:
            return []
        n = min(self._n_max, 3 if n_matched < 4 else 7 if n_matched < 8 else MAX_DRAFT)
        return [tuple(tokens[ends[-1] : ends[-1] + n])]  # the longer the match, the bolder


class DraftModel(Draft):
    """A smaller model with the same vocabulary drafts, in a context that is then its own.

    It stops after `n_max` tokens, or at one that it gives a probability below `p_min`.
    """

    n_texts = 1  # its context holds one

    def __init__(self, ctx: Context, n_max: int = 7, p_min: float = 0.5) -> None:
        if (
            not isinstance(ctx, Context)
            or not isinstance(p_min, float | Real)
            or not 0 <= p_min <= 1
        ):
            raise InvalidArgument("a draft model needs a Context, and a p_min from 0 to 1")
        self._n_max, self._p_min = whole("n_max", n_max, 1, MAX_DRAFT), p_min
        self._slot = Slot(ctx, 0)
        ctx.memory.clear()

    def check(self, ctx: Context) -> None:
        ours, theirs = (
            (each.model.n_vocab, each.model.metadata.get("tokenizer.ggml.tokens"))
            for each in (self._slot.ctx, ctx)
        )
        if ours != theirs:
            raise InvalidArgument("the draft model has another vocabulary than the model")
        if self._slot.ctx is ctx or not self._slot.abilities.can_branch:
            raise InvalidArgument("a draft model needs its own context, and one that can rewind")

    def propose(self, tokens: list[int]) -> list[Path]:
        slot, ctx, text = self._slot, self._slot.ctx, list(tokens)
        slot.rewind(slot.n_matching(text[:-1]))  # what it drafted wrongly last time
        while len(text) < min(len(tokens) + self._n_max, slot.capacity):
            while new := text[len(slot.tokens) :][: ctx.n_batch]:
                logits = ctx.decode(new)[0]
                slot.tokens += new
            if not math.exp(log_softmax(logits).max()) >= self._p_min:
                break
            text.append(int(logits.argmax()))
        return [tuple(text[len(tokens) :])]


class Lookahead(Draft):
    """Lookahead decoding: the model drafts for itself, in the same batch.

    It keeps rough drafts of the next `window` places, and improves each by one prediction a
    step. A place's last few predictions follow from one another, which makes them an `ngram`.
    Up to `n_guesses` n-grams that start with the latest token are tried.

    The context needs `kv_unified=True`, and an `n_seq_max` of at least `window + n_guesses`.
    A sliding window needs `swa_full`, since cells that sequences share are not reused.
    """

    n_texts = 0  # it needs the other sequences

    def __init__(self, window: int = 3, ngram: int = 3, n_guesses: int = 3) -> None:
        self._window, self._ngram = whole("window", window, 1, 64), whole("ngram", ngram, 2, 64)
        self._n_guesses = whole("n_guesses", n_guesses, 1, 64)
        self._pool: dict[int, deque[Path]] = defaultdict(lambda: deque(maxlen=n_guesses))
        self._rows: list[list[int]] = []  # [ngram - 1, window]: each a step newer, and a place on

    def check(self, ctx: Context) -> None:
        n_seqs = self._window + self._n_guesses
        if not ctx.settings.kv_unified or ctx.n_seq_max < n_seqs:
            raise InvalidArgument(f"this lookahead needs kv_unified=True and n_seq_max={n_seqs}")
        self._rows.clear()  # they may be another vocabulary's
        self._pool.clear()

    def propose(self, tokens: list[int]) -> list[Path]:
        if not self._rows:  # any start will do
            self._rows = np.resize(tokens, (self._ngram - 1, self._window)).tolist()
        return [*self._pool[tokens[-1]], *self._columns()]

    def _columns(self) -> list[Path]:
        """The way to each place: along the oldest row, then through its own newer drafts."""
        oldest, *newer = self._rows
        return [(*oldest[: i + 1], *(row[i] for row in newer)) for i in range(self._window)]

    def learn(self, logits: Mapping[Path, Floats]) -> None:
        if all(column in logits for column in self._columns()):  # near the end they are cut short
            newest = [int(logits[column].argmax()) for column in self._columns()]
            for first, *rest in zip(*self._rows, newest, strict=True):
                if tuple(rest) not in self._pool[first]:
                    self._pool[first].append(tuple(rest))
            self._rows = [*self._rows[1:], newest]
