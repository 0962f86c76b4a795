"""Structured output: text that must fit a JSON Schema, a regular expression or a grammar.

Before each token, llguidance says which tokens could still lead to such a text. The rest are
banned, and the sampler then works as ever.
"""

import json
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np

from refengine.errors import InvalidArgument
from refengine.vocab.tokenizer import Tokenizer

MAX_CHARACTERS = 2**18  # of a schema, an expression or a grammar

# A small model that may write any amount of white space often never stops.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_tries: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()  # each is slow to build


def constraint_from(
    tokenizer: Tokenizer | None,
    json_schema: Mapping[str, Any] | str | None,
    regex: str | None,
    grammar: str | None,
) -> "Constraint | None":
    sources = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
    if not (given := {name: value for name, value in sources.items() if value is not None}):
        return None
    if len(given) > 1:
        raise InvalidArgument(f"give only one of {' and '.join(given)}")
    ((kind, source),) = given.items()
    if tokenizer is None:
        raise InvalidArgument(f"{kind} needs a model that has a vocabulary")
    return Constraint(kind, _compiled(kind, source), tokenizer)


def _compiled(kind: str, source: Any) -> str:
    import llguidance  # only when it is needed, so that a plain run starts sooner

    try:
        if kind == "json_schema" and isinstance(source, Mapping):
            source = json.dumps(dict(source), allow_nan=False)
        if not isinstance(source, str):
            raise ValueError(f"it must be text{' or a dict' * (kind == 'json_schema')}")
        if len(source) > MAX_CHARACTERS:
            raise ValueError(f"it is over the limit of {MAX_CHARACTERS} characters")
        source.encode()  # which fails on half of a surrogate pair
        if kind == "json_schema":
            return llguidance.LLMatcher.grammar_from_json_schema(source, defaults=_ONE_LINE)
        return llguidance.grammar_from("regex" if kind == "regex" else "gbnf", source)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"{kind}: {_in_one_line(error)}") from None


class Constraint:
    """It follows one text as that is written."""

    def __init__(self, kind: str, grammar: str, tokenizer: Tokenizer) -> None:
        import llguidance

        if tokenizer not in _tries:
            wrapped = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
            _tries[tokenizer] = llguidance.LLTokenizer(wrapped)
        self._kind, self._tokenizer = kind, tokenizer
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(_tries[tokenizer], grammar, log_level=0, limits=limits)
        self._check()

    def allowed(self) -> np.ndarray:
        """For each token, whether it may come next. One that ends the text may if it is whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        n_vocab = self._tokenizer.n_vocab
        allowed = np.unpackbits(bits, count=n_vocab + 1, bitorder="little").view(bool)
        allowed[list(self._tokenizer.end_of_generation)] = allowed[n_vocab]
        return allowed[:n_vocab]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def is_whole(self) -> bool:
        return bool(self._matcher.is_accepting())

    @property
    def is_finished(self) -> bool:
        """Whether nothing more can follow."""
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidArgument(f"{self._kind}: {_in_one_line(self._matcher.get_error())}")


class _Vocabulary:
    """A tokenizer as llguidance wants one.

    A model may have several tokens that end a text, or none. So llguidance gets one of its own,
    after the model's last.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.eos_token_id = proxy(tokenizer), tokenizer.n_vocab
        pieces = [*map(tokenizer.piece, range(tokenizer.n_vocab)), b""]
        for id in tokenizer.end_of_generation:
            pieces[id] = b""
        # It takes a token that starts with 0xFF, as no UTF-8 does, for one that is not text.
        self.tokens = [piece or b"\xff<%d>" % id for id, piece in enumerate(pieces)]
        self.special_token_ids = [id for id, piece in enumerate(self.tokens) if piece[0] == 0xFF]
        self._bytes = {piece: id for id, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Where only one text can follow, it is written in the tokens that a model expects."""
        after = next(iter(self._bytes.values()), None)  # a plain token, so that no space is added
        ids: list[int] = self._tokenizer._encode(data.decode(errors="replace"), False, after)
        if b"".join(self.tokens[id] for id in ids) == data:
            return ids
        # The tokenizer changes some text, such as capitals or the spelling of a token that ends.
        return [
            self._bytes[byte] for i in range(len(data)) if (byte := data[i : i + 1]) in self._bytes
        ]


def _in_one_line(error: object) -> str:
    return " ".join(str(error).split())[:300]
