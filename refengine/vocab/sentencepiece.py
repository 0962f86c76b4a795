"""SentencePiece, the tokenizer of Llama 2, Phi-3 and Gemma.

Characters merge into pieces, with a space spelt as U+2581. A character that the vocabulary
lacks becomes one token for each of its bytes.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.weights.gguf_file import GgufFile

from .merging import merge

_SPACE = "\u2581"


class SentencePiece:
    """Of two possible merges, the one that makes the token with the higher score goes first."""

    adds_bos, adds_space, usual_ids = True, True, {"bos": 1, "eos": 2}

    def __init__(self, file: GgufFile, tokens: list[str]) -> None:
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ranks = self._read_ranks(file, tokens)
        # A merge can reach across a space only where some token does. Cutting at the other
        # spaces changes nothing, and gives words short enough to remember.
        inside = re.findall(f"([^\n]){_SPACE}", "\n".join(tokens))
        newline = "\n" * any(f"\n{_SPACE}" in token for token in tokens)
        joins = re.escape("".join({_SPACE, *inside, *newline}))
        self._between_words = re.compile(f"(?<![{joins}])(?={_SPACE})")

    def _read_ranks(self, file: GgufFile, tokens: list[str]) -> dict[str, int]:
        scores = file.get("tokenizer.ggml.scores", np.ndarray, np.zeros(len(tokens)))
        if len(scores) < len(tokens):
            raise ModelError(f"{len(tokens)} tokens have {len(scores)} scores")
        ranks = np.unique(-scores.astype(np.float64), return_inverse=True)[1]
        return dict(zip(tokens, ranks.tolist(), strict=False))

    def _rank(self, left: str, right: str) -> int | None:
        return self._ranks.get(left + right)

    def encode(self, text: str) -> list[int]:
        encode_word = lru_cache(1 << 16)(self._encode_word)
        return [id for word in self._words(text.replace(" ", _SPACE)) for id in encode_word(word)]

    def _words(self, text: str) -> Iterator[str]:
        yield from self._between_words.split(text)

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for piece in merge(word, self._rank):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += map(self._byte, piece.encode())
        return ids

    def _byte(self, byte: int) -> int:
        id = self._ids.get(f"<0x{byte:02X}>", self._ids.get(chr(byte)) if byte < 128 else None)
        if id is None:
            raise InvalidArgument(f"this vocabulary cannot spell text with the byte {byte:#04x}")
        return id

    def spell(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode()


class Gemma4(SentencePiece):
    """The same pieces, but the merges are listed in order, and none crosses a line's end."""

    adds_space, usual_ids = False, {}

    def _read_ranks(self, file: GgufFile, tokens: list[str]) -> dict[str, int]:
        merges = file.get("tokenizer.ggml.merges", list)
        return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))

    def _rank(self, left: str, right: str) -> int | None:
        return self._ranks.get(f"{left} {right}")

    def _words(self, text: str) -> Iterator[str]:
        for part in re.findall(r"\n+|[^\n]+", text):
            yield from super()._words(part)

    def _encode_word(self, word: str) -> list[int]:
        if word.startswith("\n") and word in self._ids:
            return [self._ids[word]]
        return super()._encode_word(word)
