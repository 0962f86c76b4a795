"""SentencePiece, the tokenizer of Llama 2, Phi-3 and Gemma, and BPE of the same pieces.

Characters merge into pieces, with a space spelt as U+2581. A character that the vocabulary
lacks becomes one token for each of its bytes.
"""

import re
from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np

from refengine.errors import InvalidArgument, ModelError

from .long_texts import SLICE, split
from .merges import Rank, merge, merge_in_slices
from .pre_tokenizers import SPACE, PreTokenizer


def _between_words(tokens: list[str]) -> str:
    """A merge can reach across a space only where some token does.

    Cutting at the other spaces changes nothing, and gives words short enough to remember.
    """
    inside = re.findall(f"([^\n]){SPACE}", "\n".join(tokens))
    newline = "\n" * any(f"\n{SPACE}" in token for token in tokens)
    joins = re.escape("".join({SPACE, *inside, *newline}))
    return f"(?<![{joins}])(?={SPACE})"


def _merged(word: str, rank: Rank) -> Iterable[str]:
    if len(word) <= SLICE:
        return merge(word, rank)
    return merge_in_slices(word, partial(merge, rank=rank))


class CharacterBpe:
    """As in Gemma 4: the merges are listed in order, and a pre-tokenizer cuts the text first."""

    def __init__(
        self, how: PreTokenizer, tokens: list[str], merges: list[str], unknown: int | None
    ) -> None:
        self._how, self._unknown = how, unknown
        self._ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._between_words = _between_words(tokens)

    def encode(self, text: str) -> list[int]:
        encode_word = lru_cache(1 << 16)(self._encode_word)
        parts = self._how.words(text.replace(" ", SPACE) if self._how.escapes_spaces else text)
        words = (word for part in parts for word in split(self._between_words, part))
        return [id for word in words for id in encode_word(word)]

    def _encode_word(self, word: str) -> list[int]:
        if self._how.whole_newlines and word.startswith("\n") and word in self._ids:
            return [self._ids[word]]
        ids: list[int | None] = []
        for piece in _merged(word, lambda left, right: self._ranks.get(f"{left} {right}")):
            if piece in self._ids or not self._how.byte_fallback:
                ids.append(self._ids.get(piece, self._unknown))
            else:
                ids += (self._ids.get(f"<0x{byte:02X}>") for byte in piece.encode())
        return [id for id in ids if id is not None]  # upstream drops what it cannot spell

    def spell(self, token: str) -> bytes:
        return (token.replace(SPACE, " ") if self._how.escapes_spaces else token).encode()


class SentencePiece(CharacterBpe):
    """Of two possible merges, the one that makes the token with the higher score goes first."""

    def __init__(self, tokens: list[str], scores: np.ndarray) -> None:
        if len(scores) < len(tokens):
            raise ModelError(f"{len(tokens)} tokens have {len(scores)} scores")
        super().__init__(PreTokenizer((), escapes_spaces=True), tokens, merges=[], unknown=None)
        ranks = np.unique(-scores.astype(np.float64), return_inverse=True)[1]
        self._ranks = dict(zip(tokens, ranks.tolist(), strict=False))

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for piece in _merged(word, lambda left, right: self._ranks.get(left + right)):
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
