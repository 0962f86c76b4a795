"""Texts to vectors: tokenize, cut, run the model on several inputs at once, pool, normalize."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from .context import Context
from .errors import InvalidArgument, InvalidBatch
from .kernels.api import kernel_set
from .kernels.jit import Floats
from .kernels.spec.kernel_set import Kernels
from .memory.batch import Batch, token_ids
from .memory.settings import MAX_CELLS
from .models.embedding_input import Input, InputFormat
from .models.encoder import Encoder
from .models.hyperparameters import Hyperparameters
from .models.model import Model, token_cost
from .models.ops import EncoderOps, Ops
from .models.ops.activation import numbers_of
from .models.pooling import POOLING_TYPES, Pooling
from .options import whole
from .system.cancellation import check_cancelled

_USUAL_DECODER_CTX = 8192
# Short inputs run together, up to these sizes. Larger groups would not stay in the CPU's caches.
_GROUP_TOKENS, _GROUP_INPUTS = 512, 32
# Beside other work, a decoder's step costs as much as this many tokens at the start of a text.
_STEP_TOKENS = 128
_LEAST_STEP_TOKENS = 32  # with fewer, reading the weights would take most of the time


class Embedder:
    """Embeddings from an encoder or a decoder. Use it from one thread at a time.

    pooling: "none", "mean", "cls", "last" or "rank". None takes the file's. If that names none, it
        is "rank" for a classifier, "mean" for another encoder and "last" for another decoder.
    n_ctx: the most tokens in one input; 0 for the trained length, up to 8192 for a decoder. It is
        lowered to the number of positions that the model has embeddings for.
    kernels: "fast", "spec", or the `kernels` of a context or another embedder. The two then share
        their threads, and must take turns.
    """

    def __init__(
        self,
        model: Model,
        pooling: str | None = None,
        n_ctx: int = 0,
        n_threads: int | None = None,
        kernels: str | Kernels = "fast",
    ) -> None:
        if not isinstance(model, Model):
            raise InvalidArgument(f"an embedder needs a Model, from Model.load, not {model!r}")
        if pooling is not None and (not isinstance(pooling, str) or pooling not in POOLING_TYPES):
            names = ", ".join(POOLING_TYPES)
            raise InvalidArgument(f"pooling must be one of {names}, not {pooling!r}")
        file = model.file
        with file.blamed():
            self._hp = Hyperparameters(file)
            self._pool = Pooling(self._hp, pooling, model.is_encoder)
            self._format = InputFormat(model, ranks=self._pool.name == "rank")
            self._normalizes = file.get("refengine.embedding.normalize", bool, True)
            truncate_dim = file.count("refengine.embedding.truncate_dim", self._pool.n_embd)
        self.model = model
        self.pooling: str = self._pool.name
        self.n_embd: int = self._pool.n_embd  # with "rank", the number of labels
        if self.pooling not in ("none", "rank"):
            self.n_embd = min(self.n_embd, truncate_dim)
        self.max_seq_length: int | None = self._format.max_seq_length  # where a text is cut
        self.prompts: Mapping[str, str] = MappingProxyType(self._format.prompts)

        network = model.loaded if isinstance(model.loaded, Encoder) else model.network
        usual = min(model.n_ctx_train, MAX_CELLS if model.is_encoder else _USUAL_DECODER_CTX)
        self.n_ctx: int = min(whole("n_ctx", n_ctx, 0, MAX_CELLS) or usual, network.n_positions)
        self._runner: Encoder | Context
        if isinstance(network, Encoder):
            self._runner, self.kernels = network, kernel_set(kernels, n_threads)
        else:
            # Only cells that are used take memory.
            self._runner = Context(
                model,
                self.n_ctx,
                n_batch=self.n_ctx,
                n_seq_max=_GROUP_INPUTS,
                kv_unified=True,
                n_threads=n_threads,
                kernels=kernels,
            )
            self.kernels = self._runner.kernels

    def tokenize(
        self, text: str, document: str | None = None, prompt_name: str | None = None
    ) -> list[int]:
        """With the model's special tokens around it. Those that a text spells count as such.

        document: makes a pair for a reranker, in which `text` is the query.
        prompt_name: which of `prompts` goes before `text`. None is the model's default; "" is none.
        """
        return self._format.tokenize(text, document, prompt_name)

    def cut(self, ids: list[int]) -> list[int]:
        """What the model reads of a result of `tokenize`: up to `max_seq_length` tokens."""
        return self._format.cut(ids) if isinstance(ids, Input) else ids

    def embed(
        self,
        inputs: str | Iterable[str | Iterable[int]],
        normalize: bool | None = None,
        prompt_name: str | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> Any:
        """Texts or lists of token ids -> float32 [n_inputs, n_embd]. A single str gives [n_embd].

        With the pooling "none", an input gives [n_tokens, n_embd], and several give a list.
        A text, or a result of `tokenize`, is cut to `max_seq_length`, with a warning.

        normalize: scale each vector to a length of 1. None does so unless the checkpoint lists
            its modules and Normalize is not among them. It does not apply to the scores of "rank".
        prompt_name: as for `tokenize`.
        on_progress: called with the tokens done and the total, after each pass through the model.
        """
        if on_progress is not None and not callable(on_progress):
            raise InvalidArgument(f"on_progress must be a function, not {on_progress!r}")
        checked, results = self.checked(inputs, prompt_name), []
        n_done, total = 0, sum(map(len, checked))
        for n_tokens, finished in self._steps(checked, normalize, are_short=False):
            results += finished
            n_done += n_tokens
            if on_progress and n_tokens:
                on_progress(n_done, total)
        if isinstance(inputs, str):
            return results[0]
        if self.pooling == "none":
            return results
        return np.array(results, np.float32).reshape(-1, self.n_embd)

    def checked(
        self, inputs: str | Iterable[str | Iterable[int]], prompt_name: str | None = None
    ) -> list[Input]:
        """What the model reads of each input."""
        if not isinstance(inputs, Iterable):
            raise InvalidArgument(f"inputs must be a str or a list, not {type(inputs).__name__}")
        checked, cuts = [], []
        for i, each in enumerate([inputs] if isinstance(inputs, str) else inputs):
            check_cancelled()
            given = self._input_of(each, f"input {i}", prompt_name)
            checked.append(kept := self._format.cut(given))
            self._check(kept, f"input {i}")
            if len(kept) < len(given):
                cuts.append(f"input {i} has {len(given)} tokens")
        if cuts:
            others = f", as are {len(cuts) - 1} more" if len(cuts) > 1 else ""
            limit = f"the model's max_seq_length of {self.max_seq_length}"
            warnings.warn(f"{cuts[0]}, and is cut to {limit}{others}", stacklevel=3)
        return checked

    def in_steps(self, inputs: list[Input], normalize: bool | None) -> Iterator[list[Floats]]:
        """After each short step, the results of the inputs that it finished."""
        return (finished for _, finished in self._steps(inputs, normalize, are_short=True))

    def _steps(
        self, inputs: list[Input], normalize: bool | None, are_short: bool
    ) -> Iterator[tuple[int, list[Floats]]]:
        """How many tokens each step took through the last layer, and the results that it gave."""
        ops = Ops(self.kernels)
        most = _STEP_TOKENS if are_short and not self.model.is_encoder else _GROUP_TOKENS
        for group in _groups(inputs, min(most, self.n_ctx)):
            ends = np.cumsum([len(ids) for ids in group])
            states: list[Floats] = []
            for hidden in self._passes(group, are_short):
                states.append(hidden)
                if sum(map(len, states)) < ends[-1]:
                    yield len(hidden), []
            parts = zip(group, np.split(np.concatenate(states), ends[:-1]), strict=True)
            pooled = (self._pool(ops, x, ids.n_prompt) for ids, x in parts)
            yield len(states[-1]), [self._finished(x, normalize) for x in pooled]

    def _input_of(self, input: str | Iterable[int], name: str, prompt_name: str | None) -> Input:
        if isinstance(input, bytes | bytearray) or not isinstance(input, Iterable):
            kind = type(input).__name__
            raise InvalidArgument(f"{name} must be a str or a list of token ids, not {kind}")
        try:
            if isinstance(input, str):
                return self._format.tokenize(input, None, prompt_name) if input else Input([])
            if prompt_name:
                raise InvalidArgument("token ids take no prompt_name: give it to tokenize")
            if isinstance(input, Input):
                return Input(token_ids(input), input.texts, input.n_prompt)
            return Input(token_ids(input))
        except (InvalidArgument, InvalidBatch) as error:
            raise InvalidArgument(f"{name}: {error}") from None

    def _check(self, ids: Input, name: str) -> None:
        if len(ids) <= ids.n_prompt:
            raise InvalidArgument(f"{name} is empty")
        if len(ids) > self.n_ctx:
            raise InvalidArgument(
                f"{name} has {len(ids)} tokens, and n_ctx is {self.n_ctx}: shorten or split it"
            )
        if not 0 <= min(ids) <= max(ids) < self.model.n_vocab:
            raise InvalidArgument(f"{name}: token ids must be from 0 to {self.model.n_vocab - 1}")

    def _finished(self, x: Floats, normalize: bool | None) -> Floats:
        if self.pooling == "rank":
            return x
        if normalize is None:  # the model's own Normalize comes before its truncate_dim
            return normalized(x, 2 if self._normalizes else -1)[..., : self.n_embd]
        return normalized(x[..., : self.n_embd], 2 if normalize else -1)

    def _passes(self, group: list[Input], are_short: bool) -> Iterator[Floats]:
        """The last layer's vectors [T, E] for these inputs, as many as each step gives.

        An encoder goes a layer at a time, and a decoder takes a long input in parts.
        """
        hp = self._hp
        if isinstance(self._runner, Encoder):
            types = [self._format.token_types(ids) for ids in group]
            layers = self._runner.forward(EncoderOps(self.kernels, group, types))
            for n_done, x in enumerate(layers, 1):
                yield numbers_of(x) if n_done == hp.n_layer else np.empty((0, hp.n_embd), "f4")
            return
        self._runner.memory.clear()
        start = 0
        while start < len(group[0]):  # several inputs fit in one pass
            n_short = max(int(_STEP_TOKENS / token_cost(self.model, start)), _LEAST_STEP_TOKENS)
            batch, stop = Batch(), start + (n_short if are_short else _GROUP_TOKENS)
            for seq, ids in enumerate(group):
                self._runner.text_lengths[seq] = len(ids)
                batch.add(ids[start:stop], seq=seq, logits="all")
            yield self._runner.evaluate(batch, embeddings=True)[0]
            start = stop


def _groups(inputs: list[Input], most_tokens: int) -> Iterator[list[Input]]:
    """Neighbouring inputs that can run together. A long one runs alone."""
    group: list[Input] = []
    for ids in inputs:
        if group and (len(group) == _GROUP_INPUTS or sum(map(len, group)) + len(ids) > most_tokens):
            yield group
            group = []
        group.append(ids)
    if group:
        yield group


def normalized(x: Floats, norm: int) -> Floats:
    """A copy of x [..., n_embd], with each vector scaled as by llama.cpp's --embd-normalize.

    norm: -1 for no scaling, 0 to make the largest magnitude 32760, or the p of a p-norm.
    """
    if norm < 0:
        return x.copy()
    magnitudes = np.abs(x, dtype=np.float64)
    size = magnitudes.max(axis=-1, keepdims=True)
    if norm == 0:
        size /= 32760
    elif norm == 2:  # with no pow, whose last bit depends on the platform
        size = np.sqrt(np.square(magnitudes).sum(axis=-1, keepdims=True))
    else:  # dividing by the largest first keeps a high power finite
        size *= np.linalg.norm(magnitudes / np.where(size, size, 1), norm, axis=-1, keepdims=True)
    return (x / np.where(size, size, 1)).astype(np.float32)
