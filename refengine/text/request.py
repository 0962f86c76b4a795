"""What can be asked of a `Scheduler`."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from refengine.embedder import Embedder
from refengine.errors import InvalidArgument
from refengine.kernels.jit import Floats
from refengine.options import checked_path, whole

from .constraints.constraint import Constraint
from .sampling import MOST
from .shift import Shift
from .stream import TextStream


@dataclass
class Request:
    """A text to continue or, with `prompt_logprobs` and an `n_predict` of 0, to score.

    `Generator.request` makes one from a text and options, with that generator's settings.

    n_predict: the most tokens to write; -1 for no limit.
    sampling: fields of `Sampler`, such as temp, top_k and seed, with llama.cpp's meanings. The
        others are those in the model's file (general.sampling.*), or else llama.cpp's.
    stop: strings that end the text, and are left out of it.
    logprobs: record each token's log-probability, and this many of the likeliest.
    post_sampling: record those that the sampler drew from, and not the model's own.
    prompt_logprobs: the model's own for the prompt. All of it is then decoded, cached or not.
    logits_processor: a function from the tokens so far and the logits to other logits, in which
        -inf forbids a token. It comes before sampling, and must not use this generator.
    cache_prompt: reuse tokens that are cached. It changes only the time taken.
    prompt_cache: a session file to save the prompt's state in. Its state is reused if the same
        model and settings computed it.
    group: requests with an equal one, such as those of one client, share their turn with others.
    """

    prompt: list[int]
    n_predict: int = -1
    _: KW_ONLY
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stop: str | Iterable[str] | None = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    post_sampling: bool = False
    prompt_logprobs: int | None = None
    logits_processor: Callable[[np.ndarray, Floats], Floats] | None = None
    cache_prompt: bool = True
    prompt_cache: str | os.PathLike[str] | None = None
    group: Hashable = None

    # A `Generator` or a `Chat` fills these in.
    constraint: Constraint | None = None  # at the start of a text; each job follows a fork of it
    stream_for: Callable[[Any], TextStream] = TextStream  # which is given `stop`
    shift: Shift | None = None  # without one, a full context is an error
    on_progress: Callable[[int, int], None] | None = None
    spelt: frozenset[int] = frozenset()  # control tokens that belong in the text, as in a tool call
    checkpoints: tuple[int, ...] = ()  # numbers of tokens that a later prompt is likely to share
    n_lasting: int | None = None  # tokens that the conversation's next turn will start with
    sampled_in: Executor | None = None  # for a constraint so slow that no step should wait for it
    exact: bool = True  # whether it must not reuse tokens that have been shifted

    def __post_init__(self) -> None:
        if not self.prompt:
            raise InvalidArgument("the prompt is empty, and this model has no token to begin with")
        self.n_predict = whole("n_predict", self.n_predict, -1, MOST)
        if self.logprobs is not None:
            with suppress(TypeError, ValueError, OverflowError):  # `whole` names what this cannot
                self.logprobs = int(self.logprobs)
            whole("logprobs", self.logprobs, 0, MOST)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = whole("prompt_logprobs", self.prompt_logprobs, 0, MOST)
        if self.prompt_cache is not None:
            checked_path("prompt_cache", self.prompt_cache)
        if not isinstance(self.group, Hashable):
            raise InvalidArgument(f"group must be hashable, not {self.group!r:.60}")
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise InvalidArgument(
                f"logits_processor must be a function, not {self.logits_processor!r}"
            )


@dataclass
class EmbeddingRequest:
    """Inputs to embed, as `embedder.embed(inputs, normalize)` would."""

    embedder: Embedder
    inputs: Iterable[str | Iterable[int]]
    normalize: bool | None = None
