"""Texts to vectors: tokenize, run the model on several inputs at once, pool, normalize."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .context import Context
from .errors import InvalidArgument, InvalidBatch
from .kernels.api import kernel_set
from .kernels.jit import Floats
from .memory.batch import Batch, token_ids
from .memory.saved import MAX_CELLS
from .models.encoder import Encoder
from .models.hyperparameters import Hyperparameters
from .models.model import Model
from .models.ops import EncoderOps, Ops
from .models.ops.activation import numbers_of
from .models.pooling import POOLING_TYPES, Pooling
from .options import whole

_USUAL_DECODER_CTX = 8192
# Short inputs run together, up to these sizes. Larger groups would not stay in the CPU's caches.
_GROUP_TOKENS, _GROUP_INPUTS = 512, 32


class Embedder:
    """Embeddings from an encoder or a decoder. Use it from one thread at a time.

    pooling: "none", "mean", "cls", "last" or "rank". None takes the file's. If that names none, it
        is "rank" for a classifier, "mean" for another encoder and "last" for another decoder.
    n_ctx: the most tokens in one input; 0 for the trained length, up to 8192 for a decoder. It is
        lowered to the number of positions that the model has embeddings for.
    """

    def __init__(
        self,
        model: Model,
        pooling: str | None = None,
        n_ctx: int = 0,
        n_threads: int | None = None,
        kernels: str = "fast",
    ) -> None:
        if not isinstance(model, Model):
            raise InvalidArgument(f"an embedder needs a Model, from Model.load, not {model!r}")
        if pooling is not None and (not isinstance(pooling, str) or pooling not in POOLING_TYPES):
            names = ", ".join(POOLING_TYPES)
            raise InvalidArgument(f"pooling must be one of {names}, not {pooling!r}")
        with model._file.blamed():
            self._pool = Pooling(Hyperparameters(model._file), pooling, model.is_encoder)
        self.model = model
        self.pooling: str = self._pool.name
        self.n_embd: int = self._pool.n_embd  # with "rank", the number of labels

        network = model._loaded if isinstance(model._loaded, Encoder) else model._network
        usual = min(model.n_ctx_train, MAX_CELLS if model.is_encoder else _USUAL_DECODER_CTX)
        self.n_ctx: int = min(whole("n_ctx", n_ctx, 0, MAX_CELLS) or usual, network.n_positions)
        self._runner: Encoder | Context
        if isinstance(network, Encoder):
            self._runner, self._kernels = network, kernel_set(kernels, n_threads)
        else:
            # Its size is fixed, because LongRoPE goes by it. Only cells that are used take memory.
            self._runner = Context(
                model,
                self.n_ctx,
                n_batch=self.n_ctx,
                n_seq_max=_GROUP_INPUTS,
                kv_unified=True,
                n_threads=n_threads,
                kernels=kernels,
            )
            self._kernels = self._runner._kernels

    def tokenize(self, text: str, document: str | None = None) -> list[int]:
        """With the model's special tokens around it. Those that the text spells count as such.

        document: makes a pair for a reranker, in which `text` is the query.
        """
        tokenizer = self.model.tokenizer
        if document is None:
            return tokenizer.encode(text, parse_special=True)
        if template := self.model._file.get("tokenizer.chat_template.rerank", str, ""):
            if not isinstance(text, str) or not isinstance(document, str):
                raise InvalidArgument("the query and the document must each be a str")
            parts = {"{query}": text, "{document}": document}
            prompt = re.sub("{query}|{document}", lambda field: parts[field[0]], template)
            return tokenizer.encode(prompt, add_special=False, parse_special=True)
        return tokenizer._encode_pair(text, document)

    def embed(self, inputs: str | Iterable[str | Iterable[int]], normalize: bool = True) -> Any:
        """Texts or lists of token ids -> float32 [n_inputs, n_embd]. A single str gives [n_embd].

        With the pooling "none", an input gives [n_tokens, n_embd], and several give a list.
        normalize: scale each vector to a length of 1. It does not apply to the scores of "rank".
        """
        if isinstance(inputs, str):
            return self.embed([inputs], normalize)[0]
        if not isinstance(inputs, Iterable):
            raise InvalidArgument(f"inputs must be a str or a list, not {type(inputs).__name__}")
        checked = [self._ids_of(each, f"input {i}") for i, each in enumerate(inputs)]
        norm = 2 if normalize and self.pooling != "rank" else -1
        ops, results = Ops(self._kernels), []
        for group in _groups(checked, min(_GROUP_TOKENS, self.n_ctx)):
            ends = np.cumsum([len(ids) for ids in group])
            for x in np.split(self._hidden_states(group), ends[:-1]):
                results.append(normalized(self._pool(ops, x), norm))
        if self.pooling == "none":
            return results
        return np.array(results, np.float32).reshape(-1, self.n_embd)

    def _ids_of(self, input: str | Iterable[int], name: str) -> list[int]:
        if isinstance(input, bytes | bytearray) or not isinstance(input, Iterable):
            kind = type(input).__name__
            raise InvalidArgument(f"{name} must be a str or a list of token ids, not {kind}")
        try:
            if isinstance(input, str):
                ids = self.tokenize(input) if input else []
            else:
                ids = token_ids(input)
        except (InvalidArgument, InvalidBatch) as error:
            raise InvalidArgument(f"{name}: {error}") from None
        if not ids:
            raise InvalidArgument(f"{name} is empty")
        if len(ids) > self.n_ctx:
            raise InvalidArgument(
                f"{name} has {len(ids)} tokens, and n_ctx is {self.n_ctx}: shorten or split it"
            )
        if not 0 <= min(ids) <= max(ids) < self.model.n_vocab:
            raise InvalidArgument(f"{name}: token ids must be from 0 to {self.model.n_vocab - 1}")
        return ids

    def _hidden_states(self, group: list[list[int]]) -> Floats:
        """The last layer's vectors for every token of these inputs: [T, E]."""
        if isinstance(self._runner, Encoder):
            return numbers_of(self._runner.forward(EncoderOps(self._kernels, group)))
        batch = Batch()
        for seq, ids in enumerate(group):
            batch.add(ids, seq=seq, logits="all")
        self._runner.memory.clear()
        return self._runner._decode(batch, embeddings=True)[0]


def _groups(inputs: list[list[int]], most_tokens: int) -> Iterator[list[list[int]]]:
    """Neighbouring inputs that can run together. A long one runs alone."""
    group: list[list[int]] = []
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
    else:  # dividing by the largest first keeps a high power finite
        size *= np.linalg.norm(magnitudes / np.where(size, size, 1), norm, axis=-1, keepdims=True)
    return (x / np.where(size, size, 1)).astype(np.float32)
