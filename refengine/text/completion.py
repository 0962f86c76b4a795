"""One request for text: the `Job` that the loop works on, and the `Completion` that is returned."""

import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from refengine.errors import InvalidArgument
from refengine.kernels.jit import Floats
from refengine.vocab.tokenizer import Tokenizer

from .constraints.constraint import Constraint
from .sampling import Logprobs, Sampler, logprobs_of
from .stream import TextStream

# From the tokens so far and the next one's logits to other logits, as in transformers.
LogitsProcessor = Callable[[np.ndarray, Floats], Floats]


@dataclass
class Prompt:
    """What a completion starts from."""

    tokens: list[int]
    keep: int = 0  # how many of them survive a context shift
    exact: bool = True  # whether it must not reuse tokens that have been shifted
    constraint: Constraint | None = None  # in place of one from the caller's options
    spelt: frozenset[int] = frozenset()  # control tokens that belong in the text, as in a tool call
    checkpoints: tuple[int, ...] = ()  # numbers of tokens that a later prompt is likely to share
    pinned: range = range(0)  # tokens further on than `keep` that also survive a shift
    latest: int = 0  # where a chat's latest message starts. A shift takes what is before it first.
    warns_of_shifts: bool = False


@dataclass(eq=False)
class Job:
    tokens: list[int]  # what its sequence should hold: the prompt, then the output, less any shift
    keep: int
    n_predict: int
    sampler: Sampler
    stream: TextStream
    tokenizer: Tokenizer | None
    ignore_eos: bool
    n_logprobs: int | None
    prompt_cache: Path | None
    exact: bool  # whether it must not reuse tokens that have been shifted
    constraint: Constraint | None = None
    spelt: frozenset[int] = frozenset()
    checkpoints: set[int] = field(default_factory=set)
    pinned: range = range(0)
    latest: int = 0
    warns_of_shifts: bool = False
    logits_processor: LogitsProcessor | None = None
    n_prompt_logprobs: int | None = None
    reuses: bool = True  # whether it may start from tokens that are cached

    n_reused: int | None = None  # until it first gets a sequence
    n_decoded: int = 0  # before the first token
    n_dropped: int = 0
    n_drafted: int = 0
    n_accepted: int = 0
    output: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from its second token on
    end_token: int | None = None  # the one that ended the text, which is not in the output
    ending: Logprobs | None = None  # that token's
    times: list[float] = field(default_factory=lambda: [time.perf_counter()] * 3)
    finish_reason: str | None = None
    error: Exception | None = None

    @property
    def is_scoring(self) -> bool:
        """Whether it wants the logits after every token that it decodes."""
        return self.n_prompt_logprobs is not None and not self.output

    def reusable(self) -> list[int]:
        """A cache has no logits. So the last token is always decoded, and any still to score."""
        if not self.reuses:
            return []
        return self.tokens[: len(self.prompt_logprobs) if self.is_scoring else -1]

    def score(self, start: int, logits: Floats) -> None:
        """Row i of the logits follows token start + i, and so is a forecast of the one after."""
        del self.prompt_logprobs[start:]  # if it had to wait, it may have gone back
        for row, token in zip(
            logits, self.tokens[start + 1 : start + 1 + len(logits)], strict=False
        ):
            self.prompt_logprobs.append(logprobs_of(row, token, self.n_prompt_logprobs or 0))

    def take(self, logits: Floats) -> int | None:
        """Sample the next token. Return it, or None if that was the end."""
        endings = self.tokenizer.end_of_generation if self.tokenizer else frozenset()
        self.times[2] = time.perf_counter()  # they are: the start, the first token, the latest
        if not self.output:
            self.times[1] = self.times[2]
        if self.n_predict == 0:
            self.finish("length")
            return None
        banned = self.tokenizer.suppressed if self.tokenizer else frozenset()
        banned = banned | endings if self.ignore_eos else banned
        try:
            token = self._sampled(logits, banned)
            if self.constraint and token is not None and token not in endings:
                self.constraint.accept(token)
        except Exception as error:  # a processor is the caller's code, so it can raise anything
            self.finish("error", error)
            return None
        if token is None or token in endings:
            if token is not None and self.n_logprobs is not None:
                self.ending = logprobs_of(logits, token, self.n_logprobs)
            self.end_token = token
            self.finish("eos")
            return None

        self.tokens.append(token)
        self.output.append(token)
        if self.n_logprobs is not None:
            self.logprobs.append(logprobs_of(logits, token, self.n_logprobs))
        self.pieces.append(self._text_of(token))
        if self.stream.stopped:
            self.finish_reason = "stop"
        elif self.constraint and self.constraint.is_finished:
            self.finish("eos")
        elif len(self.output) == self.n_predict:
            self.finish("length")
        return None if self.finish_reason else token

    def _text_of(self, token: int) -> str:
        if not self.tokenizer:
            return ""
        if piece := self.tokenizer.piece(token, special=token in self.spelt):
            return self.stream.add(piece)
        return self.stream.add_control(self.tokenizer.piece(token, special=True))

    def _sampled(self, logits: Floats, banned: frozenset[int]) -> int | None:
        """None if the constraint is met, and no token may follow."""
        if not self.constraint and not self.logits_processor:
            return self.sampler(logits, self.tokens, banned, self.tokenizer)
        allowed = self.constraint.allowed() if self.constraint else np.ones(len(logits), bool)
        allowed[list(banned)] = False
        if self.logits_processor:
            logits = _checked(self.logits_processor(np.array(self.tokens), logits.copy()), logits)
            allowed &= logits > -np.inf
            logits[~allowed] = 0  # to the sampler, logits that are not finite mean a damaged model
        if allowed.any():
            return self.sampler(logits, self.tokens, ~allowed, self.tokenizer)
        if self.constraint and self.constraint.is_whole:
            return None
        raise InvalidArgument(f"no token is allowed after {self.text[-40:]!r}")

    def close(self) -> None:
        self.finish_reason = self.finish_reason or "closed"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def finish(self, reason: str, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.pieces.append(self.stream.add(b"", is_last=True))
            self.error = error  # first, since another thread may be waiting for the reason
            self.finish_reason = reason


def _checked(returned: object, like: Floats) -> Floats:
    logits = np.array(() if returned is None else returned, np.float32)
    if logits.shape != like.shape or not (logits < np.inf).all():
        raise InvalidArgument(f"logits_processor must return {len(like)} logits, finite or -inf")
    return logits


@dataclass(frozen=True)
class Usage:
    n_reused: int  # tokens of the prompt that were in the cache already
    n_decoded: int  # and those that were not
    n_generated: int
    n_drafted: int
    n_accepted: int
    prompt_seconds: float
    generation_seconds: float  # from the first token to the last


class Completion:
    """Iterate over it for the text as it comes, or call `read`. Nothing is computed until then.

    Leaving the loop early, calling `close` or dropping it ends it.
    """

    def __init__(self, job: Job, step: Callable[[Job], None]) -> None:
        self._job, self._step, self._n_shown = job, step, 0
        weakref.finalize(self, job.close)

    def __iter__(self) -> Iterator[str]:
        job = self._job
        try:
            while not job.finish_reason or self._n_shown < len(job.pieces):
                if self._n_shown == len(job.pieces):
                    self._step(job)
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
        self._job.close()

    @property
    def text(self) -> str:
        """So far, and without any stop string."""
        return self._job.text

    @property
    def tokens(self) -> list[int]:
        return list(self._job.output)

    @property
    def logprobs(self) -> list[Logprobs]:
        """One for each token, if they were asked for."""
        return list(self._job.logprobs)

    @property
    def prompt_logprobs(self) -> list[Logprobs]:
        """One for each token of the prompt but the first, if they were asked for."""
        return list(self._job.prompt_logprobs)

    @property
    def finish_reason(self) -> str | None:
        """None so far, then "eos", "stop" (a stop string), "length", "closed" or "error"."""
        return self._job.finish_reason

    @property
    def seed(self) -> int | None:
        return self._job.sampler.seed

    @property
    def is_random(self) -> bool:
        """Whether the seed matters."""
        return self._job.sampler.is_random

    @property
    def usage(self) -> Usage:
        job, (start, first, last) = self._job, self._job.times
        counts = job.n_reused or 0, job.n_decoded, len(job.output), job.n_drafted, job.n_accepted
        return Usage(*counts, max(0, first - start), last - first)
