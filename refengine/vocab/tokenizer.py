"""The tokenizer's face, and its special tokens."""

import operator
import re
from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import Source, find_gguf

from .byte_bpe import ByteBpe


class _Kind(IntEnum):
    """`tokenizer.ggml.token_type`"""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


# Chat models end a turn with one of these, whichever token the file calls EOS.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}


class Tokenizer:
    """Get one from `model.tokenizer`, or from `Tokenizer.load`, which needs no weights."""

    def __init__(self, file: GgufFile) -> None:
        with file.blamed():
            model = file.get("tokenizer.ggml.model", str, "no_vocab")
            if model in ("no_vocab", "none"):
                raise ModelError("the file has no vocabulary, so it takes token ids and not text")
            if model != "gpt2":
                raise ModelError(f"the tokenizer {model!r} is not implemented; byte-level BPE is")
            self._tokens: list[str] = file.get("tokenizer.ggml.tokens", list)
            self.n_vocab: int = len(self._tokens)
            all_normal = np.full(self.n_vocab, _Kind.NORMAL)
            self._kinds = file.get("tokenizer.ggml.token_type", np.ndarray, all_normal).tolist()
            if len(self._kinds) != self.n_vocab:
                raise ModelError(f"{self.n_vocab} tokens have {len(self._kinds)} token types")
            self._words = ByteBpe(file, self._tokens)

            self.bos: int | None = self._named(file, "bos")
            self.eos: int | None = self._named(file, "eos")
            self._adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, self._words.adds_bos)
            self._adds_eos = file.get("tokenizer.ggml.add_eos_token", bool, False)
            endings = {self.eos, self._named(file, "eot"), self._named(file, "eom")}

        endings |= {id for id, token in enumerate(self._tokens) if token in _ENDINGS}
        self.end_of_generation: frozenset[int] = frozenset(id for id in endings if id is not None)
        self._special_ids = {
            self._tokens[id]: id
            for id, kind in enumerate(self._kinds)
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED) and self._tokens[id]
        }
        user_defined = [t for t, id in self._special_ids.items() if not self._is_control(id)]
        self._finders = {True: _finder(self._special_ids), False: _finder(user_defined)}

    @classmethod
    def load(cls, path: Source) -> "Tokenizer":
        return cls(GgufFile(find_gguf(path)))

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """add_special: begin with BOS and end with EOS, if this model was trained that way.

        parse_special: read text that spells a control token, such as <|im_end|>, as that token.
        """
        if not isinstance(text, str):
            raise InvalidArgument(f"only a str can be tokenized, not {type(text).__name__}")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise InvalidArgument(f"the text is not valid Unicode at character {surrogate.start()}")
        ids = [self.bos] if add_special and self._adds_bos and self.bos is not None else []
        for i, piece in enumerate(self._finders[bool(parse_special)].split(text)):
            ids += [self._special_ids[piece]] if i % 2 else self._words.encode(piece)
        if add_special and self._adds_eos and self.eos is not None:
            ids.append(self.eos)
        return ids

    def piece(self, token: int, special: bool = False) -> bytes:
        """One token's bytes, which may be part of a character. `special` shows control tokens."""
        if not 0 <= operator.index(token) < self.n_vocab:
            raise InvalidArgument(f"token id {token} is out of range: there are {self.n_vocab}")
        if self._kinds[token] == _Kind.NORMAL:
            return self._words.spell(self._tokens[token])
        if self._kinds[token] == _Kind.UNUSED or (self._is_control(token) and not special):
            return b""
        return self._tokens[token].encode()

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        return b"".join(self.piece(token, special) for token in tokens).decode(errors="replace")

    def _is_control(self, token: int) -> bool:
        return self._kinds[token] in (_Kind.CONTROL, _Kind.UNKNOWN)

    def _named(self, file: GgufFile, role: str) -> int | None:
        id = file.get(f"tokenizer.ggml.{role}_token_id", int, -1)
        return id if 0 <= id < self.n_vocab else None


def _finder(tokens: Iterable[str]) -> re.Pattern[str]:
    """Splitting by this alternates plain text with these tokens, the longest match first."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
